"""Compares the emulator's results on a Blackwell program with those of the static verifier SentryWard."""

import pytest
import torch

from dsv4.emulator import Race
from dsv4.emulator.launch import Launch
from tests.integration.emulator.static_verifier import verify_launch
from tests.unit.emulator.harness import emit_wait, format_module
from tests.unit.emulator.nvfp4_program import PROGRAM, edit_program, run_mma


def run_static_verifier(program):
    out = torch.zeros(32768, dtype=torch.int32)
    launch = Launch("test", (1, 1, 1), (128, 1, 1), (1, 1, 1), 32768, [out.data_ptr().to_bytes(8, "little")])
    ptx = ".version 8.8\n.target sm_100a\n.address_size 64\n" + format_module(program).replace(";", ";\n")
    return verify_launch(ptx, launch, {"out": out})["result"]


def test_both_accept_the_whole_program():
    run_mma(PROGRAM)
    assert run_static_verifier(PROGRAM) == "race_free"


@pytest.mark.parametrize(
    "omitted", [emit_wait("sm+9216"), emit_wait("sm+9224"), "bar.sync 1;", "tcgen05.wait::st.sync.aligned;"]
)
def test_both_reject_a_missing_wait(omitted):
    with pytest.raises(Race):
        run_mma(edit_program(omitted))
    assert run_static_verifier(edit_program(omitted)) in ("potential_race", "invalid_lifecycle")
