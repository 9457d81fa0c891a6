"""Maps tensor names to shards, and checks that the shards and the index are complete and agree."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path

from dsv4.checkpoint.files import CheckpointError, list_tensor_names, parse_json_object, read_bytes

WeightMap = dict[str, Path]
"""The shard of each tensor."""

# A leading dot marks another program's metadata, such as macOS's ._model.safetensors.
_SHARD_GLOB = "[!.]*.safetensors"
_INDEX_GLOB = f"{_SHARD_GLOB}.index.json"
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(?P<suffix>[-_]of[-_](?P<count>\d+)\.safetensors)")
_RANK_FILE = re.compile(r"(?P<rank>\d+)-mp(?P<world_size>\d+)\b")


@lru_cache(maxsize=1)
def _parse_index(index_path: Path, content: bytes) -> WeightMap:
    """Cached, because a large model's index lists hundreds of thousands of tensors. Do not modify the result."""
    file_names = parse_json_object(index_path, content).get("weight_map")
    if not (isinstance(file_names, dict) and file_names and all(isinstance(x, str) for x in file_names.values())):
        raise CheckpointError(f'{index_path} has no "weight_map" from tensor names to file names')
    shards = {file_name: index_path.parent / file_name for file_name in set(file_names.values())}
    for file_name in shards:
        if Path(file_name).is_absolute() or ".." in Path(file_name).parts:
            raise CheckpointError(f"{index_path} names {file_name}, which is outside its directory")
    return {name: shards[file_name] for name, file_name in file_names.items()}


def _format_names(names: Collection[str]) -> str:
    return min(names) + f" and {len(names) - 1} more" * (len(names) > 1)


def _merge_weight_maps(weight_maps: Iterable[WeightMap]) -> WeightMap:
    merged: WeightMap = {}
    for weight_map in weight_maps:
        for name in sorted(weight_map.keys() & merged.keys()):
            if merged[name] != weight_map[name]:
                raise CheckpointError(f"{name} is in both {merged[name]} and {weight_map[name]}; remove the stale file")
        merged |= weight_map
    return merged


def _check_not_rank_file(shard: Path) -> None:
    if (match := _RANK_FILE.search(shard.name)) and int(match["world_size"]) > 1:
        raise CheckpointError(
            f"{shard} holds only the slices of tensor-parallel rank {match['rank']} of {match['world_size']}; "
            "load the unsplit checkpoint, for an AttentionBlock with rank= and world_size="
        )


def _check_shard_numbers(shards: Iterable[Path]) -> None:
    """Names such as model-00001-of-00004 require the whole series, numbered from 1 or from 0."""
    series: dict[tuple[Path, str, str, int], dict[int, str]] = defaultdict(dict)
    for shard in shards:
        if match := _NUMBERED_SHARD.fullmatch(shard.name):
            key = shard.parent, match["stem"], match["suffix"], int(match["count"])
            series[key][int(match["number"])] = match["number"]
    for (directory, stem, suffix, shard_count), numbers in series.items():
        first_number = 0 if 0 in numbers else 1
        missing_number = next(number for number in count(first_number) if number not in numbers)
        if missing_number < first_number + shard_count:
            file_name = f"{stem}{missing_number:0{len(numbers[min(numbers)])}}{suffix}"
            raise CheckpointError(
                f"{directory / file_name} is missing: found {len(numbers)} of the {shard_count} shards of that series"
            )


def read_shard(shard: Path) -> WeightMap:
    _check_not_rank_file(shard)
    return dict.fromkeys(list_tensor_names(shard), shard)


def read_index(index_path: Path) -> WeightMap:
    """Return the index's weight map, after comparing it with the header of every shard that it names."""
    weight_map = _parse_index(index_path, read_bytes(index_path))
    names_by_shard = defaultdict(set)
    for name, shard in weight_map.items():
        names_by_shard[shard].add(name)
    for shard, expected_names in sorted(names_by_shard.items()):
        try:
            stored_names = read_shard(shard).keys()
        except CheckpointError as error:
            raise CheckpointError(f"cannot read {_format_names(expected_names)}: {error}") from error
        if missing := expected_names - stored_names:
            raise CheckpointError(f"{index_path} lists {_format_names(missing)} in {shard}, which lacks it")
        if duplicates := (stored_names - expected_names) & weight_map.keys():
            raise CheckpointError(f"{min(duplicates)} is in both {weight_map[min(duplicates)]} and {shard}")
        if unlisted := stored_names - expected_names:
            raise CheckpointError(f"{shard} holds {_format_names(unlisted)}, which {index_path} omits")
    return dict(weight_map)


def _check_unindexed_file(path: Path, weight_map: WeightMap) -> None:
    """A file that the index omits must be unrelated to the model: no numbered shard, and no tensor of its modules."""
    modules = {name.rpartition(".")[0] or name for name in weight_map}
    names = [name for name in list_tensor_names(path) if (name.rpartition(".")[0] or name) in modules]
    if names or _NUMBERED_SHARD.fullmatch(path.name):
        raise CheckpointError(
            f"{path} {f'holds {_format_names(names)}' if names else 'is a numbered shard'}, but the index omits "
            "that file; remove it if it is stale, or pass the index file's path to ignore it"
        )


def read_directory(directory: Path) -> tuple[WeightMap, list[Path]]:
    """Return the weight map of the complete checkpoint in `directory`, and the unrelated files that its index omits."""
    index_paths, shards = (sorted(directory.glob(pattern)) for pattern in (_INDEX_GLOB, _SHARD_GLOB))
    if not index_paths:
        if not shards:
            raise CheckpointError(f"{directory} holds no .safetensors file")
        _check_shard_numbers(shards)
        return _merge_weight_maps(map(read_shard, shards)), []
    weight_map = _merge_weight_maps(map(read_index, index_paths))
    indexed_shards = set(weight_map.values())
    unindexed_files = [shard for shard in shards if shard not in indexed_shards]
    for path in unindexed_files:
        _check_unindexed_file(path, weight_map)
    _check_shard_numbers(indexed_shards)
    return weight_map, unindexed_files


def is_numbered_shard(path: Path) -> bool:
    """Whether the name of `path` makes it one of several shards."""
    return bool((match := _NUMBERED_SHARD.fullmatch(path.name)) and int(match["count"]) > 1)


def find_sibling_tensors(shard: Path) -> WeightMap:
    """Return the tensors of the checkpoint that `shard` is a part of, as far as the files beside it are readable.

    Unreadable siblings do not raise: a caller who names one shard may not have downloaded the others.
    """
    weight_map: WeightMap = {}
    if match := _NUMBERED_SHARD.fullmatch(shard.name):
        for path in shard.parent.glob(f"[!.]*{match['suffix']}"):
            with suppress(CheckpointError):
                weight_map |= read_shard(path)
    for index_path in shard.parent.glob(_INDEX_GLOB):
        with suppress(CheckpointError):
            if shard in (indexed := _parse_index(index_path, read_bytes(index_path))).values():
                weight_map |= indexed
    return weight_map
