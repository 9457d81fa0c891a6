"""Builds one tensor-parallel rank of an attention block from a checkpoint."""

import operator
import os
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import torch

from dsv4.checkpoint.attention_layer import AttentionLayer
from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.nvfp4 import StoredLinear, read_fused_linear
from dsv4.checkpoint.reader import Checkpoint, open_checkpoint
from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.formats.nvfp4 import NVFP4_BLOCK


def _slice_rows(stored: StoredLinear, rows: slice) -> StoredLinear:
    weight, scales, global_scale, bias, _ = stored
    return StoredLinear(weight[rows], scales[rows], global_scale[rows], None if bias is None else bias[rows], None)


def _slice_columns(stored: StoredLinear, start: int, stop: int) -> StoredLinear:
    """Only the first rank adds the bias."""
    weight, scales = (
        stored.weight[:, start // 2 : stop // 2],
        stored.weight_scale[:, start // NVFP4_BLOCK : stop // NVFP4_BLOCK],
    )
    bias = None if start else stored.bias
    return StoredLinear(weight.contiguous(), scales.contiguous(), stored.global_scale, bias, None)


def _read_output_groups(
    layer: AttentionLayer, head_count: int, device: torch.device, rank: int, world_size: int
) -> torch.Tensor:
    """Return this rank's groups of o_a, in BF16."""
    o_a = layer.read_projection("o_a")
    group_count, remainder = divmod(head_count * HEAD_DIM, o_a.in_features)
    if remainder or o_a.in_features % HEAD_DIM or len(o_a.weight) % group_count or o_a.bias is not None:
        actual = f"{len(o_a.weight)} x {o_a.in_features}{' with a bias' * (o_a.bias is not None)}"
        raise CheckpointError(
            f"{layer.get_prefix('o_a')} is {actual}, but must take equal groups of {head_count} heads"
        )
    if group_count % world_size:
        raise ValueError(f"world_size is {world_size}, but must divide the layer's {group_count} output groups")
    row_count = len(o_a.weight) // world_size
    rows = torch.cat([*o_a.dequantize_rows(slice(rank * row_count, (rank + 1) * row_count), device)])
    return rows.unflatten(0, (group_count // world_size, -1))


class BlockCheckpointMixin:
    """Provides `from_checkpoint` for `AttentionBlock` and its reference."""

    linear: ClassVar[Callable[..., torch.nn.Module]]

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str] | Checkpoint,
        layer: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        activations: str = "bf16",
        batch_invariant: bool = False,
        max_positions: int | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Read one layer whose q_a, kv, q_b and o_b are NVFP4, under transformers' names or DeepSeek's.

        With tensor parallelism, `rank` of `world_size` takes its share of the output groups, with their heads and
        sinks. RoPE, `eps`, `window_size` and the default `max_positions` come from config.json, or else are V4's.
        """
        if not (isinstance(rank, Integral) and isinstance(world_size, Integral) and 0 <= rank < world_size):
            raise ValueError(f"rank is {rank!r} and world_size {world_size!r}, but 0 <= rank < world_size must hold")
        rank, world_size = int(rank), int(world_size)
        source = AttentionLayer(open_checkpoint(folder), operator.index(layer))
        device = torch.device(torch.get_default_device() if device is None else device)
        q_a_kv, q_b, o_b = (
            read_fused_linear(source.checkpoint, [source.get_prefix(role) for role in roles])
            for roles in (("q_a", "kv"), ("q_b",), ("o_b",))
        )
        sink = source.read_sink()
        if sink is None or sink.shape != (len(q_b.weight) / HEAD_DIM,) or sink.isnan().any():
            outputs = f"{len(q_b.weight)} outputs of {source.get_prefix('q_b')}"
            raise CheckpointError(
                f"{source.get_prefix('sink')} must hold one number for each {HEAD_DIM} of the {outputs}"
            )
        o_a = _read_output_groups(source, len(sink), device, rank, world_size)
        head_count, column_count = len(sink) // world_size, o_a.shape[0] * o_a.shape[1]
        if column_count % NVFP4_BLOCK or 2 * o_b.weight.shape[1] != column_count * world_size:
            raise CheckpointError(
                f"{source.get_prefix('o_b')} has {2 * o_b.weight.shape[1]} inputs, "
                f"but must take {world_size} x {column_count}, in multiples of {NVFP4_BLOCK}"
            )

        def build_linear(stored: StoredLinear) -> torch.nn.Module:
            return cls.linear(
                stored.weight.to(device), *stored[1:4], activations, batch_invariant=bool(batch_invariant)
            )

        construct: Any = cls
        return construct(
            build_linear(q_a_kv),
            source.read_norm("q_norm", 2 * q_b.weight.shape[1]),
            source.read_norm("kv_norm", HEAD_DIM),
            build_linear(_slice_rows(q_b, slice(rank * head_count * HEAD_DIM, (rank + 1) * head_count * HEAD_DIM))),
            sink[rank * head_count : (rank + 1) * head_count],
            o_a,
            build_linear(_slice_columns(o_b, rank * column_count, (rank + 1) * column_count)),
            source.rope,
            source.config.eps,
            source.config.max_positions if max_positions is None else max_positions,
            batch_invariant,
            has_compressor=source.has_compressor,
            window_size=source.config.window_size,
        )
