from dataclasses import replace

import pytest
import torch

from dsv4.numerics.cases import generated
from dsv4.numerics.diagnosis import attention
from dsv4.numerics.diagnosis.causes import find_causes, get_hooks
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.numerics.diagnosis.localization import minimize_case, run_probes
from tests.unit.numerics import faulty_kernels


def compare_kernel(case, kernel):
    return Comparison(case, case.run_kernel(kernel))


def find_cause_names(case, kernel):
    comparison = compare_kernel(case, kernel)
    assert not comparison.passed
    finding = find_causes(comparison, kernel)
    return [cause.name for cause in finding.causes + finding.alternatives]


@pytest.fixture(scope="module", params=[64, pytest.param(None, marks=pytest.mark.slow)], ids=["paged", "split"])
def case(request):
    return generated.make_attention_case(2, 8, 24, 50, request.param)


@pytest.mark.parametrize(
    ("kernel", "causes"),
    [
        ("rope_twice", ["RoPE applied twice"]),
        ("rope_dropped", ["RoPE dropped"]),
        ("scale_of_576", ["wrong softmax scale"]),
        ("doubled", ["doubled output"]),
        ("unscaled_scores", ["cache scale missing from scores"]),
        ("unscaled_values", ["cache scale missing from values"]),
        ("last_key_lost", ["last key lost"]),
        ("lengths_ignored", ["stale NaN", "lengths ignored"]),
        ("base_2", ["LSE in base 2"]),
        ("base_2_and_rope_dropped", ["LSE in base 2", "RoPE dropped"]),
        ("sink_twice", ["sink counted twice"]),
        ("sink_in_each_split", ["sink counted many times"]),
        ("stale_nan", ["stale NaN"]),
        ("unscaled", ["cache scale missing from scores and values"]),
        ("no_sink", ["sink ignored"]),
        ("attend_with_sink_in_lse", ["sink included in the LSE"]),
        *[(name, []) for name in ("lost_channels", "swapped_heads", "gain_of_1_01", "almost_doubled")],
        *[(name, []) for name in ("always_nan", "two_faults", "fp8_queries")],
    ],
)
def test_attention_fault_is_identified_or_unexplained(case, kernel, causes):
    assert find_cause_names(case, getattr(faulty_kernels, kernel)) == causes


@pytest.mark.parametrize(
    ("layer", "causes"),
    [
        (faulty_kernels.SwappedNibbles, ["swapped nibbles"]),
        (faulty_kernels.Inverted, ["inverted global scale"]),
        (faulty_kernels.OneScale, ["one scale for fused shards"]),
        (faulty_kernels.FrozenAtWarmUp, ["frozen activation scale"]),
        (faulty_kernels.FrozenAtConstant, ["frozen activation scale"]),
        (faulty_kernels.SharedScale, ["one activation scale for the batch"]),
        (faulty_kernels.Doubled, ["doubled output"]),
        (faulty_kernels.ShiftedScales, []),
    ],
)
def test_linear_fault_is_identified_or_unexplained(layer, causes):
    assert find_cause_names(generated.make_linear_case(3, (96, 32), 256).quantize_activations(), layer) == causes


@pytest.mark.parametrize("kernel", [faulty_kernels.correct, faulty_kernels.Linear])
def test_correct_kernel_passes_every_case_and_probe(kernel):
    for case in generated.generate_cases(kernel, small=True):
        comparison = compare_kernel(case, kernel)
        assert comparison.passed
        assert not list(get_hooks(case).list_coverage_gaps(case))
        assert all(
            probe_result.passed
            for probe_result in run_probes(get_hooks(case).generate_probes(case, kernel), comparison, kernel)
        )


@pytest.mark.parametrize("case", [64, None], ids=["paged", "split"], indirect=True)
def test_fitted_scale_matches_the_injected_scale(case):
    (cause,) = find_causes(compare_kernel(case, faulty_kernels.scale_of_576), faulty_kernels.scale_of_576).causes
    assert "matches 576 ** -0.5" in cause.detail


def test_fit_that_fails_on_resampled_values_is_rejected(case):
    """If q is nonzero only in channels 64 to 127, dropping those is indistinguishable from a scale near zero."""
    q = torch.zeros_like(case.q)
    q[..., 64:128] = case.q[..., 64:128] / 16
    comparison = compare_kernel(replace(case, q=q), faulty_kernels.lost_channels)
    assert [cause.name for cause in find_causes(comparison, None).causes] == ["wrong softmax scale"]
    assert find_causes(comparison, faulty_kernels.lost_channels).causes == []


def find_failing_probes(case, kernel):
    probe_results = run_probes(attention.generate_probes(case, kernel), compare_kernel(case, kernel), kernel)
    return {
        f"{probe.name} {probe.label}".strip()
        for probe in (result.probe for result in probe_results if not result.passed)
    }


def test_probes_distinguish_score_and_value_paths(case):
    values = "value path alone (q = 0)"
    assert values in find_failing_probes(case, faulty_kernels.unscaled_values)
    assert {values, "noPE scores alone", "RoPE scores alone"} & find_failing_probes(
        case, faulty_kernels.rope_dropped
    ) == {"RoPE scores alone"}
    assert "keys permuted" in find_failing_probes(case, faulty_kernels.rope_twice) - find_failing_probes(
        case, faulty_kernels.doubled
    )
    assert {"splits 1", "splits 2", "no sink"} & find_failing_probes(case, faulty_kernels.sink_in_each_split) == {
        "splits 2"
    }


def test_length_sweep_finds_the_boundary():
    failing_probes = find_failing_probes(generated.make_attention_case(1, 2, 128, 8, 64), faulty_kernels.past_64_keys)
    assert {"length 64", "length 65"} & failing_probes == {"length 65"}


@pytest.mark.parametrize(("kernel", "keys"), [(faulty_kernels.doubled, 1), (faulty_kernels.past_64_keys, 65)])
def test_minimization_reaches_the_smallest_case(kernel, keys):
    minimized, is_minimal = minimize_case(
        compare_kernel(generated.make_attention_case(3, 5, 40, 60, 64), kernel), kernel, timeout_seconds=600
    )
    assert (minimized.case.sizes, is_minimal, minimized.passed) == (
        {"tokens": 1, "heads": 1, "keys": keys},
        True,
        False,
    )


def test_minimization_keeps_both_shards_of_a_fused_layer():
    minimized, _ = minimize_case(
        compare_kernel(generated.make_linear_case(3, (96, 32), 256), faulty_kernels.OneScale),
        faulty_kernels.OneScale,
        timeout_seconds=600,
    )
    assert (minimized.case.sizes, len(minimized.case.get_shard_slices())) == (
        {"tokens": 1, "outputs": 2, "blocks": 1},
        2,
    )


@pytest.mark.parametrize(
    ("factor", "rope", "expected_message"),
    [(0.1, 1, "nearly flat"), (100, 1, "one-hot"), (1, 0.01, "RoPE has no share")],
)
def test_coverage_gaps_are_reported(case, factor, rope, expected_message):
    q = case.q * factor
    q[..., 448:] *= rope
    assert [expected_message in gap for gap in attention.list_coverage_gaps(replace(case, q=q, sink=None))] == [True]


def test_the_estimate_of_format_error_is_near_the_measured_one():
    case = generated.make_attention_case(8, 16, 128, 100, 64)
    unknown = replace(case, lists=tuple(replace(keys, unquantized=None) for keys in case.lists))
    measured, estimated = attention.measure_format_error(case), attention.measure_format_error(unknown)
    assert 0.01 < measured.errors.wmape < 0.2
    assert estimated.errors.wmape == pytest.approx(measured.errors.wmape, rel=0.25)
    assert "estimated" in estimated.description


def test_output_underflow_from_a_large_sink_passes(case):
    large_sink_case = replace(case, sink=case.sink + torch.tensor([0, 60, 80, 90, 100, 200, 1000, torch.inf]))
    assert compare_kernel(large_sink_case, faulty_kernels.correct).passed
    assert find_cause_names(large_sink_case, faulty_kernels.doubled) == ["doubled output"]


def test_wrong_scale_is_identified_with_a_flat_softmax():
    case = generated.make_attention_case(3, 2, 0, 3, 2, seed=2)
    assert find_cause_names(replace(case, q=case.q / 16, sink=None), faulty_kernels.scale_of_576) == [
        "wrong softmax scale"
    ]
