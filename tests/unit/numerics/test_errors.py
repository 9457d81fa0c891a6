import math

import pytest
import torch

from dsv4.numerics.errors import measure
from dsv4.reference.inputs import Generator


def test_doubled_output_fails_although_its_cosine_is_one():
    expected = Generator("cpu").sample_normal(4, 512)
    errors = measure(2 * expected, expected)
    assert not errors.passed
    assert (errors.cosine, errors.worst_row, errors.wmape) == pytest.approx((1, 1, 1))


@pytest.mark.parametrize(
    ("out", "lse", "passed"),
    [
        (0, -math.inf, True),
        (1e-9, -math.inf, False),
        (math.nan, -math.inf, False),
        (0, math.inf, False),
        (0, -1e30, False),
    ],
)
def test_empty_row_must_be_exact(out, lse, passed):
    errors = measure(torch.full((1, 8), out), torch.zeros(1, 8), torch.tensor([lse]), torch.tensor([-math.inf]))
    assert errors.passed == passed


@pytest.mark.parametrize(("lse", "passed"), [(1000.011, True), (1000.013, False), (math.nan, False)])
def test_lse_tolerance_grows_with_the_lse(lse, passed):
    assert measure(torch.ones(1, 8), torch.ones(1, 8), torch.tensor([lse]), torch.tensor([1000.0])).passed == passed
