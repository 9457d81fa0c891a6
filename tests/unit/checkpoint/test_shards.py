"""Incomplete or inconsistent checkpoints never load or pass inspection."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import dsv4
from dsv4.cli import app
from tests.unit.checkpoint.helpers import (
    INDEX_NAME,
    get_shard_name,
    make_attention_layer,
    make_unit_layer,
    run_inspect,
    save_shards,
)

FIRST, SECOND, THIRD = (get_shard_name(number, 3) for number in (1, 2, 3))
LINEAR = "layers.0.attn.wo_b"
BIAS = f"{LINEAR}.bias"


@pytest.fixture
def directory(tmp_path):
    """The second shard holds only a bias of the first shard's layer. The third is unrelated to that layer."""
    return save_shards(tmp_path, make_attention_layer(), {BIAS: torch.full((64,), 3.0)}, make_unit_layer("other"))


def update_index(directory, changes):
    weight_map = json.loads((directory / INDEX_NAME).read_text())["weight_map"] | changes
    (directory / INDEX_NAME).write_text(json.dumps({"weight_map": {k: v for k, v in weight_map.items() if v}}))


def replace_with_dangling_symlink(path):
    path.unlink()
    path.symlink_to("../blobs/missing")


def assert_rejected(path, message):
    with pytest.raises(dsv4.CheckpointError, match=message):
        dsv4.Nvfp4Linear.from_checkpoint(path, LINEAR)
    with pytest.raises(dsv4.CheckpointError, match=message):
        dsv4.AttentionBlock.from_checkpoint(path, 0, max_positions=8)
    result = run_inspect(path)
    assert result.exit_code == 1 and re.search(message, result.output), result.output


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda d: (d / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda d: (d / THIRD).unlink(), f"{THIRD} is missing"),
        (lambda d: (d / THIRD).write_bytes((d / THIRD).read_bytes()[:-1]), f"{THIRD} is truncated"),
        (lambda d: (d / THIRD).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda d: replace_with_dangling_symlink(d / THIRD), "dangling symlink to ../blobs/missing"),
        (lambda d: save_file(make_unit_layer("other") | {BIAS: torch.ones(64)}, d / THIRD), f"{BIAS} is in both"),
        (lambda d: shutil.copy(d / FIRST, d / "model.safetensors"), r"model\.safetensors"),
        (lambda d: save_file(make_unit_layer("stale"), d / get_shard_name(4, 4)), "-of-00004"),
    ],
)
def test_a_faulty_shard_is_rejected(directory, has_index, corrupt, message):
    if not has_index:
        (directory / INDEX_NAME).unlink()
    assert dsv4.Nvfp4Linear.from_checkpoint(directory, LINEAR).bias.unique().tolist() == [3]
    corrupt(directory)
    assert_rejected(directory, message)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda d: update_index(d, {"other.bias": THIRD}), r"lists other\.bias in .*which lacks it"),
        (lambda d: update_index(d, {"other.weight": None}), r"holds other\.weight, which .* omits"),
        (lambda d: update_index(d, {BIAS: None}), f"holds {BIAS}, but the index omits"),
        (lambda d: update_index(d, {BIAS: None}) or (d / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda d: update_index(d, {BIAS: "../model.safetensors"}), "outside its directory"),
        (lambda d: replace_with_dangling_symlink(d / INDEX_NAME), "dangling symlink"),
        (lambda d: (d / INDEX_NAME).write_text('{"weight_map": {}}'), 'no "weight_map"'),
    ],
)
def test_a_faulty_index_is_rejected(directory, corrupt, message):
    corrupt(directory)
    assert_rejected(directory, message)


def test_a_tensor_parallel_rank_file_is_rejected(tmp_path):
    save_file(make_attention_layer(), path := tmp_path / "model0-mp1.safetensors")
    assert dsv4.AttentionBlock.from_checkpoint(tmp_path, 0, max_positions=8).heads == 1
    path = path.rename(tmp_path / "model0-mp4.safetensors")
    assert_rejected(tmp_path, "rank 0 of 4")
    assert_rejected(path, "rank 0 of 4")


@pytest.mark.parametrize("has_index", [True, False])
def test_one_shard_gives_only_the_layers_that_it_holds_completely(directory, has_index):
    (directory / (SECOND if has_index else INDEX_NAME)).unlink()
    assert dsv4.Nvfp4Linear.from_checkpoint(directory / THIRD, "other").out_features == 48
    assert "one shard of several" in run_inspect(directory / THIRD).output
    assert_rejected(directory / FIRST, f"lacks {BIAS}, which belongs to .*{SECOND}")


def test_shards_may_be_numbered_from_zero(directory):
    (directory / INDEX_NAME).unlink()
    (directory / THIRD).rename(directory / get_shard_name(0, 3))
    assert run_inspect(directory).exit_code == 0


def test_an_unrelated_file_is_ignored_and_reported(directory):
    save_file(make_unit_layer("draft"), directory / "draft.safetensors")
    result = run_inspect(directory)
    assert result.exit_code == 0 and "suspect: draft.safetensors: the index omits" in result.output


def test_the_index_path_ignores_stale_files(directory):
    save_file({BIAS: torch.zeros(64)}, directory / "model.safetensors")
    assert dsv4.Nvfp4Linear.from_checkpoint(directory / INDEX_NAME, LINEAR).bias.unique().tolist() == [3]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda d: (d / THIRD).unlink(), "is missing"),
        (lambda d: (d / "config.json").symlink_to("missing"), "dangling symlink"),
        (lambda d: (d / "config.json").write_text('{"model_type": "deepseek_v41"}'), "model_type"),
    ],
)
def test_bisect_rejects_a_faulty_checkpoint(directory, corrupt, message):
    corrupt(directory)
    result = CliRunner().invoke(app, ["bisect", "--checkpoint", str(directory)])
    assert result.exit_code == 125 and message in result.output, result.output
