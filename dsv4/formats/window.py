"""The sliding-window metadata of one step: the slot that each token writes, and the slots that it attends to."""

from typing import NamedTuple

import torch

from dsv4.formats.checks import check_tensor

WINDOW = 128


class Window(NamedTuple):
    """Shared by the layers of a model. vLLM's window metadata holds the same four tensors."""

    positions: torch.Tensor
    """int64 [T]."""
    slots: torch.Tensor
    """int64 [T]: where each token's own row is written, or -1."""
    indices: torch.Tensor
    """int32 [T, W]: the slots that it attends to, including its own."""
    lengths: torch.Tensor | None = None
    """int32 [T]: the number of valid columns in `indices`."""

    @classmethod
    def of(
        cls,
        positions: torch.Tensor,
        block_table: torch.Tensor,
        page_size: int = 64,
        requests: torch.Tensor | None = None,
        size: int = WINDOW,
    ) -> "Window":
        """Build the metadata for `positions`. Position p of request r is in page `block_table[r, p // page_size]`.

        Token t belongs to request `requests[t]`, by default t. A negative position marks padding, which accesses no
        slot. Out-of-range and negative pages are skipped. The call does not synchronize with the GPU.
        """
        (token_count,) = check_tensor("positions", positions, (torch.int64,), ("T",))
        request_count, pages_per_request = check_tensor(
            "block_table", block_table, (torch.int32,), (token_count if requests is None else "B", "N")
        )
        if min(page_size, size, pages_per_request) < 1:
            raise ValueError(
                f"page_size, size and the table's width are {page_size, size, pages_per_request}, but must be positive"
            )
        if requests is None:
            requests = torch.arange(token_count, device=positions.device)
        check_tensor("requests", requests, (torch.int32, torch.int64), (token_count,))
        key_positions = positions[:, None] - torch.arange(size, device=positions.device)
        rows, columns = requests[:, None], key_positions // page_size
        page = block_table[rows.clamp(0, request_count - 1), columns.clamp(0, pages_per_request - 1)].long()
        is_valid = (
            (key_positions >= 0) & (columns < pages_per_request) & (rows >= 0) & (rows < request_count) & (page >= 0)
        )
        slots = torch.where(is_valid, page * page_size + key_positions % page_size, -1)
        return cls(positions.clamp(min=0), slots[:, 0].contiguous(), slots.int(), (positions + 1).clamp(0, size).int())
