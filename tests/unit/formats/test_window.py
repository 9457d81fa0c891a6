"""`Window.of`."""

import torch

import dsv4


def test_window_of_a_block_table():
    table = torch.tensor([[7, 3], [-1, 5]], dtype=torch.int32)
    window = dsv4.Window.of(torch.tensor([0, 5, 4, -1, 8, 0]), table, 4, torch.tensor([0, 0, 1, 0, 1, 2]), size=3)
    assert window.slots.tolist() == [28, 13, 20, -1, -1, -1] and window.lengths.tolist() == [1, 3, 3, 0, 3, 1]
    assert window.indices.tolist() == [[28, -1, -1], [13, 12, 31], [20, -1, -1], [-1] * 3, [-1, 23, 22], [-1] * 3]
    assert window.positions.tolist() == [0, 5, 4, 0, 8, 0]
