"""Layers and inputs for the tests of the NVFP4 GEMMs."""

import torch

import dsv4
from dsv4.formats import nvfp4


def format_config_id(config):
    tile = [getattr(config, field) for field in ("tile_m", "tile_n", "warp_n") if hasattr(config, field)]
    return "-".join(map(str, [type(config).__name__, config.dtype, *tile]))


def make_normal(device, *shape, seed=0):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


def make_layer_pair(device, n, k, bias=True, **options):
    """Return a layer with one global scale per output column, and the reference layer with the same weights."""
    weight = make_normal(device, n, k, seed=1) * make_normal(device, n, k // 16, seed=2).exp2().repeat_interleave(
        16, -1
    )
    codes, scales, global_scale = nvfp4.quantize(weight)
    global_scale = global_scale * make_normal(device, n, seed=3).exp2() / k**0.5
    arguments = codes, scales, global_scale, make_normal(device, n, seed=4) if bias else None
    return dsv4.Nvfp4Linear(*arguments, **options), dsv4.reference.Nvfp4Linear(*arguments, **options)


def make_activations(device, *shape, dtype=torch.bfloat16):
    """Return activations with an outlier channel, as a view into a NaN-filled buffer."""
    x = torch.full((*shape[:-1], shape[-1] + 16), torch.nan, device=device, dtype=dtype)[..., 8:-8]
    x.copy_(make_normal(device, *shape))[..., 3] *= 20
    return x
