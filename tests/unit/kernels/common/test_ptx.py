from pathlib import Path

import cutlass.cute as cute
import pytest
from cutlass import Float32, Int32, Int64

from dsv4 import kernels
from dsv4.kernels.common.ptx import memory, mma, tcgen05, wgmma


def test_inline_ptx_is_only_in_the_ptx_package():
    root = Path(kernels.__file__).parent
    users = {path.parent for path in root.rglob("*.py") if "emit_ptx" in path.read_text()}
    assert users == {root / "common/ptx"}


def test_mma_rejects_an_unsupported_k():
    with pytest.raises(ValueError, match="k=16 is not supported with dtype='e4m3'; expected 32"):
        mma.get_mma_k("e4m3", 16)


def issue_mma_sync(address):
    memory.store_global(address, mma.mma_sync([Float32(0)] * 4, [Int32(1)] * 4, [Int32(1)] * 2, "e4m3", k=32))


def issue_wgmma(address):
    descriptor = wgmma.make_wgmma_descriptor(memory.get_smem_base())
    acc = wgmma.wgmma_async(wgmma.wgmma_fence([Float32(0)] * 4), descriptor, descriptor, dtype="e4m3", k=32)
    wgmma.wgmma_commit()
    memory.store_global(address, wgmma.wgmma_wait(0, acc))


def issue_tcgen05(address):
    descriptor = tcgen05.make_tcgen05_descriptor(memory.get_smem_base())
    tcgen05.tcgen05_mma(Int32(address), descriptor, descriptor, 64, "e4m3", True, m=256, k=32, cta_group=2)


@pytest.mark.parametrize(
    ("issue", "arch", "expected"),
    [
        (issue_mma_sync, "sm_89", "m16n8k32.row.col.f32.e4m3.e4m3"),
        (issue_wgmma, "sm_90a", "m64n8k32.f32.e4m3.e4m3"),
        (issue_tcgen05, "sm_100a", "cta_group::2.kind::f8f6f4"),
    ],
)
def test_fp8_mma_assembles(issue, arch, expected, tmp_path):
    @cute.kernel
    def kernel(address: Int64):
        issue(address)

    @cute.jit
    def launch(address: Int64):
        kernel(address).launch(grid=(2, 1, 1), block=(128, 1, 1), cluster=None if arch == "sm_89" else (2, 1, 1))

    cute.compile(launch, Int64(0), options=f"--gpu-arch {arch} --keep-ptx --keep-cubin --dump-dir {tmp_path}")
    assert expected in next(tmp_path.glob("*.ptx")).read_text()
    assert list(tmp_path.glob("*.cubin"))
