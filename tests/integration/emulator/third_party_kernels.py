"""Third-party kernels, which are known to work on GPUs, called through their own Python interfaces.

Importing QuACK patches the DSL for the whole process, so tests run these in a process of their own.
Each function returns the kernel's result and the float64 reference.
"""

import importlib
import os
import sys
import warnings
from functools import partial
from importlib import metadata
from types import ModuleType
from unittest import mock

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import from_dlpack, make_ptr

from dsv4.emulator import emulate
from dsv4.emulator.dsl import Compiled
from dsv4.emulator.script import cuda_on_cpu
from tests.integration.emulator.mutations import compute_max_row_error, run_mutated

os.environ["QUACK_CACHE_ENABLED"] = "0"  # its disk cache would load kernels with the real CUDA runtime

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def run_gemm(tile, cluster=(1, 1), dtype=torch.bfloat16, transposed="", **options):
    from quack.gemm import gemm

    a, b = torch.randn(1, 320, 1088).to(dtype), torch.randn(1, 272, 1088).to(dtype)
    a, b = (x.mT.contiguous().mT if name in transposed else x for name, x in zip("ab", (a, b), strict=True))
    out = torch.full((1, 320, 272), torch.nan, dtype=torch.bfloat16)
    gemm(a, b, out, None, None, *tile, *cluster, **options)
    return out, a.double() @ b.double().mT


def run_accumulating_gemm():
    from quack.gemm import gemm

    a, b, out = torch.randn(1, 128, 128).bfloat16(), torch.randn(1, 128, 128).bfloat16(), torch.randn(1, 128, 128) * 8
    expected = out + a.double() @ b.double().mT
    gemm(a, b, out, None, None, 128, 128, 1, 1, add_to_output=True)
    return out, expected


def run_exact_gemm(dtype):
    """The type of the output decides how tensor memory is read."""
    from quack.gemm import gemm

    a, b = torch.randint(-2, 3, (2, 1, 128, 128)).bfloat16()
    out = torch.zeros(1, 128, 128, dtype=dtype)
    gemm(a, b, out, None, None, 64, 64, 1, 1)
    return out, (a.double() @ b.double().mT).to(dtype).double()


def run_gather_gemm():
    from quack.gemm import gemm

    a, b, rows = torch.randn(500, 448).bfloat16(), torch.randn(1, 264, 448).bfloat16(), torch.randint(500, (320,))
    out, bounds = torch.full((320, 264), torch.nan, dtype=torch.bfloat16), torch.tensor([0, 320], dtype=torch.int32)
    gemm(a, b, out, None, None, 128, 128, 1, 1, cu_seqlens_m=bounds, A_idx=rows.int(), use_tma_gather=True)
    return out, a[rows].double() @ b[0].double().mT


def make_scaled_operand(rows, k_size, name):
    """Return quantized values, scales in 128 x 4 tiles, and the dequantized values."""
    if name == "mxfp8_e4m3":
        codes = torch.randn(1, rows, k_size).to(torch.float8_e4m3fn)
        values = codes.double()
    else:
        pairs = torch.randint(256, (1, rows, k_size // 2), dtype=torch.uint8)
        codes, values = pairs.view(torch.float4_e2m1fn_x2), E2M1[torch.stack([pairs & 15, pairs >> 4], -1).long()]
    block, dtype = (16, torch.float8_e4m3fn) if name == "nvfp4" else (32, torch.float8_e8m0fnu)
    scales = (torch.rand(1, rows, k_size // block) * 4 + 0.1).to(dtype)
    tiles = scales.view(1, rows // 128, 4, 32, -1, 4).permute(0, 1, 4, 3, 2, 5).contiguous()
    return codes, tiles, values.flatten(2) * scales.double().repeat_interleave(block, 2)


def run_scaled_gemm(tile, cluster=(1, 1), name="nvfp4"):
    from quack.gemm import gemm

    (a, a_scales, left), (b, b_scales, right) = (
        make_scaled_operand(256, 2048, name),
        make_scaled_operand(384, 2048, name),
    )
    out = torch.full((1, 256, 384), torch.nan, dtype=torch.bfloat16)
    gemm(a, b, out, None, None, *tile, *cluster, SFA=a_scales, SFB=b_scales, bs_format_a=name, bs_format_b=name)
    return out, left @ right.mT


def _make_narrow_kernel(tokens):
    # FlashInfer's kernels need nothing but the DSL, so skip the package's own imports and their dependencies.
    package = sys.modules["flashinfer_kernels"] = ModuleType("flashinfer_kernels")
    package.__path__ = [str(metadata.distribution("flashinfer-python").locate_file("flashinfer/gemm/kernels"))]
    module = importlib.import_module("flashinfer_kernels.dense_blockscaled_gemm_sm100")
    return module.Sm100BlockScaledPersistentDenseGemmKernel(16, (128, tokens), (1, 1))


def run_narrow_scaled_gemm(tokens):
    (a, a_scales, left), (b, b_scales, right) = (
        make_scaled_operand(256, 2048, "nvfp4"),
        make_scaled_operand(128, 2048, "nvfp4"),
    )
    out = torch.full((256, tokens), torch.nan, dtype=torch.bfloat16)
    tensors = [from_dlpack(x, 16) for x in (a[0].view(torch.uint8), b[0, :tokens].view(torch.uint8), out)]
    scales = [
        make_ptr(cutlass.Float8E4M3FN, x.data_ptr(), cutlass.AddressSpace.gmem, assumed_align=16)
        for x in (a_scales, b_scales)
    ]
    _make_narrow_kernel(tokens).wrapper(*tensors, 2, 1, 32, 1, *scales, from_dlpack(torch.ones(1)), 4, CUstream(0))
    return out, left[0] @ right[0, :tokens].T


def run_fmha(queries, heads, head_dim):
    from flash_attn.cute import flash_attn_func

    q = 3 * torch.randn(1, queries, heads, head_dim).bfloat16()
    k, v = torch.randn(2, 1, 600, 1, head_dim).bfloat16()
    probs = (q.double().transpose(1, 2) @ k[0, :, 0].double().T * head_dim**-0.5).softmax(-1)
    return flash_attn_func(q, k, v)[0], (probs @ v[0, :, 0].double()).transpose(1, 2)


def run_mla(heads, top_k, ctas):
    from flash_attn.cute import flash_attn_func

    q_rope, q = torch.randn(1, 2, heads, 64).bfloat16(), torch.randn(1, 2, heads, 512).bfloat16()
    rope, latent = torch.randn(1, 400, 1, 64).bfloat16(), torch.randn(1, 400, 1, 512).bfloat16()
    rows = torch.stack([torch.randperm(400)[:top_k] for _ in range(2)])
    with mock.patch.dict(os.environ, FLASH_ATTENTION_MLA_1CTA=str(int(ctas == 1))):
        indices = rows.int()[None] if top_k else None
        out = flash_attn_func(q_rope, rope, latent, qv=q, gather_kv_indices=indices, softmax_scale=0.1)[0]
    rope, latent = rope[0, rows, 0].double(), latent[0, rows, 0].double()
    return out, (0.1 * (q_rope.double() @ rope.mT + q.double() @ latent.mT)).softmax(-1) @ latent


BLACKWELL = {
    "QuACK BF16 GEMM": partial(run_gemm, (128, 128)),
    "QuACK BF16 GEMM, 2 CTAs, multicast": partial(run_gemm, (256, 128), (2, 2)),
    "QuACK BF16 GEMM, M 64": partial(run_gemm, (64, 64)),
    "QuACK BF16 GEMM, 2 CTAs, transposed": partial(run_gemm, (128, 64), (2, 1), transposed="ab"),
    "QuACK BF16 GEMM, N 8, transposed": partial(run_gemm, (128, 8), transposed="ab"),
    "QuACK BF16 GEMM, N 16, transposed B": partial(run_gemm, (128, 16), transposed="b"),
    "QuACK BF16 GEMM, M 64, N 8": partial(run_gemm, (64, 8)),
    "QuACK BF16 GEMM, M 64, FP32 output": partial(run_exact_gemm, torch.float32),
    "QuACK BF16 GEMM, M 64, FP8 output": partial(run_exact_gemm, torch.float8_e4m3fn),
    "QuACK BF16 GEMM, shallow": partial(run_gemm, (128, 128), tile_K=16),
    "QuACK BF16 GEMM, gathered rows": run_gather_gemm,
    "QuACK BF16 GEMM, added to the output": run_accumulating_gemm,
    "QuACK FP16 GEMM, work stealing": partial(run_gemm, (128, 128), (2, 1), torch.float16, is_dynamic_persistent=True),
    "QuACK FP8 GEMM": partial(run_gemm, (128, 128), dtype=torch.float8_e4m3fn),
    "QuACK FP8 GEMM, transposed": partial(run_gemm, (128, 128), dtype=torch.float8_e4m3fn, transposed="ab"),
    "QuACK NVFP4 GEMM": partial(run_scaled_gemm, (128, 128)),
    "QuACK NVFP4 GEMM, 2 CTAs": partial(run_scaled_gemm, (256, 256), (2, 1)),
    "QuACK NVFP4 GEMM, multicast": partial(run_scaled_gemm, (128, 64), (1, 2)),
    "QuACK MXFP4 GEMM": partial(run_scaled_gemm, (128, 128), name="mxfp4"),
    "QuACK MXFP8 GEMM": partial(run_scaled_gemm, (128, 128), name="mxfp8_e4m3"),
    "FlashInfer NVFP4 GEMM, N 8": partial(run_narrow_scaled_gemm, 8),
    "FlashInfer NVFP4 GEMM, N 32": partial(run_narrow_scaled_gemm, 32),
    "FlashAttention-4 FMHA": partial(run_fmha, 256, 1, 128),
    "FlashAttention-4 FMHA, 2 CTAs": partial(run_fmha, 1024, 1, 128),
    "FlashAttention-4 FMHA, head_dim 96": partial(run_fmha, 200, 1, 96),
    "FlashAttention-4 decode": partial(run_fmha, 1, 8, 128),
    "FlashAttention-4 sparse MLA, 2 CTAs": partial(run_mla, 128, 256, 2),
    "FlashAttention-4 sparse MLA, 64 heads": partial(run_mla, 64, 256, 1),
    "FlashAttention-4 dense MLA, 32 heads": partial(run_mla, 32, None, 1),
}


def _run_emulated(name, seed):
    torch.manual_seed(0)
    with emulate("sm_100a", seed=seed, sm_count=4) as emulation, cuda_on_cpu(emulation), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compute_max_row_error(*BLACKWELL[name]()), emulation


def measure_kernel(name, seed=0):
    """The worst row's relative error, and the forms that ran."""
    error, emulation = _run_emulated(name, seed)
    return error, emulation.forms


def inject_bug(name, mutation):
    """Return how `mutation` of kernel `name` is detected."""
    with mock.patch.object(Compiled, "__call__", autospec=True, side_effect=Compiled.__call__) as calls:
        _run_emulated(name, 0)
    return run_mutated(calls.call_args_list[0].args[0].module, mutation, lambda seed: _run_emulated(name, seed)[0])
