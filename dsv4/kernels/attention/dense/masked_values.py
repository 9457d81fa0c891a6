"""The slow path for a NaN or infinity in V at a key that a row's mask excludes.

The PV MMA multiplies masked keys by a probability of 0, and 0 x NaN is NaN. Such a value makes its channel non-finite
in every row of the work tile, so the epilogue detects it from one row of the accumulator. The warp then finds the rows
that mask it, and recomputes them from global memory without tensor cores, over their unmasked keys only.
"""

import operator
from collections.abc import Sequence
from functools import partial

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.dense.params import DenseTensorView
from dsv4.kernels.attention.dense.smem_layout import read_extent, read_first_token, read_kv_coords, read_output_location
from dsv4.kernels.attention.dense.softmax import DenseOnlineSoftmax, RowOutput
from dsv4.kernels.common.control_flow import Register, RegisterArray, for_range, if_else, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import exp2_approx, is_finite, max_s32, min_s32
from dsv4.kernels.common.ptx.convert import pack_pair, unpack_16x2
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform, shuffle_b64, shuffle_idx, vote_any
from dsv4.kernels.common.reduce import reduce_warp

_WARP_CHANNELS = 64
"""The channels of one warp-wide load: a pair for each lane."""


def recompute_masked_rows(
    softmax: DenseOnlineSoftmax, work_tile_address: Int32, row_outputs: Sequence[RowOutput], checksum: Float32
) -> None:
    """Overwrite the work tile's stored rows that a masked non-finite value has reached.

    The whole warp calls this. `checksum` is the sum of the thread's accumulator elements in any one row.
    """
    fragment = softmax.fragment
    with if_then(vote_any(~is_finite(checksum))):
        sync.sync_warp()
        lanes_per_row = 1 << len(fragment.row_lane_masks)
        rows_per_register = 32 // lanes_per_row
        with for_range(0, fragment.num_warp_rows) as row_idx:
            is_first, owner_lane = row_idx < rows_per_register, row_idx % rows_per_register * lanes_per_row
            scale, address, is_valid = map(partial(select, is_first), row_outputs[0], row_outputs[-1])
            thread_row_max = softmax.get_row_max()
            row_max = shuffle_idx(select(is_first, thread_row_max[0], thread_row_max[-1]), owner_lane)
            output = RowOutput(
                shuffle_idx(scale, owner_lane),
                shuffle_b64(address, owner_lane),
                shuffle_idx(Int32(is_valid), owner_lane) != 0,
            )
            # A NaN score makes the scale NaN, and then NaN is the correct result for the whole row.
            with if_then(vote_any(output.is_valid & is_finite(output.scale))):
                row = _ScalarRow(softmax, work_tile_address, fragment.first_warp_row + row_idx)
                with if_then(row.has_masked_nonfinite_value()):
                    row.store_output(output, row.accumulate_output(row_max))


class _ScalarRow:
    """One query row, with its channels spread over the lanes of a warp."""

    def __init__(self, softmax: DenseOnlineSoftmax, work_tile_address: Int32, row_idx: Int32) -> None:
        self.config, self.params = softmax.config, softmax.params
        self.work_tile_address, self.row_idx = work_tile_address, row_idx
        self.extent, self.kv = read_extent(work_tile_address), read_kv_coords(work_tile_address)
        key_begin, key_end = softmax.get_key_range(self.extent, row_idx)
        self.key_begin = make_warp_uniform(min_s32(max_s32(key_begin, 0), self.extent.num_keys))
        self.key_end = make_warp_uniform(max_s32(key_end, self.key_begin))

    def _get_address(self, view: DenseTensorView, row_idx: Int32, head_idx: Int32) -> Int64:
        return view.address + 2 * view.compute_offset(self.kv.batch_idx, row_idx, head_idx) + Int64(4 * get_lane_idx())

    def _load_channels(self, address: Int64, channel_count: int) -> list[Float32]:
        offsets = range(0, 2 * channel_count, 2 * _WARP_CHANNELS)
        return unpack_16x2([memory.load_global(address + offset)[0] for offset in offsets], self.config.dtype)

    def _load_value(self, key_idx: Int32) -> list[Float32]:
        address = self._get_address(self.params.v, self.kv.first_key + key_idx, self.kv.head_idx)
        return self._load_channels(address + Int64(2 * self.kv.first_v_channel), self.config.tile_head_dim_v)

    def has_masked_nonfinite_value(self) -> Boolean:
        # TMA clips a varlen sequence's last tile at `extent.num_keys`, and any other only at the end of the tensor.
        padded_count = self.extent.count_kv_tiles(self.config) * self.config.tile_n
        unclipped_count = min_s32(padded_count, self.params.shape.seqlen_k - self.kv.first_key)
        loaded_count = select(self.params.is_varlen(), self.extent.num_keys, unclipped_count)
        unmasked_count, checksum = self.key_end - self.key_begin, Register(Float32(0))
        with for_range(0, make_warp_uniform(loaded_count - unmasked_count)) as i:
            checksum.value = sum(self._load_value(select(i < self.key_begin, i, i + unmasked_count)), checksum.value)
        return vote_any(~is_finite(checksum.value))

    def accumulate_output(self, row_max: Float32) -> list[Float32]:
        """Return this lane's channels of the sum of 2^(score - `row_max`) x value over the unmasked keys."""
        config, params, (token_idx, head_idx) = self.config, self.params, self.extent.split_row_idx(self.row_idx)
        token_idx = read_first_token(self.work_tile_address) + token_idx
        q_address = self._get_address(
            params.q, token_idx, read_output_location(self.work_tile_address).head_idx + head_idx
        )
        acc_o = RegisterArray([Float32(0)] * (config.tile_head_dim_v // 32))
        with for_range(self.key_begin, self.key_end) as key_idx:
            k_address = self._get_address(params.k, self.kv.first_key + key_idx, self.kv.head_idx)
            q, k = (self._load_channels(address, config.head_dim) for address in (q_address, k_address))
            values = self._load_value(key_idx)
            score = reduce_warp(operator.add, sum(map(operator.mul, q, k)))
            probability = exp2_approx(score * params.scale_log2 - row_max)
            acc_o.set([total + probability * value for total, value in zip(acc_o.get(), values, strict=True)])
        return acc_o.get()

    def store_output(self, output: RowOutput, acc_o: Sequence[Float32]) -> None:
        pairs = [[x * output.scale for x in acc_o[i : i + 2]] for i in range(0, len(acc_o), 2)]

        def store_pairs(fp32: bool) -> None:
            pair_bytes = 8 if fp32 else 4
            for i, pair in enumerate(pairs):
                words = pair if fp32 else [pack_pair(pair[0], pair[1], self.config.dtype)]
                memory.store_global(output.address + Int64(pair_bytes * get_lane_idx()) + 32 * pair_bytes * i, words)

        if_else(self.params.is_split_kv(), partial(store_pairs, fp32=True), partial(store_pairs, fp32=False))
