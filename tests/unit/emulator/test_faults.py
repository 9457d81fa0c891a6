"""Each fault is found under every schedule, and the program passes once it is fixed."""

import numpy as np
import pytest

from dsv4.emulator import (
    BadAccess,
    BudgetExceeded,
    Deadlock,
    InvalidLaunch,
    KernelFault,
    ProtocolError,
    Race,
    UninitialisedRead,
    Unsupported,
)
from tests.unit.emulator.harness import emit_wait, format_registers, run_ptx

SYNC = "bar.sync 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
INIT = f"@leader mbarrier.init.shared.b64 [sm+4096], 1; {SYNC}"
READ_OTHER = "xor.b32 x, slot, 128; ld.shared.b32 r, [x];"
READ_PEER = "xor.b32 x, rank, 1; mapa.shared::cluster.u32 x, slot, x; ld.shared::cluster.b32 r, [x];"
LOAD = (
    "@leader mbarrier.arrive.expect_tx.shared.b64 _, [sm+4096], 256;"
    "@leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [sm], [out], 256, [sm+4096];"
)
STORE = "@leader cp.async.bulk.global.shared::cta.bulk_group [out], [sm], 256; cp.async.bulk.commit_group;"
STORED = "cp.async.bulk.wait_group.read 0;"
FENCE = "fence.proxy.async;"
WGMMA = (
    "shr.u32 x, sm, 4; cvt.u64.u32 d, x; wgmma.fence.sync.aligned;"
    f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {format_registers(4)}, d, d, 0, 1, 1, 0, 0;"
    "wgmma.commit_group.sync.aligned;"
)
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
FILL = f"st.shared.b32 [slot], t; {FENCE} {SYNC}"
WARPGROUP = {"threads": 128}
PAIR = {"ctas": 2, "cluster": 2}

# name: (program with a gap, the code that fixes it, the fault, part of its message, launch)
GAPS = {
    "read after write": (f"st.shared.b32 [slot], t; GAP {READ_OTHER}", SYNC, Race, "Missing: a barrier", {}),
    "write after read": (f"{FILL} {READ_OTHER} GAP st.shared.b32 [slot], 1;", SYNC, Race, "PTX line 2", {}),
    "write after write": (
        "@first st.shared.b8 [sm+3], 1; GAP @second st.shared.v4.b32 [sm], {t, t, t, t};",
        *(SYNC, Race, "shared offset 3 ", {}),
    ),
    "proxy fence": (f"st.shared.b32 [slot], t; GAP {SYNC} {STORE} {STORED}", FENCE, Race, "fence.proxy.async", {}),
    "proxy fence after the barrier": (
        f"st.shared.b32 [slot], t; {SYNC} GAP {STORE} {STORED}",
        *(FENCE, Race, "fence.proxy.async", {}),
    ),
    "proxy fence before the write": (
        f"{FENCE} st.shared.b32 [slot], t; GAP {SYNC} {WGMMA} {WGMMA_WAIT}",
        *(FENCE, Race, "fence.proxy.async", WARPGROUP),
    ),
    "bulk load wait": (
        f"{INIT} {LOAD} GAP ld.shared.b32 r, [slot];",
        emit_wait("sm+4096"),
        KernelFault,
        "race|exited",
        {},
    ),
    "bulk store wait": (f"{FILL} {STORE} GAP {SYNC} st.shared.b32 [slot], 1; {STORED}", STORED, Race, "bulk store", {}),
    "cp.async wait": (
        "cp.async.ca.shared.global [slot], [mine], 4; cp.async.commit_group; cp.async.wait_group 1; GAP"
        "ld.shared.b32 r, [slot];",
        *("cp.async.wait_group 0;", Race, "cp.async of warp", {}),
    ),
    "wgmma result": (
        f"{FILL} {WGMMA} GAP add.f32 r, %v0, %v1; {WGMMA_WAIT}",
        WGMMA_WAIT,
        Race,
        "accumulator",
        WARPGROUP,
    ),
    "moved wgmma result": (
        f"{FILL} {WGMMA} mov.b32 y, %v0; GAP st.global.b32 [mine], y; {WGMMA_WAIT}",
        *(WGMMA_WAIT, Race, "accumulator", WARPGROUP),
    ),
    "wgmma operand": (
        f"{FILL} {WGMMA} GAP {SYNC} st.shared.b32 [slot], 1; {WGMMA_WAIT}",
        *(WGMMA_WAIT, Race, "read by wgmma", WARPGROUP),
    ),
    "mbarrier initialization": (
        "@leader mbarrier.init.shared.b64 [sm], 64; GAP mbarrier.arrive.shared.b64 _, [sm];",
        *(SYNC, KernelFault, "initializ", {}),
    ),
    "relaxed barrier": (
        f"st.shared.b32 [slot], t; GAP barrier.cluster.arrive.relaxed; barrier.cluster.wait;{READ_PEER} {CLUSTER_SYNC}",
        *("fence.acq_rel.cluster;", Race, "relaxed", PAIR),
    ),
    "early exit": (f"{FILL} {CLUSTER_SYNC} {READ_PEER} GAP", CLUSTER_SYNC, KernelFault, "exit", PAIR),
    "exit during a store": (f"{FILL} {STORE} GAP", STORED, KernelFault, "exit", {"strict": True}),
    "arrival": (
        f"{INIT} GAP @first bra END; {emit_wait('sm+4096')} END:",
        "@leader mbarrier.arrive.shared.b64 _, [sm+4096];",
        Deadlock,
        r"warp 1 of CTA \(0, 0, 0\) waits at PTX line 2 for the mbarrier at shared offset 4096 .* 1 of 1 arrivals",
        {},
    ),
    "barrier count": (
        "GAP @first bar.sync 3, 64;",
        *("@second bar.arrive 3, 64;", Deadlock, "barrier 3, where 32 of 64 threads", {}),
    ),
    "flag": (
        "@first bra END; POLL: ld.acquire.gpu.b32 r, [out]; setp.eq.u32 p, r, 0; @p bra POLL; END: GAP",
        *("st.release.gpu.b32 [out], 1;", Deadlock, "polls", {}),
    ),
    "uninitialized value": (
        "GAP ld.shared.b32 r, [slot]; and.b32 r, r, 1; st.global.b32 [mine], r;",
        *(FILL, UninitialisedRead, "of out.*\n  PTX line 2 reads shared offset", {}),
    ),
    "uninitialized condition": (
        "GAP ld.shared.b32 r, [slot]; setp.eq.u32 p, r, 0; @p st.global.b32 [mine], 7;",
        *(FILL, UninitialisedRead, "of out", {}),
    ),
    "previous launch": ("GAP st.global.b32 [mine], t;", "griddepcontrol.wait;", Race, "previous", {"use_pdl": True}),
    "registers": (
        "setp.lt.u32 p, t, 128; GAP @!p setmaxnreg.inc.sync.aligned.u32 232;",
        *("@p setmaxnreg.dec.sync.aligned.u32 40;", Deadlock, "registers", {"threads": 384}),
    ),
}


@pytest.mark.parametrize("name", GAPS)
def test_missing_code_faults_and_fixed_program_passes(name):
    program, fix, fault, message, launch = GAPS[name]
    for seed in range(6):
        with pytest.raises(fault, match=message):
            run_ptx(program.replace("GAP", " "), seed=seed, **launch)
        run_ptx(program.replace("GAP", f"{fix} "), seed=seed, **launch)


@pytest.mark.parametrize(
    ("program", "fault", "message"),
    [
        ("ld.global.b32 r, [mine+3844];", BadAccess, "byte 4096 of out, which spans 4096 bytes"),
        ("st.global.b32 [mine+-4], t;", BadAccess, "byte -4 of out"),
        ("ld.global.v2.b32 {r, x}, [mine];", BadAccess, "multiple of 8"),
        ("st.shared.b32 [slot+32516], t;", BadAccess, "shared offset 32768 are out of bounds"),
        ("ld.shared.b32 r, [slot+-4];", BadAccess, "shared offset -4"),
        ("ld.shared.b32 r, [slot+2];", BadAccess, "misaligned"),
        ("mapa.shared::cluster.u32 x, slot, 1; ld.shared::cluster.b32 r, [x];", BadAccess, "the cluster has 1 CTAs"),
        ("cp.async.cg.shared.global [sm], [out+4096], 16;", BadAccess, "out of bounds.*\n  issued by warp"),
        ("cp.async.bulk.global.shared::cta.bulk_group [out], [sm], 24;", BadAccess, "size 0x18 is misaligned"),
        (f"{INIT} mbarrier.arrive.shared.b64 _, [sm+4096], 2;", ProtocolError, "too many"),
        (f"{INIT} st.shared.b32 [sm+4096], 0; {SYNC} {emit_wait('sm+4096')}", ProtocolError, "overwritten"),
        ("@first bar.sync 1, 64; @second bar.sync 1, 96;", ProtocolError, "expects (64|96) threads at barrier 1"),
        ("vote.sync.any.pred p, first, 0xffff;", ProtocolError, "member mask"),
        ("@leader movmatrix.sync.aligned.m8n8.trans.b16 r, t;", ProtocolError, "all or none"),
        ("lop3.or.b32 r|p, t, t, t, 1, q;", Unsupported, "lop3"),
        ("ld.global.b32 r;", Unsupported, "these operands of ld"),
        ("trap;", KernelFault, "trapped"),
        ("\nsuld.b.1d.b32.trap r, [d, {x}];", Unsupported, "does not model suld.*\n.*PTX line 3: suld"),
        ("add.cc.u32 r, t, t;", Unsupported, r"\.cc on add"),
        ("prmt.b32.f4e r, t, t, t;", Unsupported, r"\.f4e on prmt"),
        ("cvt.rz.bf16.f32 h, r;", Unsupported, r"\.rz"),
        ("mov.b32 r, %pm0;", Unsupported, "%pm0, at PTX line 2"),
        (WGMMA.replace("wgmma.fence", "add.u64 d, d, 0x2000000000000; wgmma.fence"), Unsupported, "base offset"),
    ],
)
def test_fault_names_its_cause(program, fault, message):
    with pytest.raises(fault, match=message):
        run_ptx(program)


@pytest.mark.parametrize("loop", ["add.u32 r, r, 1;", SYNC])
def test_infinite_loop_exceeds_the_budget(loop):
    with pytest.raises(BudgetExceeded, match="after 5000 warp instructions"):
        run_ptx(f"AGAIN: {loop} bra AGAIN;", budget=5000)


@pytest.mark.parametrize(
    "launch",
    [{"threads": 1025}, {"ctas": 0}, {"ctas": 3, "cluster": 2}, {"ctas": 32, "cluster": 32}, {"shared_bytes": 232449}],
)
def test_invalid_launch_is_rejected(launch):
    with pytest.raises(InvalidLaunch):
        run_ptx("ret;", **launch)


def test_adjacent_bytes_do_not_race():
    body = "and.b32 x, t, 31; shr.u32 y, t, 5; mad.lo.u32 x, x, 2, y; add.u32 x, x, sm; st.shared.b8 [x], t;"
    out = run_ptx(f"{body} {SYNC} @leader ld.shared.b32 r, [sm]; @leader st.global.b32 [out], r;")
    assert out[:1].view(np.uint8).tolist() == [0, 32, 1, 33]


def test_unused_uninitialized_read_is_no_fault():
    body = "@first st.shared.b32 [slot], t; ld.shared.b32 r, [slot]; selp.b32 r, r, 5, first;"
    assert run_ptx(f"{body} red.global.add.u32 [mine], r;")[:64].tolist() == [*range(32), *[5] * 32]


def test_without_checks_unwritten_memory_reads_as_nan():
    out = run_ptx("ld.shared.b32 r, [slot]; st.global.b32 [mine], r;", check=False)
    assert np.isnan(out[:64].view(np.float32)).all()
