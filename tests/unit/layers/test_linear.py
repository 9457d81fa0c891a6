"""What `Nvfp4Linear` does as a module, without launching anything."""

import copy
import io

import pytest
import torch

from dsv4 import Nvfp4Linear
from dsv4.formats import nvfp4


def make_arguments(n=70, k=80, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes, scales, _ = nvfp4.quantize(torch.randn(n, k, generator=generator))
    global_scale, bias = torch.rand(2, n, generator=generator) + 0.1
    return {"weight": codes, "weight_scale": scales, "global_scale": global_scale, "bias": bias}


def has_state(layer, expected):
    pairs = zip(layer.state_dict().values(), expected.values(), strict=True)
    return all(a.dtype == b.dtype and torch.equal(a.cpu().float(), b.float()) for a, b in pairs)


def test_state_dict_has_the_checkpoint_layout():
    layer = Nvfp4Linear(**make_arguments())
    assert list(layer.state_dict()) == ["weight", "weight_scale", "weight_scale_2", "bias"]
    assert has_state(layer, make_arguments())


@pytest.mark.parametrize("cast", [torch.nn.Module.half, torch.nn.Module.bfloat16, torch.nn.Module.double])
def test_casting_a_model_does_not_round_its_scales(cast):
    assert has_state(cast(Nvfp4Linear(**make_arguments())), make_arguments())


def test_loading_keeps_addresses():
    model, other = (torch.nn.Sequential(Nvfp4Linear(**make_arguments(seed=seed))) for seed in (0, 1))
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    model.load_state_dict(other.state_dict())
    assert has_state(model[0], make_arguments(seed=1))
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_layer_built_on_the_meta_device(assign):
    layer = Nvfp4Linear(**{name: value.to("meta") for name, value in make_arguments().items()})
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(Nvfp4Linear(**make_arguments()).state_dict(), assign=assign)
    assert has_state(layer, make_arguments())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_2": torch.tensor(0.0)}, "positive"),
        ({"weight_scale": None}, "must be loaded together"),
        (Nvfp4Linear(**make_arguments(n=71)).state_dict(), "out_features=71"),
    ],
)
def test_a_failed_load_changes_nothing(changes, message):
    layer = Nvfp4Linear(**make_arguments())
    state = Nvfp4Linear(**make_arguments(seed=1)).state_dict() | changes
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None}, strict=False)
    assert has_state(layer, make_arguments())


def test_pickles_and_copies_use_the_checkpoint_layout():
    layer, file = Nvfp4Linear(**make_arguments(), activations="nvfp4", input_scale=0.5), io.BytesIO()
    torch.save(layer, file)
    assert b"_weights" not in file.getvalue()
    for restored in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(layer):
        assert has_state(restored, make_arguments() | {"input_scale": torch.tensor(0.5)})
        assert restored.activations == "nvfp4"


def test_pickle_with_the_mma_backend_opens_as_sm80():
    layer, file = Nvfp4Linear(**make_arguments()), io.BytesIO()
    vars(layer)["backend"] = "mma"  # Releases up to 0.2.0 did not validate assignments.
    torch.save(layer, file)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert restored.backend == "sm80" and has_state(restored, make_arguments())


@pytest.mark.parametrize(("n", "k"), [(4096, 256), (7168, 384), (16160, 512), (64, 4096)])
def test_buffers_take_at_most_0_6_bytes_per_weight(n, k):
    layer = Nvfp4Linear(**make_arguments(n, k))
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) <= 0.6 * n * k


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(70, 80)}, r"weight is float32 \[70, 80\].*uint8 \[N, K/2\]"),
        ({"weight": torch.ones(70, 12, dtype=torch.uint8)}, "multiple of 16"),
        ({"weight_scale": torch.ones(70, 5)}, r"weight_scale is float32.*float8_e4m3fn"),
        ({"weight_scale": torch.full((70, 5), 0xFF, dtype=torch.uint8)}, r"0xff at \[0, 0\] and 349 more"),
        ({"global_scale": -1.0}, r"global_scale has -1\.0"),
        ({"global_scale": torch.ones(2)}, "each of the 70"),
        ({"bias": torch.ones(69)}, r"bias is float32 \[69\]"),
        ({"activations": "fp8"}, "activations is 'fp8'"),
        ({"backend": "sm70"}, "backend is 'sm70'.*'sm80'"),
        ({"backend": "sm100"}, "needs activations='nvfp4'"),
        ({"input_scale": 1.0}, "needs activations='nvfp4'"),
    ],
)
def test_invalid_arguments_raise(changes, message):
    with pytest.raises(ValueError, match=message):
        Nvfp4Linear(**make_arguments() | changes)


def test_invalid_inputs_raise():
    layer, x = Nvfp4Linear(**make_arguments()), torch.ones(2, 80, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="x is float32"):
        layer(x.float())
    with pytest.raises(ValueError, match=r"\[2, 64\].*must be 80"):
        layer(x[:, :64])
    with pytest.raises(ValueError, match="x is on meta, but the layer is on cpu"):
        layer(x.to("meta"))
    with pytest.raises(ValueError, match="emulate"):
        layer(x)
