"""Probes of the instructions that work on registers."""

from tests.integration.emulator.probes import Probe


def expand_cases(template, names):
    return [template.replace("OP", name) for name in names.split()]


def expand_f32_cases(template, names):
    """The bits of a NaN are not modeled, so NaNs are canonicalized."""
    return expand_cases(f"{template} testp.notanumber.f32 p, r; selp.b32 r, -1, r, p;", names)


HALF = " cvt.u32.u16 r, h;"
TRUTH = " selp.b32 r, 1, 0, p;"
WIDE = " mov.b64 {x, y}, d; mad.lo.u32 r, y, 0x9E3779B1, x;"
DOUBLE = " testp.notanumber.f64 p, d; selp.b64 d, -1, d, p;" + WIDE

INTEGER = [
    *expand_cases("OP r, a, b;", "add.s32 sub.s32 mul.lo.s32 mul.hi.s32 mul.hi.u32 min.s32 min.u32 max.s32 max.u32"),
    *expand_cases("OP r, a, b;", "and.b32 or.b32 xor.b32 shl.b32 shr.u32 shr.s32 bmsk.clamp.b32 bmsk.wrap.b32"),
    *expand_cases("or.b32 x, b, 2; and.b32 x, x, -2; OP r, a, x;", "div.s32 div.u32 rem.s32 rem.u32"),
    *expand_cases("OP r, a;", "neg.s32 abs.s32 not.b32 cnot.b32 popc.b32 clz.b32 brev.b32 bfind.u32 bfind.s32"),
    *expand_cases("OP r, a;", "bfind.shiftamt.u32 cvt.s32.s8 cvt.u32.u8 cvt.s32.s16 cvt.sat.u8.s32 cvt.sat.s8.s32"),
    *expand_cases("OP r, a, b, c;", "mad.lo.s32 mad.hi.u32 prmt.b32 bfe.u32 bfe.s32"),
    *expand_cases("OP.b32 r, a, b, c;", "shf.l.wrap shf.r.wrap shf.l.clamp shf.r.clamp"),
    *expand_cases("prmt.b32 r, a, b, OP;", "0x3210 0x7531 0x9180 0xFEDC"),
    *expand_cases("lop3.b32 r, a, b, c, OP;", "0xEA 0x96 0xE8 0x01 0xCA 0x6A 0x1B"),
    "and.b32 x, c, 63; shr.u32 y, c, 26; bfi.b32 r, a, b, x, y;",
    *expand_cases("OP h, ha, hb;" + HALF, "add.s16 mul.lo.s16 mul.hi.u16 min.s16 max.u16 and.b16"),
    *expand_cases("and.b32 x, b, 31; OP h, ha, x;" + HALF, "shl.b16 shr.s16 shr.u16"),
    *expand_cases("OP r, ha, hb;", "mul.wide.s16 mul.wide.u16"),
    *expand_cases("OP d, a, b;" + WIDE, "mul.wide.s32 mul.wide.u32"),
    *expand_cases("OP d, a, b, dc;" + WIDE, "mad.wide.s32 mad.wide.u32"),
    *expand_cases("OP d, da, db;" + WIDE, "add.s64 sub.s64 mul.lo.s64 mul.hi.u64 mul.hi.s64 min.s64 max.u64 xor.b64"),
    *expand_cases("or.b64 e, db, 2; and.b64 e, e, -2; shr.s64 e, e, 0; OP d, da, e;" + WIDE, "div.s64 rem.s64 div.u64"),
    *expand_cases("and.b32 x, c, 127; OP d, da, x;" + WIDE, "shl.b64 shr.s64 shr.u64"),
    *expand_cases("OP d, a;" + WIDE, "cvt.s64.s32 cvt.u64.u32"),
    *expand_cases("OP r, da;", "cvt.u32.u64 popc.b64 clz.b64"),
    *expand_cases("setp.OP p, a, b;" + TRUTH, "eq.s32 ne.s32 lt.s32 le.s32 gt.u32 ge.u32 lo.u32 hs.u32"),
    "setp.lt.s32 q, b, c; setp.lt.and.s32 p, a, b, !q;" + TRUTH,
    "setp.lt.s32 q, b, c; setp.lt.xor.s32 q|p, a, b, q;" + TRUTH,
    "mov.b32 {h, _}, a; mov.b32 r, {hb, h};",
    "{ .reg .b8 w<4>; mov.b32 {w0, w1, w2, w3}, a; mov.b32 r, {w3, w0, w2, w1}; }",
]

FLOAT = [
    *expand_f32_cases("OP.f32 r, a, b;", "add.rn sub.rn mul.rn div.rn add.rn.ftz mul.rn.ftz add.rn.sat copysign"),
    *expand_f32_cases("OP.f32 r, a, b;", "add.rz add.rm add.rp sub.rm mul.rz mul.rp add.rm.ftz"),
    *expand_f32_cases("OP.f32 r, a, b;", "min max min.NaN max.NaN max.ftz"),
    *expand_f32_cases("OP.f32 r, a, b, c;", "fma.rn fma.rn.ftz fma.rm fma.rz"),
    *expand_f32_cases("OP.f32 r, a;", "neg abs abs.ftz rcp.rn sqrt.rn"),
    *expand_cases("setp.OP.f32 p, a, b;" + TRUTH, "eq ne lt le gt ge equ neu ltu leu gtu geu num nan eq.ftz"),
    *expand_cases("testp.OP.f32 p, a;" + TRUTH, "finite infinite number"),
    *expand_cases("OP.f64 d, da, db;" + DOUBLE, "add.rn mul.rn div.rn max"),
    *expand_cases("OP r, a, b;", "add.rn.bf16x2 sub.rn.bf16x2 mul.rn.bf16x2 min.bf16x2 max.bf16x2 max.NaN.bf16x2"),
    *expand_cases("OP r, a, b;", "add.rn.f16x2 sub.rn.f16x2 mul.rn.f16x2 min.f16x2 max.f16x2"),
    *expand_cases("OP r, a, b, c;", "fma.rn.bf16x2 fma.rn.f16x2 fma.rn.relu.bf16x2"),
    *expand_cases("OP r, a;", "neg.bf16x2 abs.bf16x2 neg.f16x2 abs.f16x2"),
    *expand_cases("OP h, ha, hb;" + HALF, "add.rn.bf16 mul.rn.bf16 mul.rn.f16 max.bf16"),
    "setp.gt.bf16 p, ha, hb;" + TRUTH,
    "setp.gt.f16x2 q|p, a, b;" + TRUTH,
]

CONVERSIONS = [
    *expand_cases("cvt.rn.OP.f32 r, a, b;", "bf16x2 f16x2 relu.bf16x2 satfinite.bf16x2 satfinite.f16x2"),
    *expand_cases("cvt.rn.OP.f32 h, a;" + HALF, "bf16 f16"),
    *expand_cases("cvt.rn.satfinite.OP.f32 h, a, b;" + HALF, "e4m3x2 e5m2x2 relu.e4m3x2"),
    *expand_cases("cvt.rn.satfinite.OP.f16x2 h, a;" + HALF, "e4m3x2 e5m2x2"),
    *expand_cases("cvt.rn.f16x2.OP r, ha;", "e4m3x2 e5m2x2"),
    *expand_f32_cases("cvt.f32.OP r, ha;", "bf16 f16"),
    *expand_cases("cvt.rn.OP h, ha;" + HALF, "bf16.f16 f16.bf16 f16.s16"),
    *expand_cases("cvt.OP r, a;", "rn.f32.s32 rn.f32.u32 rz.f32.s32 rm.f32.s32 rp.f32.u32"),
    *expand_cases("cvt.OP.f32 r, a;", "rzi.s32 rni.s32 rmi.s32 rpi.s32 rzi.u32 rpi.ftz.s32"),
    *expand_f32_cases("cvt.OP.f32.f32 r, a;", "rni rzi rmi rpi sat"),
    *expand_cases("testp.finite.f32 p, a; selp.b32 x, a, 0, p; cvt.OP.tf32.f32 r, x;", "rna rn"),
    *expand_f32_cases("cvt.OP r, da;", "rn.f32.f64 rz.f32.f64 rn.f32.s64 rn.f32.u64"),
    *expand_cases("cvt.OP d, a;" + DOUBLE, "f64.f32 rn.f64.s32"),
]

APPROXIMATIONS = [
    *expand_cases("OP.f32 r, a;", "ex2.approx ex2.approx.ftz lg2.approx lg2.approx.ftz rcp.approx rcp.approx.ftz"),
    *expand_cases("OP.f32 r, a;", "rsqrt.approx.ftz sqrt.approx.ftz"),
    "div.full.f32 r, a, b;",
]

ALL = "0xffffffff"
WARP = [
    *expand_cases(f"shfl.sync.OP.b32 r, a, b, 31, {ALL};", "idx bfly down"),
    *expand_cases(f"shfl.sync.OP.b32 r|p, a, 3, 0x181f, {ALL}; @!p not.b32 r, r;", "idx bfly down"),
    *expand_cases(f"shfl.sync.up.b32 r|p, a, 2, OP, {ALL}; @!p not.b32 r, r;", "0 0x1800"),
    f"setp.lt.s32 q, a, b; vote.sync.ballot.b32 r, !q, {ALL};",
    *expand_cases(f"setp.lt.u32 q, t, 40; vote.sync.OP.pred p, q, {ALL};" + TRUTH, "all any uni"),
    *expand_cases(f"redux.sync.OP r, a, {ALL};", "add.s32 min.s32 max.u32 and.b32 or.b32 xor.b32"),
    "and.b32 x, t, 16; shl.b32 y, 0xffff, x; redux.sync.add.s32 r, a, y;",
    f"and.b32 x, a, 7; match.any.sync.b32 r, x, {ALL};",
    f"elect.sync r|p, {ALL}; @p add.s32 r, r, 100;",
    "movmatrix.sync.aligned.m8n8.trans.b16 r, a;",
    *expand_cases("mov.b32 r, %OP;", "laneid lanemask_eq lanemask_lt lanemask_le lanemask_gt lanemask_ge"),
    # Lanes leave a loop one by one, and then reconverge.
    "{ and.b32 x, a, 7; mov.b32 y, 0; "
    "AGAIN: mad.lo.s32 y, y, 3, b; sub.s32 x, x, 1; setp.gt.s32 p, x, 0; @p bra AGAIN; }"
    f"shfl.sync.bfly.b32 r, y, 1, 31, {ALL};",
    "setp.lt.s32 q, a, b; bar.red.popc.u32 r, 1, q;",
    *expand_cases("setp.ne.s32 q, t, 77; bar.red.OP.pred p, 2, 128, q;" + TRUTH, "and or"),
]

EXACT = {
    "integer": Probe(tuple(INTEGER), ctas=32),
    "float": Probe(tuple(FLOAT), ctas=32),
    "conversions": Probe(tuple(CONVERSIONS), ctas=32),
    "warp": Probe(tuple(WARP), ctas=2),
}
APPROXIMATE = Probe(tuple(APPROXIMATIONS), ctas=32)
