import math

import pytest

from dsv4.reference.inputs import Generator


def test_generated_logits_have_a_standard_deviation_near_four():
    generator = Generator("cpu")
    assert (
        generator.make_queries(1, 128).double() @ generator.make_rows(500).double().T / math.sqrt(512)
    ).std() == pytest.approx(4, abs=0.3)
