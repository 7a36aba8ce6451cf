"""Checkpoints as Hugging Face lays them out: a folder, a config, and an index of the shards."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar, cast

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats import safetensors
from tensorwell_core.formats.contents import Contents, Notes, with_valid_keys
from tensorwell_core.formats.reading import Read, check_member_count, json_object, text_mapping
from tensorwell_core.limits import MAX_SAFETENSORS_HEADER_BYTES
from tensorwell_core.stream import Stream

T = TypeVar("T")

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

# A variant, such as fp16, stands after "index" or, from older Diffusers, before it.
_INDEX = re.compile(
    r"(?P<stem>.*)\.(?P<format>safetensors|bin)"
    r"(?P<early>\.[^.]+)?\.index(?P<late>\.[^.]+)?\.json",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+(\.[^.]+)?\.[a-z]+$", re.IGNORECASE)
# In the order in which Transformers, and then Diffusers, look for them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)


class Index(NamedTuple):
    weight_map: dict[str, str]
    """From keys to the names of their shards."""
    metadata: object

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.weight_map.values()))

    def members(self, shards: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
        for key, name in self.weight_map.items():
            if key not in shards[name]:
                raise InvalidArgument(
                    f"the index puts {quote(key)} in {quote(name)}, which lacks it"
                )
        return {key: shards[name][key] for key, name in self.weight_map.items()}


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def is_torch(name: str) -> bool:
    return _unsharded(name).lower().endswith(TORCH_SUFFIXES)


def find(folder: Path) -> Path:
    """The checkpoint that Transformers would take, or else the folder's only one."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if usual := [name for name in _USUAL_NAMES if name in names]:
        return folder / usual[0]
    for candidates in (
        [name for name in names if _unsharded(name).lower().endswith(".safetensors")],
        [name for name in names if is_torch(name)],
    ):
        if found := _choose(candidates):
            return folder / found
    raise InvalidArgument("it holds no .safetensors file, no torch checkpoint and no index")


def _choose(names: list[str]) -> str | None:
    whole = [name for name in names if is_index(name) or not _SHARD.search(name)]
    if names and not whole:
        raise InvalidArgument(f"it holds the shard {names[0]}, but no index of the shards")
    whole = [name for name in whole if preferred_to(name) not in whole]
    # Shards may be called anything, so an index counts for more than the files beside it.
    found = [name for name in whole if is_index(name)] or whole
    unsharded = set(map(_unsharded, whole))
    found = [name for name in found if _without_variant(name) not in unsharded]
    found = found or [name for name in whole if _without_variant(name) is None]
    if len(found) > 1:
        raise InvalidArgument(f"it holds several checkpoints, so name one: {quote(found)}")
    return found[0] if found else None


def preferred_to(name: str) -> str | None:
    """Of an index and the single file of the same name, readers of a folder take only one."""
    takes_index = name.startswith("diffusion_pytorch_model.")
    if is_index(name):
        return None if takes_index else _unsharded(name)
    if takes_index and name.endswith(".safetensors"):
        stem, *variant, _ = name.split(".")
        return ".".join([stem, "safetensors", "index", *variant, "json"])
    return None


def _unsharded(name: str) -> str:
    """`model.fp16.safetensors` for `model.safetensors.index.fp16.json`."""
    if index := _INDEX.fullmatch(name):
        return f"{index['stem']}{index['early'] or index['late'] or ''}.{index['format']}"
    return name


def _without_variant(name: str) -> str | None:
    path = PurePath(_unsharded(name))
    return PurePath(path.stem).stem + path.suffix if "." in path.stem else None


def read_config(folder: Path) -> dict[str, Any]:
    """As attributes. JSON has no infinity, which some configs hold, so that becomes text."""
    try:
        text = (folder / "config.json").read_bytes()
    except FileNotFoundError:
        return {}
    try:
        return {"config": json.loads(text, parse_constant=lambda word: str(float(word)))}
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"config.json is not valid JSON ({error}); to do without it, name the weights' file"
        ) from None


def parse_index(read: Read) -> Index:
    text = read(MAX_SAFETENSORS_HEADER_BYTES + 1)
    if len(text) > MAX_SAFETENSORS_HEADER_BYTES:
        raise InvalidArgument(
            f"the index is past the limit of {MAX_SAFETENSORS_HEADER_BYTES} bytes"
        )
    document = json_object(text.removeprefix(b"\xef\xbb\xbf"), "the index")
    weight_map = text_mapping(document.get("weight_map"), "the index's weight_map")
    check_member_count(len(weight_map))
    index = Index(with_valid_keys(weight_map), document.get("metadata"))
    for name in index.shards:
        # Judged by the name alone: a snapshot's shards are symlinks that lead out of it.
        path = PurePath(name)
        if not path.parts or path.anchor or ".." in path.parts or not name.isprintable():
            raise InvalidArgument(f"the shard {quote(name)} is not a file in the index's directory")
    return index


def read_index(read: Read, open_shard: Callable[[str], Contents]) -> Contents:
    """The tensors that the index lists, with the ties and the notes that their shards record."""
    index = parse_index(read)
    opened = {name: open_shard(name) for name in index.shards}
    shards = {name: cast("Mapping[str, Stream]", shard.data) for name, shard in opened.items()}
    members = index.members(shards)
    listed = set(members.values())
    for shard in shards.values():
        members |= {key: shard[key] for key in shard if key not in members and shard[key] in listed}
    if not shards and isinstance(index.metadata, dict) and "tensorwell" in index.metadata:
        metadata = text_mapping(index.metadata["tensorwell"], "the index's notes")
        return Contents(members, safetensors.notes_in(metadata))
    notes = [shard.notes for shard in opened.values()]
    attrs = {name: value for each in notes for name, value in each.attrs.items()}
    return Contents(members, Notes(attrs, notes[0].key if notes else None))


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
    stem = f"{_shard_stem(index_name)}-{os.urandom(4).hex()}"
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def index_of(shards: Mapping[str, Mapping[str, Stream]], notes: Notes) -> bytes:
    weight_map: dict[str, str] = {}
    total = 0
    for name, shard in shards.items():
        ties = safetensors.find_ties(shard)
        weight_map |= {key: name for key in shard if key not in ties}
        total += sum(member.layout.nbytes for member in set(shard.values()))
    metadata: dict[str, object] = {"total_size": total}
    if not shards:  # which would have held them
        metadata["tensorwell"] = safetensors.metadata_of(notes)
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2).encode()


def shards_of(index: Path) -> set[str]:
    """Those that it lists now, if it is there and can be read."""
    try:
        with index.open("rb") as file:
            return set(parse_index(file.read).shards)
    except (FileNotFoundError, InvalidArgument):
        return set()


def is_own_shard(name: str, index_name: str) -> bool:
    """Whether `split` named it."""
    pattern = re.escape(_shard_stem(index_name)) + r"-[0-9a-f]{8}-\d+-of-\d+\.safetensors"
    return re.fullmatch(pattern, name) is not None


def _shard_stem(index_name: str) -> str:
    return _unsharded(index_name)[: -len(".safetensors")]
