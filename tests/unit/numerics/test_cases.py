import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dsv4
from dsv4.numerics import CannotJudge, load_case
from dsv4.numerics.cases import call as commit_runner
from dsv4.numerics.cases import files, generated
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.reference.inputs import Generator

RELEASED_CASES = Path(__file__).with_name("cases")
INDEX = st.integers(-2, 14) | st.sampled_from([2**31 - 1, -(2**31)])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(INDEX, min_size=5, max_size=5), min_size=2, max_size=2),
    st.none() | st.lists(st.integers(-1, 7), min_size=2, max_size=2),
    st.sampled_from([None, 1, 2, 12]),
    st.booleans(),
)
def test_saved_case_reproduces_the_reference_result(tmp_path_factory, indices, lengths, page_size, original_layout):
    generator = Generator("cpu")
    lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int32)
    call = (
        generator.make_queries(2, 3),
        [dsv4.Keys(generator.make_cache(12, page_size), torch.tensor(indices).int(), lengths)],
    )
    path = tmp_path_factory.getbasetemp() / "generated.safetensors"
    files.save_case(path, files.Record(replace(AttentionCase.from_call(*call), original_layout=original_layout)))
    case = load_case(path).case
    for variant in (case, replace(case, poison=False)):
        torch.testing.assert_close(
            tuple(variant.run_kernel(dsv4.reference.sparse_attention)),
            dsv4.reference.sparse_attention(*call),
            rtol=0,
            atol=0,
        )
    if original_layout:
        assert case.build_arguments()[0]["keys.0.indices"].tolist() == indices


@pytest.mark.parametrize(("name", "expected_first_value"), [("attention", 3.0), ("linear", 384.0)])
def test_version_1_files_open_in_every_release(name, expected_first_value):
    """Never regenerate these files: they represent the files that users have stored."""
    case, result, origin = load_case(RELEASED_CASES / f"{name}-version-1.safetensors")
    assert case.expected.out.flatten()[0].item() == pytest.approx(expected_first_value, rel=1e-6)
    assert Comparison(case, result).passed
    assert "dsv4 0.1.0" in origin
    assert case.serialize()[0].keys() == {
        key for key in load_file(RELEASED_CASES / f"{name}-version-1.safetensors") if "result" not in key
    }


def test_version_2_file_opens_in_every_release():
    """The file was captured by 0.2.0. Never regenerate it."""
    path = RELEASED_CASES / "attention-version-2.safetensors"
    case, result, origin = load_case(path)
    assert safe_open(path, "pt").metadata()["version"] == "2"
    assert "dsv4 0.2.0" in origin
    assert Comparison(case, result).passed
    assert case.expected.out.flatten()[-1].item() == pytest.approx(0.22780094171885076, rel=1e-7)
    assert case.serialize()[0].keys() == {key for key in load_file(path) if "result" not in key}
    assert torch.equal(case.inverse_rope, load_file(path)["inverse_rope"])


def test_stored_mma_backend_opens_and_replays_as_sm80():
    """The file was captured by 0.2.0 from a call with backend="mma". Never regenerate it."""
    path = RELEASED_CASES / "attention-mma-backend.safetensors"
    assert json.loads(safe_open(path, "pt").metadata()["call"])["backend"] == "mma"
    case, result, origin = load_case(path)
    assert "dsv4 0.2.0" in origin
    assert case.options == {"backend": "sm80"}
    assert Comparison(case, result).passed
    assert dsv4.numerics.replay(path).passed


def test_commit_runner_passes_sm80_as_mma_to_release_0_1_0():
    def attend_like_0_1_0(q, keys, sink, scale, backend):
        if backend != "mma":
            raise ValueError(f"backend is {backend!r}, but on sm_90a must be None, 'sm90' or 'mma'")
        return dsv4.reference.sparse_attention(q, keys, sink, scale)

    case = load_case(RELEASED_CASES / "attention-mma-backend.safetensors").case
    out, _ = commit_runner._invoke_in_commit(attend_like_0_1_0, *case.build_arguments())
    assert torch.equal(out, case.expected.out)
    with pytest.raises(ValueError, match="backend is 'sm100'"):
        commit_runner._invoke_in_commit(
            attend_like_0_1_0, *replace(case, options={"backend": "sm100"}).build_arguments()
        )


def rewrite_case(path, header=None, call=None, tensors=None):
    """Modify the file and recompute its checksum, as a faulty writer would."""
    stored, contents = safe_open(path, "pt").metadata(), {k: v.clone() for k, v in load_file(path).items()}
    contents = {name: tensor for name, tensor in (contents | (tensors or {})).items() if tensor is not None}
    stored["call"] = json.dumps(json.loads(stored["call"]) | (call or {}))
    save_file(contents, path, stored | {"sha256": files._compute_checksum(contents, stored["call"])} | (header or {}))


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (flip_bit, "do not match its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: torch.save({"q": print}, path), "not a safetensors file"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not a dsv4 case"),
        (lambda path: rewrite_case(path, header={"version": "3"}), "version 3 case, and this dsv4 reads up to 2"),
        (lambda path: rewrite_case(path, call={"operation": "os:system"}), "needs a newer dsv4"),
        (lambda path: rewrite_case(path, call={"scale": "1"}), "scale is '1', but must be float"),
        (lambda path: rewrite_case(path, call={"keys": [{"capacity": -1}]}), "invalid cache geometry: capacity=-1"),
        (lambda path: rewrite_case(path, tensors={"keys.0.values": None}), "lacks 'values'"),
        (lambda path: rewrite_case(path, tensors={"sink": torch.ones(3)}), r"sink has shape \[3\]"),
        (
            lambda path: rewrite_case(path, tensors={"keys.0.lengths": torch.ones(1).int()}),
            "exactly those that the indices",
        ),
    ],
)
def test_invalid_file_raises_with_the_cause(tmp_path, corrupt_file, expected_message):
    path = tmp_path / "case.safetensors"
    files.save_case(path, files.Record(generated.make_attention_case(1, 2, 0, 8, 64)))
    corrupt_file(path)
    with pytest.raises(CannotJudge, match=expected_message):
        load_case(path)


def test_a_case_cannot_name_code_to_run(tmp_path):
    path = tmp_path / "case.safetensors"
    files.save_case(path, files.Record(generated.make_attention_case(1, 2, 0, 8, 64)))
    rewrite_case(path, call={"implementation": "os:abort", "reference": "os:abort", "origin": "a\x1b[2Jb"})
    case, _, origin = load_case(path)
    assert (case.implementation, case.options, origin) == ("dsv4:sparse_attention", {}, "a[2Jb")
    assert case.reference == "dsv4.reference:sparse_attention"


def test_chunked_linear_reference_matches_unchunked(monkeypatch):
    monkeypatch.setattr("dsv4.numerics.cases.linear._MAX_WEIGHTS_PER_CHUNK", 5 * 64)
    case = replace(generated.make_linear_case(2, (16, 7), 64), bias=torch.arange(23.0)).quantize_activations()
    torch.testing.assert_close(case.expected, case.run_kernel(dsv4.reference.Nvfp4Linear))
