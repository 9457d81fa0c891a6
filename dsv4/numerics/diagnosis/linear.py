"""Known faults and probes of an NVFP4 linear layer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from dsv4.formats import nvfp4
from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import CannotJudge, Result
from dsv4.numerics.cases.linear import LinearCase
from dsv4.numerics.diagnosis.comparison import compute_gain
from dsv4.numerics.diagnosis.hooks import DiagnosisHooks, Fault, FormatError, Probe
from dsv4.numerics.errors import measure
from dsv4.reference import quantize_activation_nvfp4
from dsv4.reference.inputs import Generator

SWAPPED_NIBBLES = "swapped nibbles"
INVERTED_SCALE = "inverted global scale"
SHARED_SHARD_SCALE = "one scale for fused shards"
FROZEN_INPUT_SCALE = "frozen activation scale"
SHARED_INPUT_SCALE = "one activation scale for the batch"
DOUBLED_OUTPUT = "doubled output"

_SWEEP_TOKEN_COUNTS = (1, 2, 8, 9, 17, 65)


def compute_clipped_fraction(x: torch.Tensor, scale: torch.Tensor) -> float:
    """Return the fraction of the blocks of `x` that saturate under the fixed global `scale`."""
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    quantize_activation_nvfp4(x, scale, count)
    return int(count) * nvfp4.NVFP4_BLOCK / x.numel()


def compute_warm_up_scale(case: LinearCase) -> torch.Tensor:
    return nvfp4.compute_global_scale(case.warm_up_input.abs().amax())


def _infer_fixed_scales(case: LinearCase, implementation: Implementation) -> Iterator[torch.Tensor]:
    """Yield estimates of a fixed activation scale s, from very large inputs, which all saturate at 2688 s."""
    signs = Generator(case.x.device).sample_normal(64, case.x.shape[1]).sign().to(case.x.dtype)
    unit_case = replace(case, x=signs, bias=None)
    with suppress(CannotJudge):
        out = replace(unit_case, x=signs * min(2.0**40, torch.finfo(signs.dtype).max)).run_kernel(implementation).out
        saturation_value = compute_gain(out, replace(unit_case, input_scale=None, options={}).expected.out)
        if 0 < saturation_value < 2**39:
            scale = torch.tensor(saturation_value / nvfp4.MAX_SCALED_VALUE)
            # Rounding ties depend on the scale's last bit, so also try it rounded to 3 digits and via BF16.
            yield from (
                torch.tensor(float(f"{scale:.3g}")),
                nvfp4.compute_global_scale(torch.tensor(saturation_value).bfloat16()),
                scale,
            )


def _make_fault(name: str, detail: str, transform_case: Callable[[LinearCase], LinearCase]) -> Fault:
    return Fault(name, detail, lambda case: transform_case(case).expected)


def _make_shard_scale_fault(shard_name: str, select_scale: Callable[[torch.Tensor], torch.Tensor]) -> Fault:
    detail = f"every output uses the {shard_name} shard's global scale, where each needs its own"
    return _make_fault(
        SHARED_SHARD_SCALE,
        detail,
        lambda variant: replace(variant, global_scale=select_scale(variant.global_scale).expand(len(variant.weight))),
    )


def _make_frozen_scale_fault(case: LinearCase, scale: torch.Tensor, source: str) -> Fault:
    required_scale = nvfp4.compute_global_scale(case.x.abs().amax())
    clipped = compute_clipped_fraction(case.x, scale.to(case.x.device))
    detail = (
        f"the scale stays at {scale:.4g}, {source}, where this input needs {required_scale:.4g}; "
        f"{clipped:.1%} of blocks clip"
    )
    return _make_fault(FROZEN_INPUT_SCALE, detail, lambda variant: variant.quantize_activations(scale))


def generate_candidates(case: LinearCase, result: Result, implementation: Implementation | None) -> Iterator[Fault]:
    nibble_detail = "the even element of each pair belongs in the low nibble"
    yield _make_fault(
        SWAPPED_NIBBLES,
        nibble_detail,
        lambda variant: replace(variant, weight=variant.weight << 4 | variant.weight >> 4),
    )
    inversion_detail = "the kernel divides by a multiplier: ModelOpt stores one, and compressed-tensors its inverse"
    yield _make_fault(
        INVERTED_SCALE, inversion_detail, lambda variant: replace(variant, global_scale=1 / variant.global_scale)
    )
    yield Fault(
        DOUBLED_OUTPUT, "every value is twice the expected value", lambda variant: Result(2 * variant.expected.out)
    )
    if len(case.get_shard_slices()) > 1:
        yield _make_shard_scale_fault("largest", torch.max)
        yield _make_shard_scale_fault("smallest", torch.min)
        yield _make_shard_scale_fault("first", lambda scales: scales[0])
        yield _make_shard_scale_fault("last", lambda scales: scales[-1])
    yield _make_frozen_scale_fault(case, compute_warm_up_scale(case), "from the first call")
    for scale in _infer_fixed_scales(case, implementation) if implementation else ():
        yield _make_frozen_scale_fault(case, scale, "independent of the input")
    batch_scale_detail = "the scale comes from the batch maximum, where each token needs its own"
    yield _make_fault(
        SHARED_INPUT_SCALE,
        batch_scale_detail,
        lambda variant: variant.quantize_activations(nvfp4.compute_global_scale(variant.x.abs().amax())),
    )


def generate_probes(case: LinearCase, implementation: Implementation) -> Iterator[Probe]:
    x = case.x
    yield Probe("run again", case, expects_same_result=True)
    if case.has_nvfp4_activations:
        yield Probe("activations left unquantized", replace(case, input_scale=None, options={}))
    yield Probe("global scales of 1", replace(case, global_scale=torch.ones_like(case.global_scale)))
    yield Probe("block scales of 1", replace(case, weight_scale=torch.full_like(case.weight_scale, 0x38)))
    yield Probe("both nibbles alike", replace(case, weight=(case.weight & 15) * 17))
    for exponent in (-8, -4, 4):
        yield Probe("input times", replace(case, x=x * 2.0**exponent), f"2^{exponent}")
    for count in _SWEEP_TOKEN_COUNTS:
        yield Probe("tokens", replace(case, x=x[torch.arange(count, device=x.device) % len(x)]), str(count))


def list_coverage_gaps(case: LinearCase) -> Iterator[str]:
    if not case.x.any():
        yield "the input is all zeros, which hides every fault"
    if (case.global_scale == 1).all():
        yield "the global scale is 1, which hides an inverted or missing one"
    if case.input_scale is not None and (fraction := compute_clipped_fraction(case.x, case.input_scale)):
        yield f"the calibrated scale clips {fraction:.1%} of this input's blocks, which counts as format error"


def measure_format_error(case: LinearCase) -> FormatError | None:
    """Return None if no quantized operand is available in unquantized form."""
    if case.unquantized is not None:
        bias = None if case.bias is None else case.bias.double()
        exact = torch.nn.functional.linear(case.x.double(), case.unquantized.double(), bias)
        description = f"NVFP4 weights{' and activations' * case.has_nvfp4_activations} against BF16"
    elif case.has_nvfp4_activations:
        exact, description = replace(case, input_scale=None, options={}).expected.out, "NVFP4 activations against BF16"
    else:
        return None
    return FormatError(measure(case.expected.out, exact), description)


HOOKS = DiagnosisHooks(
    (SWAPPED_NIBBLES, INVERTED_SCALE, DOUBLED_OUTPUT, SHARED_SHARD_SCALE, FROZEN_INPUT_SCALE, SHARED_INPUT_SCALE),
    generate_candidates,
    generate_probes,
    list_coverage_gaps,
    measure_format_error,
)
