"""Layers of a trained model, with the activations of a real forward pass."""

import pytest
import torch
from safetensors.torch import save_file

import dsv4
from dsv4.formats import nvfp4
from dsv4.numerics.errors import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The tide went out at noon, and by one o'clock the boats lay on their sides in the mud."
LAYERS = {
    "q, k and v fused": [f"model.layers.11.self_attn.{name}_proj" for name in "qkv"],
    "down": ["model.layers.11.mlp.down_proj"],
}


@pytest.fixture(scope="module")
def weights_and_inputs():
    """Maps each layer's name to its weight and input."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    captured = {}
    for name in (name for names in LAYERS.values() for name in names):
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, inputs, name=name: captured.update({name: (module.weight.detach(), inputs[0])})
        )
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return captured


@pytest.mark.full
@pytest.mark.parametrize("activations", ["bf16", "nvfp4"])
@pytest.mark.parametrize("layer_group", LAYERS)
def test_quantized_saved_and_loaded(weights_and_inputs, tmp_path, device, layer_group, activations):
    names = LAYERS[layer_group]
    shards = {name: nvfp4.quantize(weights_and_inputs[name][0]) for name in names}
    suffixes = ("weight", "weight_scale", "weight_scale_2")
    tensors = {f"{name}.{suffix}": shards[name][i] for name in names for i, suffix in enumerate(suffixes)}
    save_file(tensors, tmp_path / "model.safetensors")
    x = weights_and_inputs[names[0]][1]

    out = dsv4.Nvfp4Linear.from_checkpoint(tmp_path, *names, activations=activations, device=device)(x.to(device))
    reference_out = torch.cat(
        [dsv4.reference.Nvfp4Linear(*shards[name], activations=activations)(x) for name in names], -1
    )
    unquantized_out = x.double() @ torch.cat([weights_and_inputs[name][0] for name in names]).double().T
    kernel_errors, format_errors = measure(out.cpu(), reference_out), measure(reference_out, unquantized_out)
    print(f"\n{layer_group}, {activations} activations\n  format: {format_errors}\n  kernel: {kernel_errors}")
    assert kernel_errors.passed
    assert kernel_errors.worst_row < format_errors.worst_row < 0.2
