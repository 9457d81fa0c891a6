"""DSV4_EMULATE, with scripts that were written for a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from dsv4.emulator import emulate
from dsv4.emulator.script import cuda_on_cpu

USES_CUDA_BEFORE_DSV4 = """
import torch
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
q = torch.zeros(1, 4, 1, 512).bfloat16().cuda()
nope = torch.full((128, 448), 4.0, device="cuda").to(torch.float8_e4m3fn).view(torch.uint8)
scale, rope = torch.full((128,), 0.75).to("cuda:0"), torch.ones(128, 64, dtype=torch.bfloat16, device="cuda")
from dsv4.kernels.attention.fmha_mixed_fp8_op import fmha_mixed_fp8_decode_raw
with torch.cuda.stream(torch.cuda.Stream()):
    out, lse = fmha_mixed_fp8_decode_raw(q, nope, scale, rope, 1.0)
torch.cuda.synchronize()
print(out[0, 0, 0, 0].item(), out[0, 0, 0, 448].item())
"""


def run_script(text, arch):
    environment = os.environ | {"DSV4_EMULATE": arch}
    return subprocess.run([sys.executable, "-c", text], env=environment, capture_output=True, text=True)


def test_script_may_use_cuda_before_it_imports_dsv4():
    result = run_script(USES_CUDA_BEFORE_DSV4, "SM_90")
    assert result.stdout == "3.0 1.0\n", result.stderr
    assert "emulated sm_90a" in result.stderr


@pytest.mark.parametrize("arch", ["b200", pytest.param("sm_75", marks=pytest.mark.slow)])
def test_invalid_architecture_fails_import_dsv4_but_not_import_torch(arch):
    result = run_script("import torch\nprint(torch.ones(2).sum().item())\nimport dsv4", arch)
    assert (result.returncode, result.stdout) == (1, "2.0\n")
    assert f"dsv4: error: DSV4_EMULATE: arch is {arch!r}" in result.stderr
    assert f"ValueError: DSV4_EMULATE: arch is {arch!r}" in result.stderr


@pytest.fixture
def pretend_cuda():
    with emulate("sm_100a") as emulation, cuda_on_cpu(emulation):
        yield


@pytest.mark.usefixtures("pretend_cuda")
def test_moves_between_devices_copy_and_others_do_not():
    host = torch.zeros(4)
    device = host.cuda()
    before = [device.cpu(), device.to("cpu"), device.to(device="cpu")]
    device.cuda().add_(1)
    assert (host.sum(), sum(before).sum(), device.sum()) == (0, 0, 4)


@pytest.mark.usefixtures("pretend_cuda")
def test_common_ways_to_name_a_gpu_work():
    torch.manual_seed(0)
    torch.cuda.manual_seed_all(0)
    with torch.device("cuda"), torch.cuda.device(0):
        made = [torch.ones(2)]
    made += [
        torch.ones(2, device=torch.device("cuda", 0)),
        torch.ones(2, device=torch.cuda.current_device()),
        torch.ones(2).to(0),
        torch.ones(2).pin_memory().to("cuda", torch.half, non_blocking=True),
        torch.rand(2, generator=torch.Generator("cuda"), device="cuda"),
        torch.nn.Linear(2, 2).cuda().weight,
        torch.nn.Linear(2, 2).to("cuda").weight,
    ]
    assert all(tensor.is_cuda and tensor.device.type == "cpu" for tensor in made)
    assert torch.cuda.current_stream().cuda_stream == 0
