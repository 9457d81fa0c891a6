import numpy as np
import pytest

from tests.unit.emulator.harness import emit_wait, run_ptx

RECORD_CTA_ORDER = "@leader atom.global.add.u32 r, [out], 1; mad.wide.u32 d, r, 4, out; mov.b32 x, %ctaid.x;"
RECORD_CTA_ORDER += "@leader st.global.b32 [d+4], x;"


def test_lanes_reconverge_after_a_forward_branch():
    body = """
        and.b32 x, t, 1; setp.eq.u32 p, x, 0; @p bra AWAY;
        BACK: activemask.b32 r; st.global.b32 [mine], r; ret;
        AWAY: add.u32 x, x, 1; bra BACK;
    """
    assert (run_ptx(body)[:64] == 0xFFFFFFFF).all()


def test_one_lane_may_wait_for_another_of_its_warp():
    body = f"""
        @leader mbarrier.init.shared.b64 [sm], 31; bar.warp.sync -1;
        @!leader bra ARRIVE; {emit_wait("sm")} st.global.b32 [out], 9;
        ARRIVE: @!leader mbarrier.arrive.shared.b64 _, [sm];
    """
    assert run_ptx(body, threads=32)[0] == 9


def test_threads_that_have_exited_are_not_waited_for():
    body = "setp.ge.u32 p, t, 20; @p ret; bar.sync 0; redux.sync.add.u32 r, t, 0xfffff; st.global.b32 [mine], r;"
    assert run_ptx(body, threads=70)[:21].tolist() == [190] * 20 + [0]


def test_mbarrier_test_wait_does_not_block():
    body = """
        mbarrier.init.shared.b64 [sm], 1; mbarrier.test_wait.parity.shared.b64 p, [sm], 0;
        mbarrier.arrive.shared.b64 d, [sm]; mbarrier.test_wait.shared.b64 q, [sm], d;
        selp.b32 x, 1, 0, p; selp.b32 y, 1, 0, q; st.global.v2.b32 [out], {x, y};
    """
    assert run_ptx(body, threads=1)[:2].tolist() == [0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_ctas_may_wait_for_each_other_through_global_memory(seed):
    body = """
        @!leader ret; mov.b32 x, %ctaid.x;
        POLL: ld.acquire.gpu.b32 r, [out]; setp.ne.u32 p, r, x; @p bra POLL;
        red.release.gpu.add.u32 [out], 1;
    """
    assert run_ptx(body, ctas=5, seed=seed)[0] == 5


def test_seed_determines_the_cluster_order():
    orders = [run_ptx(RECORD_CTA_ORDER, ctas=8, seed=seed)[1:9].tolist() for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == list(range(8))


@pytest.mark.parametrize("clusters", [[0, 2**29, -1, 2**31], lambda count: [0, count // 2 + 1, count - 1]])
def test_only_selected_clusters_of_a_large_grid_run(clusters):
    out = run_ptx(RECORD_CTA_ORDER, ctas=2**31 - 2, cluster=2, clusters=clusters)
    assert np.sort(out[1 : 1 + out[0]]).tolist() == [0, 1, 2**30, 2**30 + 1, 2**31 - 4, 2**31 - 3]


@pytest.mark.parametrize("seed", range(3))
def test_stolen_clusters_do_not_also_start(seed):
    body = f"""
        .reg .b128 response; mov.b32 x, %ctaid.x; mov.b32 y, 0; mbarrier.init.shared.b64 [sm+16], 1;
        WORK: mad.wide.u32 d, x, 4, out; red.global.add.u32 [d], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [sm+16], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [sm], [sm+16];
        {emit_wait("sm+16", "y")} xor.b32 y, y, 1; ld.shared.b128 response, [sm];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, response;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 x, response;
        @p red.global.add.u32 [out+80], 1; @p bra WORK;
    """
    out = run_ptx(body, threads=1, ctas=20, seed=seed)
    assert (out[:20] == 1).all() and out[20] > 0
