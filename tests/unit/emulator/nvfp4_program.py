"""A small NVFP4 MMA on Blackwell's tensor cores, written in PTX."""

import numpy as np

from tests.unit.emulator.harness import emit_wait, format_registers, run_ptx

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
A, B, SCALES, SIZE = 0, 4096, 8192, 8704  # bytes
INSTRUCTION = 8 << 24 | 16 << 17 | 1 << 10 | 1 << 7  # 128 x 128, E2M1 by E2M1
COMMIT = "@leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [sm+9224];"
FREE = "@first tcgen05.dealloc.cta_group::1.sync.aligned.b32 r, 256;"
STORE_SCALES = "mov.b32 %v0, 0x40383838; tcgen05.st.sync.aligned.32x32b.x4.b32 [%v3], {%v0, %v0, %v0, %v0};"


def emit_descriptor(name, start, leading, stride):
    fields = 1 << 46 | stride // 16 << 32 | leading // 16 << 16 | start // 16
    return f"shr.u32 y, sm, 4; cvt.u64.u32 {name}, y; add.u64 {name}, {name}, {fields:#x};"


# A's scales are copied from shared memory. B's are stored from registers: 1, 1, 1 and 2 along K.
PROGRAM = f"""
    @leader mbarrier.init.shared.b64 [sm+9216], 1; @leader mbarrier.init.shared.b64 [sm+9224], 1;
    @first tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [sm+9232], 256; bar.sync 0;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [sm+9216], {SIZE};
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [sm], [out], {SIZE}, [sm+9216];
    ld.shared.b32 r, [sm+9232]; and.b32 x, t, 96; shl.b32 x, x, 16; add.s32 x, r, x;
    add.s32 %v1, r, 128; add.s32 %v2, r, 132; add.s32 %v3, x, 132;
    {STORE_SCALES} tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 1; {AFTER}
    {emit_wait("sm+9216")} {emit_descriptor("d", SCALES, 0, 128)}
    @leader tcgen05.cp.cta_group::1.32x128b.warpx4 [%v1], d;
    {emit_descriptor("d", A, 128, 256)} {emit_descriptor("e", B, 128, 256)}
    @leader tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [r], d, e, {INSTRUCTION}, [%v1], [%v2], 0;
    {COMMIT} {emit_wait("sm+9224")} {AFTER}
    tcgen05.ld.sync.aligned.32x32b.x128.b32 {format_registers(128)}, [x]; tcgen05.wait::ld.sync.aligned;
    mad.wide.u32 d, t, 512, out; {"".join(f"st.global.b32 [d+{SIZE + 4 * i}], %v{i};" for i in range(128))}
    {BEFORE} bar.sync 2; {AFTER} {FREE}
"""


def run_mma(program, **options):
    """Return the emulated result and the expected result."""
    random = np.random.default_rng(0)
    codes, exponents = random.integers(16, size=(256, 64)), random.integers(-2, 3, (128, 4))
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(32, 8, 2, 16).transpose(0, 2, 1, 3)
    scales = (exponents + 7 << 3).reshape(4, 32, 4).transpose(1, 0, 2)
    data = np.concatenate([packed.ravel(), scales.ravel()]).astype(np.uint8).view(np.uint32)
    out = run_ptx(program, data, threads=128, words=SIZE // 4 + 128 * 128, **options)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    a, b = values[:128] * (2.0**exponents).repeat(16, 1), values[128:] * np.repeat([1, 1, 1, 2], 16)
    return out[SIZE // 4 :].view(np.float32).reshape(128, 128), a @ b.T


def edit_program(old, new=""):
    assert old in PROGRAM
    return PROGRAM.replace(old, new)
