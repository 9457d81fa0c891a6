"""The base module of `AttentionBlock` and its reference: state, argument validation and pickle migration."""

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.formats.rope import DEFAULT_MAX_POSITIONS, Rope
from dsv4.formats.window import WINDOW, Window
from dsv4.runtime.operators import forbid_backward
from dsv4.validation.kv_insert import check_epsilon

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_BUFFER_NAMES = ("q_norm", "kv_norm", "sink", "o_a")

Compressed = Keys | Callable[[torch.Tensor], Keys] | None
"""A function receives the normalized query latent [T, q_lora_rank], which is an indexer's input."""


def _check_linear(name: str, linear: Any, out_features: int, in_features: int | None) -> None:
    actual, expected = (linear.in_features, linear.out_features), (in_features or linear.in_features, out_features)
    if actual != expected:
        raise ValueError(f"{name} maps {actual[0]} values to {actual[1]}, but must map {expected[0]} to {expected[1]}")


def _check_shapes(q_a_kv: Any, q_norm: Any, kv_norm: Any, q_b: Any, sink: Any, o_a: Any, o_b: Any) -> None:
    (q_rank,), (head_count,) = check_tensor("q_norm", q_norm, None, ("rank",)), check_tensor("sink", sink, None, ("H",))
    check_tensor("kv_norm", kv_norm, None, (HEAD_DIM,))
    group_count, o_rank, group_width = check_tensor("o_a", o_a, _FLOAT_DTYPES, ("groups", "N", "K"))
    if group_count * group_width != head_count * HEAD_DIM:
        raise ValueError(f"o_a has shape {list(o_a.shape)}, but must take all {head_count} x {HEAD_DIM} head channels")
    _check_linear("q_a_kv", q_a_kv, q_rank + HEAD_DIM, None)
    _check_linear("q_b", q_b, head_count * HEAD_DIM, q_rank)
    _check_linear("o_b", o_b, q_a_kv.in_features, group_count * o_rank)


def _infer_compressor(rope: Rope) -> bool | None:
    """V4 applies YaRN only in layers with a compressor. Other custom frequencies imply nothing."""
    if rope.factor != 1:
        return True
    return False if rope == Rope.v4(compressed=False) else None


class AttentionBlockBase(torch.nn.Module):
    """Keeps the buffers' dtypes and the RoPE table correct when a block is cast, moved, loaded or assigned to."""

    linear: ClassVar[Callable[..., torch.nn.Module]]
    o_a_dtype: ClassVar[torch.dtype]
    q_norm: torch.Tensor
    kv_norm: torch.Tensor
    sink: torch.Tensor
    o_a: torch.Tensor
    rope: Rope
    max_positions: int
    _cos_sin: torch.Tensor

    def __init__(
        self,
        q_a_kv: torch.nn.Module,
        q_norm: torch.Tensor,
        kv_norm: torch.Tensor,
        q_b: torch.nn.Module,
        sink: torch.Tensor,
        o_a: torch.Tensor,
        o_b: torch.nn.Module,
        rope: Rope,
        eps: float = 1e-6,
        max_positions: int = DEFAULT_MAX_POSITIONS,
        batch_invariant: bool = False,
        *,
        has_compressor: bool | None = None,
        window_size: int = WINDOW,
    ) -> None:
        super().__init__()
        _check_shapes(q_a_kv, q_norm, kv_norm, q_b, sink, o_a, o_b)
        for name, tensor in zip(_BUFFER_NAMES, (q_norm, kv_norm, sink, o_a), strict=True):
            self.register_buffer(name, self._convert_buffer(name, tensor.detach().to(o_a.device, copy=True)))
        self._check_supported_shapes()
        self._set_rope(rope, max_positions)
        self.eps, self.batch_invariant, self.window_size = eps, batch_invariant, window_size
        self.has_compressor = _infer_compressor(rope) if has_compressor is None else has_compressor
        self.q_a_kv, self.q_b, self.o_b = q_a_kv, q_b, o_b

    @property
    def heads(self) -> int:
        return len(self.sink)

    @property
    def cos_sin(self) -> torch.Tensor:
        """The table of `rope`. It is not a buffer, so that the layers of a model share it even after they are moved."""
        return self._cos_sin

    def forward(self, x: torch.Tensor, window: Window, cache: V4Cache, compressed: Compressed = None) -> torch.Tensor:
        """Write the tokens' rows to the window `cache`, and attend to it and to the `compressed` entries.

        `x` and the result are [T, hidden]. With tensor parallelism, the caller adds the ranks' results.
        """
        check_tensor("x", x, None, ("T", "hidden"))
        is_autocast = torch.is_autocast_enabled(device_type := "cuda" if x.is_cuda else "cpu")
        with torch.no_grad(), torch.autocast(device_type, enabled=False) if is_autocast else nullcontext():
            out = self._compute_output(x, window, cache, compressed)
        if torch.is_grad_enabled():
            out = out.detach()  # Autograd cannot attach a history to a view that was made in `no_grad`.
            forbid_backward("AttentionBlock", [out], [x, *self.parameters()])
        return out

    def _compute_output(self, x: torch.Tensor, window: Window, cache: V4Cache, compressed: Compressed) -> torch.Tensor:
        raise NotImplementedError

    def _build_key_lists(
        self, window: Window, cache: V4Cache, compressed: Compressed, latent: torch.Tensor
    ) -> list[Keys]:
        if not isinstance(window, Window):
            raise TypeError(f"window is a {type(window).__name__}, but must be a dsv4.Window")
        if not isinstance(cache, V4Cache):
            raise TypeError(f"cache is a {type(cache).__name__}, but must be a dsv4.V4Cache")
        if compressed is None and self.has_compressor:
            raise ValueError(
                "compressed is None, but this is a CSA or HCA layer (has_compressor=True); pass its compressed "
                "entries, or if there are none yet, a dsv4.Keys whose indices have shape [T, 0]"
            )
        if compressed is not None and self.has_compressor is False:
            raise ValueError(
                "compressed is given, but this is a window-only layer (has_compressor=False), whose RoPE differs from "
                "that of compressed entries; check the layer index, and compress_ratios in config.json"
            )
        key_lists = {"window": Keys(cache, window.indices, window.lengths)}
        if compressed is not None:
            key_lists["compressed"] = compressed(latent) if callable(compressed) else compressed
        for name, keys in key_lists.items():
            if not isinstance(keys, Keys):
                raise TypeError(
                    f"{name} is a {type(keys).__name__}, but must be a dsv4.Keys or a function returning one"
                )
            keys.check(name, len(latent))
        # Other widths may be padded or truncated to the sequence, and reading `lengths` would synchronize with the GPU.
        if self.window_size != WINDOW and key_lists["window"].width == WINDOW:
            raise ValueError(
                f"window.indices has the default width of {WINDOW}, but this layer has window_size={self.window_size}; "
                "pass size=block.window_size to Window.of"
            )
        return list(key_lists.values())

    def extra_repr(self) -> str:
        return f"heads={self.heads}, groups={len(self.o_a)}, has_compressor={self.has_compressor}, rope={self.rope}"

    def _convert_buffer(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` as the kernels read it, copying only if necessary."""
        tensor = tensor.detach()
        tensor = (tensor.bfloat16().to(self.o_a_dtype) if name == "o_a" else tensor.float()).contiguous()
        return tensor.clone() if tensor.data_ptr() % 16 else tensor

    def _set_rope(self, rope: Rope, max_positions: int) -> None:
        if not isinstance(rope, Rope):
            raise TypeError(f"rope is a {type(rope).__name__}, but must be a dsv4.Rope")
        table = rope.table(max_positions, self.o_a.device)
        vars(self).update(rope=rope, max_positions=len(table), _cos_sin=table)

    def _move_table(self) -> None:
        """Move the table to o_a's device. A reference block that 0.2.0 pickled has its table, but no `rope`."""
        device = self.o_a.device
        self._cos_sin = self._cos_sin.to(device) if self.rope is None else self.rope.table(self.max_positions, device)

    def _check_supported_shapes(self) -> None:
        """Raise if the implementation cannot compute a block of these sizes."""

    def _check_batch_invariant(self) -> None:
        """Raise if the block cannot be batch-invariant."""

    def __setattr__(self, name: str, value: Any) -> None:
        """`load_state_dict(assign=True)` also assigns buffers through this method."""
        if name in ("rope", "max_positions"):
            return self._set_rope(**{"rope": self.rope, "max_positions": self.max_positions, name: value})
        if name == "cos_sin":
            raise AttributeError("cos_sin is computed from rope and max_positions; assign to those")
        if name in _BUFFER_NAMES:
            check_tensor(name, value, _FLOAT_DTYPES, getattr(self, name).shape)
            value = self._convert_buffer(name, value)
        elif name == "eps":
            value = check_epsilon(float(value) if isinstance(value, Real) else value)
        elif name == "window_size":
            if not isinstance(value, Integral) or int(value) < 1:
                raise ValueError(f"window_size is {value!r}; expected a positive integer")
            value = int(value)
        elif name == "has_compressor":
            value = None if value is None else bool(value)
        elif name == "batch_invariant":
            if value := bool(value):
                self._check_batch_invariant()
            for linear in self.children():
                if hasattr(linear, "batch_invariant"):
                    linear.batch_invariant = value
        super().__setattr__(name, value)
        if name == "o_a":
            self._move_table()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A cast skips the buffers of the block and of its NVFP4 linears, whose dtypes are fixed."""
        modules: list[torch.nn.Module] = [self, *(child for child in self.children() if type(child) is self.linear)]
        fixed_ids = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}

        def apply_without_cast(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            is_skipped = converted.dtype != tensor.dtype and id(tensor) in fixed_ids
            return tensor.to(converted.device) if is_skipped else converted

        super()._apply(apply_without_cast, recurse)
        self._move_table()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        table = state.pop("_cos_sin")
        return state | {"cos_sin": table if self.rope is None else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of 0.2.0 lack the attributes that have defaults here, and hold `heads`."""
        rope = state.get("rope")
        has_compressor = None if rope is None else _infer_compressor(rope)
        defaults = {"rope": None, "batch_invariant": False, "window_size": WINDOW, "has_compressor": has_compressor}
        state = defaults | state
        state.pop("heads", None)
        state["_cos_sin"] = table = state.pop("cos_sin")
        if rope is None:
            state["max_positions"] = len(table)
        super().__setstate__(state)
        self._move_table()
