"""Captures real kernel calls, then replays and diagnoses them."""

import math
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from typer.testing import CliRunner

import dsv4
from dsv4.cli import app
from dsv4.numerics import capture, load_case
from dsv4.numerics.cases import generated
from dsv4.numerics.cases.case import load_implementation
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.ops.sparse_attention.plan import Call
from dsv4.reference.inputs import Generator
from dsv4.runtime.observers import notify_observers, observers


def make_decode_call(device, slots=64):
    generator = Generator(device)
    return (
        generator.make_queries(1, 8),
        [generator.make_keys(generator.make_cache(slots), 1, 20)],
        generator.sample_normal(8),
    )


def notify_reference_call(call, factor=1, **options):
    """Notify the observers as `sparse_attention` does, with the reference's output multiplied by `factor`."""
    out, lse = dsv4.reference.sparse_attention(*call, **options)
    arguments = Call(*call, *[None] * 7, -torch.inf)._replace(**options)
    notify_observers("sparse_attention", arguments._asdict(), (out * factor, lse))


def make_rope_angles(device, *positions):
    return torch.tensor(positions, device=device), dsv4.Rope.v4(compressed=True).table(1000, device)


def make_call_variants(device):
    generator = Generator(device)
    q, paged, split = generator.make_queries(2, 8), generator.make_cache(256, 16), generator.make_cache(150, None)
    table, key_lists = generator.sample_integers(18, 3, 5) - 1, [generator.make_keys(paged, 2, 20)]
    lengths, requests = table.new_tensor([70, 0]), table.new_tensor([2, 7])
    return {
        "block table": (q, [dsv4.Keys(paged, generator.sample_integers(90, 2, 40) - 3, None, table, requests)], {}),
        "whole sequences": (q, [dsv4.Keys(paged, None, lengths, table[:2])], {"empty_lse": math.inf}),
        "whole cache": (q[:1], [dsv4.Keys(split, None)], {"num_splits": 1, "backend": "sm80"}),
        "1 for True": (q, key_lists, {"batch_invariant": 1, "max_logits": generator.sample_normal(2, 8)}),
        "inverse RoPE": (q, key_lists, {"inverse_rope": make_rope_angles(device, 900, 5)}),
    }


@pytest.mark.parametrize("name", make_call_variants("cpu"))
def test_every_form_of_call_replays_to_the_same_bits(tmp_path, device, name):
    q, keys, options = make_call_variants(device)[name]
    with capture(tmp_path) as saved:
        out, _ = dsv4.sparse_attention(q, keys, **options)
    case, recorded, _ = load_case(*saved)
    replayed = case.to(device).run_kernel(load_implementation(case.implementation))
    assert torch.equal(replayed.out, out) and torch.equal(replayed.lse.cpu(), recorded.lse)
    assert Comparison(case, recorded).passed
    assert safe_open(*saved, "pt").metadata()["version"] == ("2" if "inverse_rope" in options else "1")


def test_fault_with_inverse_rope_is_identified(tmp_path):
    q, keys, _ = make_call_variants("cpu")["inverse RoPE"]
    with capture(tmp_path):
        notify_reference_call((q, keys, None), factor=2, inverse_rope=make_rope_angles("cpu", 900, 5))
    run = CliRunner().invoke(app, ["bisect", str(tmp_path), "--recorded"])
    assert run.exit_code == 1 and "Cause: doubled output." in run.output, run.output


def test_unsupported_calls_are_skipped(tmp_path, caplog):
    generator = Generator("cpu")
    with capture(tmp_path) as saved:
        notify_reference_call(
            (generator.make_queries(1, 8), [dsv4.Keys(dsv4.Bf16Cache(generator.make_rows(4)), None)], None)
        )
        notify_reference_call((generator.make_queries(1, 129), [dsv4.Keys(generator.make_cache(4), None)], None))
        notify_reference_call(make_decode_call("cpu"))
    assert len(saved) == 1
    assert "over a Bf16Cache cannot be saved" in caplog.text and "more than 128 heads" in caplog.text


def test_captured_calls_replay_to_the_same_bits(tmp_path, device):
    call, generator = make_decode_call(device, slots=4096), Generator(device)
    split, linear = generator.make_cache(9, None), generated.make_linear_case(2, (16, 16), 64).to(device)
    layer = dsv4.Nvfp4Linear(
        linear.weight, linear.weight_scale, linear.global_scale, generator.sample_normal(32), "nvfp4", 0.01
    )
    with capture(tmp_path / "new") as saved:
        out, _ = dsv4.sparse_attention(*call, 0.05, num_splits=1)
        dsv4.fmha_mixed_fp8_decode_raw(generator.make_queries(2, 2)[None], split.nope, split.scale, split.rope)
        layer(linear.x[None])
    assert not observers
    assert sorted((tmp_path / "new").iterdir()) == saved
    case, result, _ = load_case(saved[0])
    assert (case.scale, case.options, torch.equal(result.out, out.cpu())) == (0.05, {"num_splits": 1}, True)
    assert len(case.lists[0].slots) == len(call[1][0].indices.unique())
    assert saved[0].stat().st_size < 32_000
    assert saved[0].stat().st_mode & 0o077 == 0

    run = CliRunner().invoke(app, ["bisect", str(tmp_path / "new")])
    assert run.exit_code == 0, run.output
    assert run.output.count("the replay gives the same bits") == 3


def test_a_captured_linear_keeps_its_options(tmp_path, device):
    linear = generated.make_linear_case(2, (16,), 64).to(device)
    with capture(tmp_path) as saved:
        dsv4.Nvfp4Linear(linear.weight, linear.weight_scale, linear.global_scale, batch_invariant=1, backend="sm80")(
            linear.x
        )
    assert load_case(saved[0])[0].options == {"batch_invariant": True, "backend": "sm80"}
    run = CliRunner().invoke(app, ["bisect", str(tmp_path)])
    assert "the replay gives the same bits" in run.output


def test_fault_in_a_wrapper_of_a_real_kernel_is_identified(tmp_path, device, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrong_scale.py").write_text(
        "import dsv4\ndef attend(q, keys, sink, scale):\n    return dsv4.sparse_attention(q, keys, sink, 448**-0.5)\n"
    )
    with capture(tmp_path):
        notify_reference_call(make_decode_call(device))
    run = CliRunner().invoke(app, ["bisect", ".", "--impl", "wrong_scale:attend", "--shrink-seconds", "0"])
    assert run.exit_code == 1
    assert "Cause: wrong softmax scale." in run.output
    assert "matches 448 ** -0.5" in run.output


@pytest.mark.parametrize(
    ("options", "expected_call_numbers"),
    [
        ({"limit": 2}, [1, 2]),
        ({"skip": 3}, [4]),
        ({"only_bad": True}, [3]),
        ({"megabytes": 0}, []),
        ({"operation": "Nvfp4Linear"}, []),
    ],
)
def test_capture_options_select_the_saved_calls(tmp_path, options, expected_call_numbers):
    with capture(tmp_path, **options) as saved:
        for factor in (1, 1, 2, 1):
            notify_reference_call(make_decode_call("cpu"), factor)
    assert [int(path.name.split("-")[2]) for path in saved] == expected_call_numbers


def test_failing_to_save_does_not_fail_the_call(tmp_path, caplog):
    with capture(tmp_path / "gone") as saved:
        (tmp_path / "gone").rmdir()
        notify_reference_call(make_decode_call("cpu"))
    assert saved == []
    assert "stopped after 0 cases" in caplog.text


def test_the_environment_variable_captures_a_whole_process(tmp_path):
    program = "from tests.integration.numerics.test_capture import *\n"
    program += "for _ in range(3): notify_reference_call(make_decode_call('cpu'))"
    variables = {"DSV4_CAPTURE": str(tmp_path), "DSV4_CAPTURE_LIMIT": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.gpu
def test_calls_in_cuda_graphs_are_skipped(tmp_path, caplog):
    call, graph = make_decode_call("cuda"), torch.cuda.CUDAGraph()
    expected, _ = dsv4.sparse_attention(*call)
    with capture(tmp_path) as saved, torch.cuda.graph(graph):
        out, _ = dsv4.sparse_attention(*call)
    graph.replay()
    assert (saved, torch.equal(out, expected)) == ([], True)
    assert "--enforce-eager" in caplog.text
