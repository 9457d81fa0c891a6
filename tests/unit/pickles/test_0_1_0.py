"""Objects that 0.1.0 wrote with torch.save. Never regenerate the file: it represents files that users have stored."""

import copy
from pathlib import Path

import pytest
import torch

import dsv4


@pytest.fixture
def released():
    return torch.load(Path(__file__).with_name("pickles-0.1.0.pt"), weights_only=False)


def test_a_layer_keeps_its_options_and_weights(released):
    layer = released["layer"]
    assert (layer.activations, layer.batch_invariant, layer.backend) == ("nvfp4", True, "sm80")
    assert {name: tensor.float().unique().tolist() for name, tensor in layer.state_dict().items()} == {
        "weight": [0x22],
        "weight_scale": [2],
        "weight_scale_2": [0.5, 3],
        "bias": [-1, 1],
        "input_scale": [0.25],
    }


def test_keys_keep_their_rows(released):
    """The keys were used in a call before pickling. They index a row of 2s and a row of 4s."""
    keys = copy.deepcopy(released["keys"])
    out, _ = dsv4.reference.sparse_attention(torch.zeros(1, 1, 512), [keys])
    assert out.unique().tolist() == [3]
