"""`Nvfp4Linear` on each backend."""

import copy
from functools import partial

import pytest
import torch

import dsv4
from dsv4.formats import nvfp4
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.layers.self_test import LINEAR_CASES
from dsv4.numerics.errors import measure
from tests.assertions import assert_matches_reference
from tests.integration.ops.gemm.helpers import make_activations, make_layer_pair, make_normal
from tests.platforms import (
    GPU_ARCH,
    SM80,
    SM100,
    Platform,
    list_reseeded_platforms,
    mark_full,
    mark_slow,
)

all_dtypes = pytest.mark.parametrize("dtype", DTYPE_NAMES)
all_activation_modes = pytest.mark.parametrize("activations", ["bf16", "nvfp4"])


SM80_BACKEND = SM80._replace(backend="sm80")
FULL_PLATFORMS = [*list_reseeded_platforms(SM100), mark_full(SM100._replace(backend="sm80"))]


def parametrize_platform(sm80, sm100):
    return pytest.mark.parametrize("platform", [Platform(), sm80, *([] if GPU_ARCH else [sm100, *FULL_PLATFORMS])])


all_backends = parametrize_platform(SM80_BACKEND, SM100)
all_backends_sm90_quick = parametrize_platform(mark_slow(SM80_BACKEND), mark_slow(SM100))


@pytest.fixture(autouse=True)
def platform_backend(platform, monkeypatch):
    """Make `platform.backend` the default `backend` of every layer that the test creates."""
    monkeypatch.setattr(dsv4, "Nvfp4Linear", partial(dsv4.Nvfp4Linear, backend=platform.backend))


def make_unit_layer(device, **options):
    codes = torch.full((8, 32), 0x22, dtype=torch.uint8, device=device)
    return dsv4.Nvfp4Linear(codes, torch.ones(8, 4, device=device).to(torch.float8_e4m3fn), 1.0, **options)


def assert_layer_matches(layer, reference, x):
    out = layer(x)
    assert out.dtype == x.dtype
    assert out.is_contiguous()
    assert_matches_reference(out, reference(x))


@all_backends
@all_dtypes
@pytest.mark.parametrize("global_scale", [mark_slow(1.0), 0.0123])
def test_identity_input_gives_the_dequantized_weights(device, dtype, global_scale):
    """Every E2M1 value is paired with every scale, and occurs at every nibble index of a packed word."""
    row, column = torch.arange(127, device=device)[:, None], torch.arange(128, device=device)
    codes = nvfp4.pack_codes(((row // 2 + column + column // 16) % 16).byte())
    scales = ((row + column[:8] * 16) % 127).byte()
    out = dsv4.Nvfp4Linear(codes, scales, global_scale)(torch.eye(128, device=device, dtype=dtype))
    assert torch.equal(out.T, nvfp4.dequantize(codes, scales, global_scale, dtype))


@all_backends
@all_activation_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, mark_full(torch.float16)])
@pytest.mark.parametrize(
    ("batch_shape", "n", "k"),
    [((), 9, 16), mark_slow((1,), 200, 1040), ((2, 3, 5), 67, 80), mark_slow((77,), 136, 256), ((0, 3), 8, 64)],
)
def test_any_shape(device, activations, dtype, batch_shape, n, k):
    assert_layer_matches(
        *make_layer_pair(device, n, k, bias=n % 2, activations=activations),
        make_activations(device, *batch_shape, k, dtype=dtype),
    )


@all_backends_sm90_quick
@pytest.mark.parametrize("name", LINEAR_CASES)
def test_known_answer_checks(device, name):
    errors = measure(*LINEAR_CASES[name](torch.device(device)))
    assert errors.passed, errors


@all_backends
def test_one_output_column(device):
    codes = torch.full((1, 32), 0x22, dtype=torch.uint8, device=device)
    layer = dsv4.Nvfp4Linear(codes, torch.full((1, 4), 0x38, dtype=torch.uint8, device=device), 0.5)
    assert layer(torch.ones(2, 64, dtype=torch.bfloat16, device=device)).tolist() == [[32], [32]]


@all_backends_sm90_quick
@all_activation_modes
def test_strided_and_unaligned_views(device, activations):
    layer, reference = make_layer_pair(device, 64, 64, activations=activations)
    x = make_normal(device, 64, 66).bfloat16()
    for view in x[:5, 1:65], x.T[:5], x[:1, :64].expand(3, 64), x.flatten()[:128].view(2, 64)[::2]:
        assert_layer_matches(layer, reference, view)


@all_backends
@all_activation_modes
def test_a_nan_token_stays_in_its_row(device, activations):
    layer, _ = make_layer_pair(device, 64, 128, activations=activations)
    x = make_activations(device, 3, 128)
    expected = layer(x)
    x[1, 100] = torch.nan
    out = layer(x)
    assert out[1].isnan().all()
    assert torch.equal(out[::2], expected[::2])


@all_backends
def test_the_activation_scale_is_computed_per_token(device):
    layer = make_unit_layer(device, activations="nvfp4")
    rows = torch.tensor([6, 600, 6 * 2.0**-20, 0], device=device).bfloat16()[:, None].expand(4, 64)
    assert layer(rows[:1]).unique().item() == 384
    assert torch.equal(layer(rows), (rows[:, :8].float() * 64).bfloat16())


@all_backends
def test_a_static_scale_clips_and_counts(device):
    layer = make_unit_layer(device, activations="nvfp4", input_scale=6 / 2688)
    rows = torch.tensor([6, 600], device=device).bfloat16()[:, None].expand(2, 64)
    assert layer(rows)[:, 0].tolist() == [384, 384]
    assert layer.clipped_blocks == 4


@all_backends_sm90_quick
def test_batch_invariance(device):
    n, k = (2048, 7168) if device == "cuda" else (64, 640)
    layer, _ = make_layer_pair(device, n, k, batch_invariant=True)
    x = make_activations(device, 4099 if device == "cuda" else 257, k)
    expected = layer(x[:1])
    for m in 2, 33, 130, len(x):
        assert torch.equal(layer(x[:m])[:1], expected)


@all_backends_sm90_quick
@pytest.mark.parametrize("options", [{}, {"activations": "nvfp4"}, {"activations": "nvfp4", "input_scale": 1e-3}])
def test_torch_compile_without_graph_breaks(device, options):
    torch.compiler.reset()
    layer, eager = (make_layer_pair(device, 67, 80, **options)[0] for _ in range(2))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for batch_shape in (2, 3), (3, 5):
        x = make_activations(device, *batch_shape, 80)
        assert torch.equal(compiled(x), eager(x))
    assert layer.clipped_blocks == eager.clipped_blocks


@all_backends_sm90_quick
@all_activation_modes
def test_backward_raises(device, activations):
    layer, x = make_unit_layer(device, activations=activations), torch.ones(1, 64, dtype=torch.bfloat16, device=device)
    out = layer(x.requires_grad_())
    assert out[0, 0] == 64
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_an_unsupported_backend_raises():
    for backend in "sm90", "sm100":
        layer = make_unit_layer("cpu", activations="nvfp4", backend=backend)
        with dsv4.emulator.emulate("sm_80"), pytest.raises(dsv4.UnsupportedGpuError, match=f"{backend}.*sm_80.*sm80"):
            layer(torch.ones(1, 64, dtype=torch.bfloat16))


@pytest.mark.skipif(GPU_ARCH is not None, reason="emulates two GPUs")
def test_weights_are_repacked_per_gpu_and_saved_in_one_layout():
    layer, reference = make_layer_pair("cpu", 136, 272, activations="nvfp4")
    x, state_dict = make_activations("cpu", 2, 272), layer.state_dict()
    for arch in "sm_100a", "sm_80":
        with dsv4.emulator.emulate(arch, sm_count=6) as emulation:
            assert_layer_matches(layer, reference, x)
            assert any("mxf4nvf4" in form for form in emulation.forms) == (arch == "sm_100a")
            address = layer._weights.data_ptr()
            layer.load_state_dict(state_dict)
            assert layer._weights.data_ptr() == address
        for saved_layer in layer, copy.deepcopy(layer):
            assert all(
                torch.equal(value.float(), state_dict[key].float()) for key, value in saved_layer.state_dict().items()
            )


@all_backends
def test_quantized_identity_input_gives_the_dequantized_weights(device):
    row, column = torch.arange(127, device=device)[:, None], torch.arange(16, device=device)
    codes, scales = nvfp4.pack_codes(((row + column) % 16).byte()), row.byte()
    layer = dsv4.Nvfp4Linear(codes, scales, 1.0, activations="nvfp4", input_scale=1.0)
    out = layer(6 * torch.eye(16, device=device, dtype=torch.bfloat16))
    assert torch.equal(out.T, nvfp4.dequantize(codes, scales, 6.0, torch.bfloat16))


@all_backends
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k"), [(2048, 7168), (8192, 1536), (7168, 384), (16160, 4096), (512, 4096), (50257, 768)]
)
def test_model_shapes_are_bitwise_reproducible(device, n, k):
    layer, reference = make_layer_pair("cuda", n, k)
    for m in 1, 7, 16, 23, 33, 64, 65, 100, 129, 300, 1111:
        x = make_activations("cuda", m, k)
        assert_layer_matches(layer, reference, x)
        first, *repeats = (layer(x) for _ in range(8))
        assert all(torch.equal(first, out) for out in repeats)


@all_backends
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(33000, 65536, 64), (140000, 64, 16384), (9_000_000, 8, 64), (1, 1 << 20, 4096)]
)
def test_offsets_past_32_bits_and_long_grids(device, m, n, k):
    codes = torch.full((n, k // 2), 0x22, dtype=torch.uint8, device="cuda")
    codes[-1] = 0x44
    layer = dsv4.Nvfp4Linear(codes, torch.full((n, k // 16), 0x38, dtype=torch.uint8, device="cuda"), 1 / k)
    x = torch.ones(m, k, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    out = layer(x)
    assert (out[:-1, :-1] == 1).all()
    assert out[-1, -2:].tolist() == [3, 6]


@all_backends
@pytest.mark.gpu
@all_activation_modes
@pytest.mark.parametrize("m", [3, 64, 200])
def test_chains_in_graphs_on_two_streams(device, activations, m):
    """With PDL, each launch overlaps the launch that writes its input, and reuses memory that an earlier one read."""
    chain = [make_layer_pair("cuda", n, k, activations=activations)[0] for n, k in [(4096, 1024), (1024, 4096)]] * 8
    model, runs = torch.nn.Sequential(*chain), []
    for _ in range(2):
        x, graph = torch.zeros(m, 1024, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
        model(x)
        with torch.cuda.graph(graph):
            runs.append((torch.cuda.Stream(), graph, x, model(x)))
    for seed in range(10):
        expected = x_value = make_normal("cuda", m, 1024, seed=seed).bfloat16()
        for layer in chain:
            expected = layer(expected)
            torch.cuda.synchronize()
        for stream, graph, x, _ in runs:
            with torch.cuda.stream(stream):
                x.copy_(x_value)
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, expected) for *_, out in runs)


@pytest.mark.gpu
def test_moving_to_the_gpu_allocates_only_packed_weights():
    layer, reference = make_layer_pair("cpu", 4096, 1024)
    before = torch.cuda.memory_allocated()
    layer.to("cuda", torch.bfloat16)
    assert torch.cuda.memory_allocated() - before <= 0.6 * 4096 * 1024
    assert_layer_matches(layer, reference.cuda(), make_activations("cuda", 5, 1024))
