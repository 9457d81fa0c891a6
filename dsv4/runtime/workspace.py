"""Uninitialized memory that a call may use until its last launch ends."""

import threading

import torch


class _ThreadWorkspaces(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], tuple[torch.Tensor, int]] = {}


_workspaces = _ThreadWorkspaces()


def get_workspace(like: torch.Tensor, device_index: int, size: int, keep: bool) -> torch.Tensor:
    """At least `size` bytes on the device of `like`.

    The calls of one thread on one stream run in order, so with `keep` they share a buffer, which saves an allocation.
    Two threads never share one: another thread's launch may come between the launches of a call. Nor does a captured
    call: its graph may be replayed on any stream, and has to own its workspace.
    """
    if keep and device_index >= 0:
        # The public `current_stream` builds an object, which takes longer than the allocation.
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        if stream == 0 or not torch.cuda.is_current_stream_capturing():
            workspace = _workspaces.by_stream.get(key := (device_index, stream))
            if workspace is None or workspace[1] < size:
                workspace = _workspaces.by_stream[key] = like.new_empty(size, dtype=torch.uint8), size
            return workspace[0]
    return like.new_empty(size, dtype=torch.uint8)
