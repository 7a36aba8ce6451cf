"""Checkpoints as Hugging Face lays them out: a directory, and an index that names the shards."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import BinaryIO

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats.reading import check_member_count, json_object, text_mapping
from tensorwell_core.formats.safetensors import dropped_aliases, find_ties
from tensorwell_core.limits import MAX_SAFETENSORS_HEADER_BYTES
from tensorwell_core.stream import Stream

INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".bin.index.json")


def find(directory: Path) -> Path:
    """The directory's one index, or else its one safetensors file."""
    names = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    for suffix in (INDEX_SUFFIX, ".safetensors"):
        found = [name for name in names if name.lower().endswith(suffix)]
        if len(found) > 1:
            raise InvalidArgument(f"it holds several *{suffix} files, so name one: {quote(found)}")
        if found and re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", found[0], re.IGNORECASE):
            raise InvalidArgument(f"it holds the shard {found[0]}, but no *{INDEX_SUFFIX}")
        if found:
            return directory / found[0]
    if pickles := [name for name in names if name.lower().endswith(PICKLE_SUFFIXES)]:
        raise InvalidArgument(
            f"it holds no .safetensors file, and pickles are never loaded: {quote(pickles)}"
        )
    raise InvalidArgument(f"it holds no .safetensors file and no *{INDEX_SUFFIX}")


def read_index(file: BinaryIO, open_shard: Callable[[str], dict[str, Stream]]) -> dict[str, Stream]:
    """The tensors that the index lists, and the aliases that it or the shards record for them."""
    text = file.read(MAX_SAFETENSORS_HEADER_BYTES + 1)
    if len(text) > MAX_SAFETENSORS_HEADER_BYTES:
        raise InvalidArgument(
            f"the index is past the limit of {MAX_SAFETENSORS_HEADER_BYTES} bytes"
        )
    index = json_object(text, "the index")
    weight_map = text_mapping(index.get("weight_map"), "the index's weight_map")
    check_member_count(len(weight_map))
    shards = {name: open_shard(_inside(name)) for name in dict.fromkeys(weight_map.values())}

    members = {}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise InvalidArgument(f"the index puts {quote(key)} in {quote(name)}, which lacks it")
        members[key] = shards[name][key]
    listed = set(members.values())
    for shard in shards.values():
        members |= {key: shard[key] for key in shard if key not in members and shard[key] in listed}
    if isinstance(metadata := index.get("metadata"), dict):
        ties = dropped_aliases(metadata, members)
        members |= {alias: members[key] for alias, key in ties.items()}
    return members


def split(
    index_name: str, members: Mapping[str, Stream], shard_bytes: int
) -> dict[str, dict[str, Stream]]:
    """Members by the name of their shard. Ties stay together, and no tensor is cut."""
    shards: list[dict[str, Stream]] = []
    homes: dict[Stream, dict[str, Stream]] = {}
    room = 0
    for key, member in members.items():
        if member not in homes:
            if not shards or member.layout.nbytes > room:
                shards.append({})
                room = shard_bytes
            homes[member], room = shards[-1], room - member.layout.nbytes
        homes[member][key] = member
    stem = f"{index_name[: -len(INDEX_SUFFIX)]}-{os.urandom(4).hex()}"
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def index_of(shards: Mapping[str, Mapping[str, Stream]]) -> bytes:
    weight_map: dict[str, str] = {}
    total = 0
    for name, shard in shards.items():
        ties = find_ties(shard)
        weight_map |= {key: name for key in shard if key not in ties}
        total += sum(member.layout.nbytes for member in set(shard.values()))
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode()


def own_shards(index: Path) -> set[str]:
    """Those of its shards that `split` named. Any others are the user's, and never removed."""
    try:
        document = json_object(index.read_bytes(), "the index")
        names = text_mapping(document.get("weight_map"), "its weight_map").values()
    except (FileNotFoundError, InvalidArgument):
        return set()
    stem = re.escape(index.name[: -len(INDEX_SUFFIX)])
    ours = re.compile(stem + r"-[0-9a-f]{8}-\d+-of-\d+\.safetensors")
    return set(filter(ours.fullmatch, names))


def _inside(name: str) -> str:
    """Judged by the name alone: a snapshot's shards are symlinks that lead out of it."""
    path = PurePath(name)
    if not path.parts or path.anchor or ".." in path.parts or not name.isprintable():
        raise InvalidArgument(f"the shard {quote(name)} is not a file in the index's directory")
    return name
