"""Kernel arguments that are converted once for the addresses that a serving loop passes repeatedly.

Converting a torch tensor costs a launch 0.15 us, and a converted one a fifth of that. A binding holds addresses
and metadata, not tensors, and owns no memory. So it is never stale and keeps nothing allocated.
"""

from collections.abc import Hashable
from typing import Any

import torch

from dsv4.runtime.plan_cache import insert_bounded
from dsv4.validation.aliasing import MemoryLayout

MIN_CALLS_TO_BIND = 32
"""Binding costs about as much as it saves in this many calls."""

bindings: dict[Hashable, Any] = {}
"""Keyed by the addresses of the call's tensors, followed by its plan's identifier."""
_call_counts: dict[int, int] = {}


def count_unbound_call(key: Hashable) -> bool:
    """Count a call with `key`, and return whether to bind it now."""
    key_hash = hash(key)
    call_count = insert_bounded(_call_counts, key_hash, _call_counts.get(key_hash, 0) + 1)
    return call_count % MIN_CALLS_TO_BIND == 0


def convert_tensor(tensor: torch.Tensor) -> Any:
    """Return the argument that a kernel takes without further conversion. The emulator takes torch tensors."""
    if tensor.is_cpu:
        return tensor
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)


def make_unowned_handle(argument: Any) -> Any:
    """The kernel argument for a tensor's address and metadata, with no reference to its storage."""
    if not isinstance(argument, torch.Tensor):
        return argument
    view = argument.new_empty(0 if argument.numel() else argument.shape)
    if argument.numel():
        byte_span = MemoryLayout.from_tensor(argument).byte_span
        storage: Any = torch._C._construct_storage_from_data_pointer(argument.data_ptr(), argument.device, byte_span)
        view.set_(storage, 0, argument.shape, argument.stride())
    return convert_tensor(view)
