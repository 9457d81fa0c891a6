"""Invalid arguments of `quantize_activation_nvfp4`."""

import pytest
import torch

import dsv4


@pytest.mark.parametrize(
    ("shape", "global_scale", "message"),
    [((2, 24), None, "multiple of 16"), ((2, 16), 0.0, "positive"), ((2, 16), torch.ones(2), "one float")],
)
def test_invalid_arguments_raise(device, shape, global_scale, message):
    with pytest.raises(ValueError, match=message):
        dsv4.quantize_activation_nvfp4(torch.ones(shape, dtype=torch.bfloat16, device=device), global_scale)
