"""vLLM's own linear layers, quantization configs and weight loaders, with dsv4's GEMM under them."""

from unittest.mock import Mock

import pytest
import torch
from vllm import envs
from vllm.model_executor.kernels.linear import MarlinNvFp4LinearKernel
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import finish_reload, record_metadata_for_reloading, start_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed

import dsv4
from dsv4.formats import nvfp4
from dsv4.numerics.errors import compute_row_errors
from tests.vllm import engine, machine

CPU = torch.device("cpu")
TOOLS = ["modelopt", "compressed-tensors"]


def make_quant_config(tool, weight_only):
    if tool == "modelopt":
        return ModelOptNvFp4Config.from_config({"quant_algo": "W4A16_NVFP4" if weight_only else "NVFP4"})
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp4, "input_activations": None if weight_only else fp4}
    return CompressedTensorsConfig.from_config({"format": "nvfp4-pack-quantized", "config_groups": {"all": group}})


class FusedLinear:
    """A layer of two fused shards, whose global scales differ by a factor of about 8."""

    def __init__(self, tool="modelopt", weight_only=False, widths=(96, 32), in_features=128, bias=False, **arguments):
        self.config, self.tool, self.widths, self.in_features = (
            engine.make_config(**arguments),
            tool,
            widths,
            in_features,
        )
        with engine.enter_loading_context(self.config):
            quant_config = make_quant_config(tool, weight_only)
            self.layer = MergedColumnParallelLinear(
                in_features, list(widths), bias=bias, quant_config=quant_config, prefix="fused", return_bias=False
            )
        self.model = torch.nn.Sequential(self.layer)
        self.names = set(dict(self.layer.named_parameters()))
        record_metadata_for_reloading(self.model)

    @property
    def kernel(self):
        return getattr(self.layer, "scheme", self.layer.quant_method).kernel

    def load_checkpoint(self, seed=0, sizes=(0.02, 0.16), global_scale=None):
        """Pass a checkpoint to the layer's weight loaders. `global_scale` replaces every shard's own."""
        generator, self.shards = torch.Generator().manual_seed(seed), []
        for shard, (width, size) in enumerate(zip(self.widths, sizes, strict=True)):
            weight = torch.randn(width, self.in_features + 1, generator=generator, dtype=torch.float32) * size
            codes, scales, multiplier = nvfp4.quantize(weight[:, 1:])
            multiplier = multiplier if global_scale is None else torch.tensor(global_scale, dtype=torch.float32)
            bias = weight[:, 0].to(self.config.model_config.dtype) if "bias" in self.names else None
            self.shards.append((codes, scales, multiplier, bias))
            stored, calibrated = multiplier * (size > 0), torch.tensor(0.01 + shard, dtype=torch.float32)
            tensors = {"weight": codes, "weight_scale_2": stored, "input_scale": calibrated}
            if self.tool != "modelopt":
                tensors = {"weight_packed": codes, "weight_global_scale": 1 / stored, "input_global_scale": calibrated}
            for name, tensor in (tensors | {"weight_scale": scales, "bias": bias}).items():
                if name in self.names:
                    parameter = getattr(self.layer, name)
                    parameter.weight_loader(parameter, tensor, shard)

    def process_weights(self):
        with engine.enter_loading_context(self.config):
            process_weights_after_loading(self.model, self.config.model_config, CPU)

    def load_weights(self, **options):
        self.load_checkpoint(**options)
        self.process_weights()
        return self

    def reload_weights(self, seed):
        with engine.enter_loading_context(self.config):
            start_reload(self.model)
            self.load_checkpoint(seed)
            finish_reload(self.model, self.config.model_config, CPU)

    def make_input(self, *shape):
        x = torch.randn(*shape or (5,), self.in_features, generator=torch.Generator().manual_seed(9))
        return x.to(self.config.model_config.dtype)

    def assert_matches_reference(self, *shape, activations="bf16", forward=None):
        """Compare each shard separately, since the larger shard would mask a scale error in the smaller one."""
        x = self.make_input(*shape)
        with torch.inference_mode():
            out = (self.layer if forward is None else forward)(x)
        assert out.dtype == x.dtype
        for part, shard in zip(out.split(self.widths, dim=-1), self.shards, strict=True):
            expected = dsv4.reference.Nvfp4Linear(*shard, activations=activations)(x)
            assert compute_row_errors(part, expected).max() < 8e-3


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_each_fused_shard_keeps_its_scale(tool, weight_only, log):
    FusedLinear(tool, weight_only).load_weights().assert_matches_reference()
    FusedLinear(tool, weight_only).load_weights()
    assert [record.message for record in log.records if "NVFP4 linear" in record.message] == [
        "dsv4 serves NVFP4 linears: 16-bit activations, and each fused shard keeps its own global scale."
    ]


@pytest.mark.parametrize(
    ("gpu", "weight_only", "activations"),
    [("sm_100a", False, "nvfp4"), ("sm_100a", True, "bf16"), ("sm_80", False, "bf16")],
    indirect=["gpu"],
)
def test_only_blackwell_quantizes_activations(gpu, weight_only, activations):
    FusedLinear(weight_only=weight_only).load_weights().assert_matches_reference(activations=activations)


@pytest.fixture
def stock_loads(monkeypatch):
    """Records the layers that vLLM's own kernel is given. Its repacking needs a GPU."""
    process = Mock()
    monkeypatch.setattr(MarlinNvFp4LinearKernel, "process_weights_after_loading", process)
    return process


@pytest.mark.parametrize("gpu", ["sm_80", "sm_100a"], indirect=True)
@pytest.mark.parametrize("tool", TOOLS)
def test_off_hopper_only_unequal_global_scales_replace_vllms_kernel(tool, gpu, stock_loads, log):
    assert type(FusedLinear(tool, weight_only=True).load_weights(global_scale=0.25).kernel) is MarlinNvFp4LinearKernel
    assert stock_loads.call_count == 1 and not gpu.loaded and "DSV4_VLLM_ENABLE=linear turns it on" in log.text
    fused = FusedLinear(tool, weight_only=True).load_weights()
    fused.assert_matches_reference()
    assert stock_loads.call_count == 1 and get_input_quant_key(fused.layer) is None


@pytest.mark.parametrize("gpu", ["sm_100a"], indirect=True)
def test_opting_in_serves_equal_global_scales_too(gpu, monkeypatch):
    monkeypatch.setenv("DSV4_VLLM_ENABLE", "linear")
    FusedLinear(weight_only=True).load_weights(global_scale=0.25).assert_matches_reference()


@pytest.mark.parametrize("gpu", ["sm_100a"], indirect=True)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_vllms_kernel_rejects_a_reload_with_unequal_global_scales(load_format, gpu, stock_loads):
    fused = FusedLinear(weight_only=True, load_format=load_format)
    fused.load_weights(global_scale=None if load_format == "dummy" else 0.25)
    assert type(fused.kernel) is MarlinNvFp4LinearKernel
    with pytest.raises(ValueError, match=r"fused: the reloaded shards have unequal .* DSV4_VLLM_ENABLE=linear"):
        fused.reload_weights(seed=1)


def test_a_strict_scheme_quantizes_activations_on_hopper_too(monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    FusedLinear().load_weights().assert_matches_reference(activations="nvfp4")


def test_fp16_with_odd_sizes_a_bias_and_a_batch_dimension():
    FusedLinear(widths=(37, 13), in_features=80, bias=True, dtype="float16").load_weights().assert_matches_reference(
        2, 3
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_a_shard_of_zeros(tool):
    fused = FusedLinear(tool).load_weights(sizes=(0.02, 0))
    assert fused.layer(fused.make_input())[:, 96:].eq(0).all()


def test_mla_layers_can_recover_their_weights():
    fused = FusedLinear().load_weights()
    weight = get_and_maybe_dequant_weights(fused.layer, torch.bfloat16)
    assert compute_row_errors(weight, torch.cat([nvfp4.dequantize(*shard[:3]) for shard in fused.shards])).max() < 8e-3


def test_batch_invariance(monkeypatch):
    fused = FusedLinear(in_features=2048)
    assert not fused.load_weights().kernel.linear.batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    fused = FusedLinear(in_features=2048).load_weights()
    x = fused.make_input(20)
    assert fused.kernel.linear.batch_invariant
    assert torch.equal(fused.layer(x)[:1], fused.layer(x[:1]))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("tool", TOOLS)
def test_reloading_keeps_the_addresses_that_graphs_captured(tool, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    fused = FusedLinear(tool, widths=(72, 32)).load_weights()

    def get_addresses():
        return [fused.layer.weight.data_ptr(), fused.layer.dsv4_affine.data_ptr()]

    captured = get_addresses()
    for seed in (1, 2):
        fused.reload_weights(seed)
        fused.assert_matches_reference()
        assert get_addresses() == captured


@pytest.mark.parametrize("tool", TOOLS)
def test_dummy_weights_run_and_real_ones_can_follow(tool):
    fused = FusedLinear(tool, load_format="dummy")
    DummyModelLoader(fused.config.load_config).load_weights(fused.model, fused.config.model_config)
    fused.process_weights()
    assert fused.layer(fused.make_input()).isfinite().all()
    fused.reload_weights(seed=1)
    fused.assert_matches_reference()


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90a"], indirect=True)
def test_weights_that_another_process_packed(gpu):
    owner, fused = FusedLinear().load_weights(), FusedLinear()
    for name, parameter in owner.layer.named_parameters():
        fused.layer.register_parameter(name, parameter)
    with weights_already_processed():
        fused.process_weights()
    fused.shards = owner.shards
    fused.assert_matches_reference()


@pytest.mark.parametrize("tool", TOOLS)
def test_the_checkpoint_layout_is_not_kept_beside_the_packed_one(tool):
    layer = FusedLinear(tool, widths=(512, 512), in_features=1024).load_weights().layer
    storage_bytes = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}
    assert sum(storage_bytes.values()) < 0.58 * 1024 * 1024


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90a", "sm_100a"], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_no_batch_needs_a_kernel_that_was_not_loaded_with_the_model(gpu, dtype):
    fused, selected = FusedLinear(widths=(1024, 1024), in_features=512, dtype=dtype).load_weights(), set()
    gpu.kernel = lambda config: selected.add(config) or (lambda *_: None)
    for tokens in (1, 9, 33, 100, 500, 8192):
        fused.layer(fused.make_input(tokens))
    assert selected and selected <= gpu.loaded


def test_a_corrupt_scale_raises_with_the_layer_name():
    fused = FusedLinear("compressed-tensors")
    fused.load_checkpoint()
    fused.layer.weight_scale.data.view(torch.uint8)[3, 1] = 0x7F
    with pytest.raises(ValueError, match=r"fused: weight_scale has 0x7f at \[3, 1\]"):
        fused.process_weights()


def test_a_layer_compiles_into_one_graph_for_every_batch_size():
    fused, graphs = FusedLinear(bias=True).load_weights(), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(fused.layer, fullgraph=True, dynamic=True, backend=record_graph)
    fused.assert_matches_reference(5, forward=compiled)
    fused.assert_matches_reference(7, forward=compiled)
    assert len(graphs) == 1


def test_graphs_compiled_for_other_kernels_are_not_reused(monkeypatch):
    monkeypatch.delitem(envs.environment_variables, "DSV4_VLLM_SERVES_LINEAR", raising=False)
    before = envs.compile_factors()
    FusedLinear()
    assert envs.compile_factors() != before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"linear_backend": "marlin"}, "the linear backend is set to marlin"),
        ({"cpu_offload_gb": 1}, "weights are offloaded"),
        ({"dtype": "float32"}, "the model is torch.float32"),
    ],
)
def test_other_configs_keep_vllms_kernel(arguments, reason, log):
    assert type(FusedLinear(**arguments).kernel).__name__ == "MarlinNvFp4LinearKernel"
    assert f"dsv4 leaves NVFP4 linears to vLLM: {reason}" in log.text


@pytest.mark.parametrize(
    ("capability", "reason"), [((8, 7), "no kernels for this GPU (sm_87)"), ((12, 0), "not known to be faster")]
)
def test_other_gpus_keep_vllms_kernel(capability, reason, log, monkeypatch):
    monkeypatch.setattr(machine.Platform, "capability", capability)
    assert type(FusedLinear().kernel).__module__.startswith("vllm.")
    assert reason in log.text


@pytest.mark.parametrize(
    "error",
    [dsv4.ToolchainError("gcc is missing."), dsv4.KernelCheckError("A wrong answer."), OSError("Read-only cache.")],
)
def test_kernels_that_fail_to_build_or_self_test_are_not_used(error, gpu, log):
    def raise_error(_):
        raise error

    gpu.kernel = raise_error
    assert type(FusedLinear().kernel).__module__.startswith("vllm.")
    assert f"dsv4 leaves NVFP4 linears to vLLM: {type(error).__name__}: {error}" in log.text
