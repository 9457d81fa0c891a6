"""Small PTX programs that show what instructions do, on a Hopper and in the emulator alike.

Every thread runs each case in turn and saves the register `r`. Before the first, it has loaded three words a, b and c
of its own, with their low halves ha, hb, hc and the pairs da = {a, b}, db = {c, a}, dc = {b, c}. `t` is its number in
the CTA, `sm` the start of shared memory, and `in` and `out` the two tensors.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dsv4.runtime.executor import executor_for

SOURCE_WORDS = 16384
SPARE_WORDS = 16384  # at the start of the result, for cases to write to

PRELUDE = """
.reg .b32 a, b, c, r, t, x, y, z, sm, rank, v<128>;
.reg .b16 ha, hb, hc, h;
.reg .b64 da, db, dc, d, e, in, out, row;
.reg .pred p, q;
mov.b32 sm, $0; mov.b64 in, $1; mov.b64 out, $2; mov.b32 t, %tid.x; mov.b32 rank, %cluster_ctarank;
mov.b32 x, %ctaid.x; mov.b32 y, %ntid.x; mad.lo.u32 x, x, y, t;
mad.wide.u32 d, x, 16, in; ld.global.v4.b32 {a, b, c, r}, [d]; mad.wide.u32 row, x, 4, out;
cvt.u16.u32 ha, a; cvt.u16.u32 hb, b; cvt.u16.u32 hc, c; mov.b64 da, {a, b}; mov.b64 db, {c, a}; mov.b64 dc, {b, c};
"""


class TensorMapSpec(NamedTuple):
    dtype: str
    extents: tuple
    strides: tuple
    box: tuple
    swizzle_bytes: int
    writes: bool = False


@dataclass(frozen=True)
class Probe:
    cases: tuple[str, ...]
    source: str = "mixed"
    threads: int = 128
    ctas: int = 1
    cluster: int = 1
    shared_bytes: int = 0
    maps: tuple[TensorMapSpec, ...] = ()  # at $3, $4, ...

    module = "tests.integration.emulator.probe_kernel"

    @property
    def text(self):
        size = self.threads * self.ctas
        saves = (f"{case}\nst.global.b32 [row+{4 * (SPARE_WORDS + i * size)}], r;" for i, case in enumerate(self.cases))
        return "{" + PRELUDE + "\n".join(saves) + "\n}"

    def run(self, device):
        """The spare words, and a row for each case."""
        source = torch.from_numpy(SOURCES[self.source](np.random.RandomState(0)).view(np.int32)).to(device)
        result = source.new_zeros(SPARE_WORDS + len(self.cases) * self.threads * self.ctas)
        executor_for(source.device, "source").kernel(self)(source, result)
        words = result.cpu().numpy().view(np.uint32)
        return words[:SPARE_WORDS], words[SPARE_WORDS:].reshape(len(self.cases), -1)


def make_mixed_words(random):
    """Each thread's words have one category: random bits, normal floats, pairs, ties, small integers or extremes."""
    shape = SOURCE_WORDS // 4, 4
    normal_floats = (
        (random.standard_normal(shape) * 2.0 ** random.randint(-8, 9, shape)).astype(np.float32).view(np.uint32)
    )
    extremes = [
        0,
        1,
        0x7FFFFF,
        0x800000,
        0x3F800000,
        0x7F7FFFFF,
        0x7F800000,
        0x7FFFFFFF,
        0x7C007BFF,
        0x43E80000,
        0x10001,
    ]
    categories = [
        random.randint(0, 2**32, shape, np.uint32),
        normal_floats,
        normal_floats & 0xFFFF0000 | normal_floats[::-1] >> 16,
        normal_floats & 0xFFFFFFFF << random.randint(12, 22, shape),
        random.randint(-8, 70, shape),
        random.choice(extremes, shape) | random.randint(0, 2, shape) << 31,
    ]
    return np.choose(random.randint(0, len(categories), (shape[0], 1)), categories).astype(np.uint32).ravel()


def make_small_integer_source(dtype):
    """Sums of their products are exact in any order."""
    count = 4 * SOURCE_WORDS // dtype.itemsize
    return lambda random: torch.tensor(random.randint(-4, 5, count)).to(dtype).view(torch.int32).numpy()


SOURCES = {
    "mixed": make_mixed_words,
    "bf16": make_small_integer_source(torch.bfloat16),
    "f16": make_small_integer_source(torch.float16),
    "tf32": make_small_integer_source(torch.float32),
    "e4m3": make_small_integer_source(torch.float8_e4m3fn),
}
