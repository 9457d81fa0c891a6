"""An MMA in tensor memory, complete and with one instruction removed or changed at a time."""

import numpy as np
import pytest

from dsv4.emulator import BadAccess, Deadlock, ProtocolError, Race, UninitialisedRead, Unsupported
from tests.unit.emulator.harness import emit_wait
from tests.unit.emulator.nvfp4_program import (
    AFTER,
    BEFORE,
    COMMIT,
    FREE,
    INSTRUCTION,
    PROGRAM,
    STORE_SCALES,
    edit_program,
    run_mma,
)


@pytest.mark.parametrize("seed", range(4))
def test_mma_is_exact(seed):
    np.testing.assert_array_equal(*run_mma(PROGRAM, seed=seed, strict=True))


@pytest.mark.parametrize(
    ("program", "fault", "message"),
    [
        (edit_program(FREE), ProtocolError, "without freeing 256 columns of tensor memory, allocated at PTX line 4"),
        (edit_program(COMMIT), Deadlock, "offset 9224"),
        (edit_program(emit_wait("sm+9216")), Race, "shared offset"),
        (edit_program(emit_wait("sm+9224")), Race, "tensor memory lane"),
        (edit_program("tcgen05.wait::st.sync.aligned;"), Race, "Missing: tcgen05.wait::st"),
        (edit_program("bar.sync 1;"), Race, "column 132"),
        (edit_program("bar.sync 2;"), (Race, BadAccess), "deallocation|has 0 allocated"),
        (edit_program(STORE_SCALES), UninitialisedRead, "tensor memory lane 0, column 132"),
        (edit_program("[%v2], 0;", "[%v2], 1;"), UninitialisedRead, "tensor memory lane 0, column 0"),
        (edit_program("[%v1], [%v2]", "[%v1+8], [%v2]"), UninitialisedRead, "column 136"),
        (edit_program("[x];", "[x+129];"), BadAccess, "columns 129 to 256"),
        (edit_program("[x];", "[r];"), BadAccess, "this warp reaches only"),
        (edit_program("9232], 256;", "9232], 48;"), ProtocolError, "powers of two"),
        (edit_program("cp.cta_group::1", "cp.cta_group::2"), ProtocolError, "pairs of CTAs"),
        (edit_program(str(INSTRUCTION), str(INSTRUCTION | 4)), Unsupported, "instruction descriptor"),
        (edit_program("0x4010", "0x104010"), Unsupported, "shared memory descriptor"),
        (edit_program("x128.b32", "x128.pack::16b.b32"), Unsupported, "pack::16b"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and len(value) < 100 else "",
)
def test_fault_is_found_under_every_schedule(program, fault, message):
    for seed in range(4):
        with pytest.raises(fault, match=message):
            run_mma(program, seed=seed)


@pytest.mark.parametrize("omitted", [BEFORE, AFTER, "tcgen05.wait::ld.sync.aligned;"])
def test_only_strict_mode_requires_optional_fences_and_waits(omitted):
    np.testing.assert_array_equal(*run_mma(edit_program(omitted)))
    with pytest.raises(Race, match=omitted.split(".")[1].rstrip(";")):
        run_mma(edit_program(omitted), strict=True)
