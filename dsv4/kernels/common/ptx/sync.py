"""Named barriers, mbarriers, fences, cluster barriers and programmatic dependent launch (PDL)."""

from typing import Any

from cutlass import Boolean, Int32

from dsv4.kernels.common.ptx.asm import emit_ptx
from dsv4.kernels.common.ptx.memory import mapa


def barrier_sync(barrier_id: Any, thread_count: Any) -> None:
    """Wait at a named barrier until `thread_count` threads have arrived."""
    emit_ptx("bar.sync $0, $1;", barrier_id, thread_count)


def barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    emit_ptx("bar.arrive $0, $1;", barrier_id, thread_count)


def barrier_red_or(barrier_id: int, thread_count: int, condition: Any) -> Boolean:
    """`barrier_sync` that also returns whether `condition` holds in any of the threads."""
    return emit_ptx(f"bar.red.or.pred $0, {barrier_id}, {thread_count}, $1;", Boolean(condition), returns=[Boolean])[0]


def sync_warp() -> None:
    emit_ptx("bar.warp.sync 0xffffffff;")


def mbarrier_init(address: Int32, arrival_count: Any, predicate: Any = None) -> None:
    emit_ptx("mbarrier.init.shared::cta.b64 [$0], $1;", address, arrival_count, predicate=predicate)


def fence_mbarrier_init() -> None:
    """Make initialized mbarriers visible to TMA and, after a cluster barrier, to other CTAs."""
    emit_ptx("fence.mbarrier_init.release.cluster;")


def mbarrier_arrive(address: Int32, predicate: Any = None) -> None:
    emit_ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", address, predicate=predicate)


def mbarrier_arrive_expect_tx(address: Int32, byte_count: Any, predicate: Any = None) -> None:
    """Arrive, and delay the current phase until `byte_count` more bytes have been transferred."""
    emit_ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", address, byte_count, predicate=predicate)


def mbarrier_arrive_remote(cluster_address: Int32, predicate: Any = None) -> None:
    """Arrive in any CTA of the cluster, and release this thread's earlier stores to it."""
    emit_ptx("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];", cluster_address, predicate=predicate)


def mbarrier_arrive_leader(address: Int32, predicate: Any = None) -> None:
    """Arrive in the CTA of rank 0. It releases no stores to that CTA, and so does not wait for any."""
    emit_ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", mapa(address, 0), predicate=predicate)


def mbarrier_wait(address: Int32, parity: Any, cluster: bool = False) -> None:
    """Wait until the phase with `parity` is complete. With `cluster`, also acquire the stores of other CTAs."""
    scope = ".acquire.cluster" if cluster else ""
    emit_ptx(
        "{\n.reg .pred done;\nWAIT:\n"
        f"mbarrier.try_wait.parity{scope}.shared::cta.b64 done, [$0], $1;\n"
        "@!done bra WAIT;\n}",
        address,
        parity,
    )


def mbarrier_test_wait(address: Int32 | int, parity: int) -> Boolean:
    """Whether the phase with `parity` is complete. Does not block."""
    return emit_ptx(f"mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], {parity};", address, returns=[Boolean])[0]


def fence_async_shared() -> None:
    """Order this thread's shared-memory accesses before later ones by the async proxy: wgmma, tcgen05 and TMA."""
    emit_ptx("fence.proxy.async.shared::cta;")


def cluster_arrive(relaxed: bool = False) -> None:
    emit_ptx(f"barrier.cluster.arrive.{'relaxed' if relaxed else 'release'}.aligned;")


def cluster_wait() -> None:
    emit_ptx("barrier.cluster.wait.acquire.aligned;")


def griddepcontrol_wait() -> None:
    """Wait for the previous grid to complete. Memory that it may write is not safe to read before this."""
    emit_ptx("griddepcontrol.wait;")


def griddepcontrol_launch_dependents() -> None:
    """Let the next grid start its prologue."""
    emit_ptx("griddepcontrol.launch_dependents;")
