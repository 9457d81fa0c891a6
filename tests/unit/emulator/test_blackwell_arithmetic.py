"""Instructions that Hopper lacks, against the values that the PTX manual defines."""

import numpy as np

from tests.unit.emulator.harness import run_ptx


def apply_ptx(body, values, dtype=np.float32):
    """Each thread finds its value in `r` and leaves its result there."""
    words = np.array(values, dtype).view(np.uint32)
    return run_ptx(f"ld.global.b32 r, [mine]; {body} st.global.b32 [mine], r;", words, threads=len(words))[: len(words)]


def test_fp4_rounds_ties_to_even_and_saturates():
    values = [0.0, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, 1e9, np.inf, -0.0, -0.1, -2.6, -np.inf, np.nan]
    codes = [0, 0, 1, 2, 2, 4, 4, 6, 6, 7, 7, 7, 8, 8, 13, 15, 7]
    body = ".reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, 0f3F800000, r; cvt.u32.u8 r, pair;"
    assert apply_ptx(body, values).tolist() == [0x20 | code for code in codes]


def test_fp4_pairs_widen_with_the_low_nibble_first():
    body = ".reg .b8 pair; cvt.u8.u32 pair, r; cvt.rn.f16x2.e2m1x2 r, pair;"
    halves = apply_ptx(body, [0x10, 0x32, 0x54, 0x76, 0xF9], np.uint32).view(np.float16)
    assert halves.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6]


def test_ue8m0_rounds_to_a_power_of_two():
    values = [1.0, 1.5, 2.0, 0.0, 2.0**-127, 3e38, np.nan]
    down, up = (f"cvt.{mode}.satfinite.ue8m0x2.f32 h, 0f00000000, r; cvt.u32.u16 r, h;" for mode in ("rz", "rp"))
    assert apply_ptx(down, values).tolist() == [127, 127, 128, 0, 0, 254, 255]
    assert apply_ptx(up, values).tolist() == [127, 128, 128, 0, 0, 254, 255]
    assert apply_ptx("cvt.u16.u32 h, r; cvt.rn.bf16x2.ue8m0x2 r, h;", [0x807F], np.uint32).tolist() == [0x40003F80]


def test_f32x2_is_computed_elementwise():
    body = "mov.b64 d, {r, 0f40000000}; fma.rn.f32x2 d, d, d, d; mov.b64 {x, y}, d; sub.f32 r, x, y;"
    assert apply_ptx(body, [3.0, -1.0]).view(np.float32).tolist() == [6, -6]


def test_maximum_of_three_and_of_a_warp():
    values = [-7.0, np.nan, 5.0, *[0.0] * 29]
    assert apply_ptx("max.f32 r, r, 0f3F800000, 0f40000000;", values).view(np.float32)[:3].tolist() == [2, 2, 5]
    assert set(apply_ptx("redux.sync.max.abs.f32 r, r, -1;", values).view(np.float32)) == {7}
