"""Assertions that tests of several operations share. A result is a tensor, or a sequence such as `(out, lse)`."""

import torch

from dsv4.numerics.errors import measure


def _wrap_in_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def assert_matches_reference(result, expected):
    """Assert that `out` or `(out, lse)` is within the library's row and LSE tolerances of the float64 reference."""
    pairs = zip(_wrap_in_tuple(result), _wrap_in_tuple(expected), strict=True)
    errors = measure(*(tensor for pair in pairs for tensor in pair))
    assert errors.passed, errors


def assert_equal(result, expected):
    """Assert that corresponding tensors are exactly equal. A NaN in either fails."""
    for index, pair in enumerate(zip(_wrap_in_tuple(result), _wrap_in_tuple(expected), strict=True)):
        assert torch.equal(*pair), f"tensor {index} of the result differs from the expected tensor"


def assert_close(result, expected, *, rtol, atol):
    """Assert that corresponding tensors are elementwise within `atol + rtol * abs(expected)`, in float64."""
    for tensor, expected_tensor in zip(_wrap_in_tuple(result), _wrap_in_tuple(expected), strict=True):
        torch.testing.assert_close(tensor.double(), expected_tensor.double(), rtol=rtol, atol=atol)


def assert_constant_rows(result, expected_out, expected_lse=None):
    """Assert that token `t` has the output `expected_out[t]` within one BF16 ULP, and the LSE `expected_lse[t]`.

    The values apply to all heads and channels. None skips that comparison.
    """
    for tensor, values, rtol in zip(result, (expected_out, expected_lse), (2**-7, 2e-6), strict=True):
        if values is not None:
            expected = torch.tensor(values, dtype=torch.float32, device=tensor.device)
            expected = expected.view(-1, *[1] * (tensor.ndim - 1)).expand_as(tensor)
            torch.testing.assert_close(tensor.float(), expected, rtol=rtol, atol=0)
