"""Saving to the caller's disk, in the format of the suffix."""

import operator
import os
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import chain
from pathlib import Path

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints, npy, npz, safetensors
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.formats.paths import check_path, mode_of, naming, replacing
from tensorwell_core.formats.reading import exactly
from tensorwell_core.sizes import parse_size
from tensorwell_core.stream import Chunk, Stream

SHARD_BYTES = 5 * 10**9


def save_file(
    path: str | os.PathLike[str],
    contents: Contents,
    key: str,
    shard_size: int | str = SHARD_BYTES,
    *,
    extended: bool = False,
) -> None:
    """Replace the file whole or not at all. A single tensor goes into a container under `key`.

    The path of an index asks for a checkpoint in shards of up to `shard_size`. With `extended`,
    safetensors takes numbers for which it has no code, as bytes.
    """
    path = check_path(path)
    data, notes = contents
    members = {key: data} if isinstance(data, Stream) else data
    with naming(path):
        if (other := checkpoints.preferred_to(path.name)) and path.with_name(other).exists():
            raise InvalidArgument(
                f"whoever loads this folder would take {other} instead: remove that first"
            )
        suffix = path.suffix.lower()
        if checkpoints.is_index(path.name) and not checkpoints.is_torch(path.name):
            shards = checkpoints.split(path.name, members, parse_size(shard_size))
            _save_shards(path, shards, notes, extended)
        elif suffix == ".safetensors":
            _write(path, safetensors.write(members, notes, extended=extended)[1], mode_of(path))
        elif suffix == ".npz":
            with replacing(path, mode_of(path)) as file:
                npz.write(file, members, notes)
        elif suffix != ".npy":
            raise InvalidArgument(
                "the suffix must be .safetensors, .safetensors.index.json, .npy or .npz"
            )
        elif isinstance(data, Stream):
            header = npy.header(data.layout.dtype, data.layout.shape, notes)
            body = exactly(data.chunks(), data.layout.nbytes, "the tensor's data")
            _write(path, chain([header], body), mode_of(path))
        else:
            raise InvalidArgument(".npy holds one tensor: save a group as .safetensors or .npz")


def _write(path: Path, chunks: Iterable[Chunk], mode: int | None) -> None:
    with replacing(path, mode) as file:
        file.writelines(chunks)


def _save_shards(
    index: Path, shards: Mapping[str, Mapping[str, Stream]], notes: Notes, extended: bool
) -> None:
    """The shards have new names, so that replacing the index replaces all of them at once."""
    files = {
        name: safetensors.write(shard, notes, extended=extended) for name, shard in shards.items()
    }
    replaced = checkpoints.shards_of(index)
    mode = _narrowest_mode([index.parent / name for name in replaced] or [index])
    try:
        for name, (_, chunks) in files.items():
            _write(index.with_name(name), chunks, mode)
        _write(index, [checkpoints.index_of(shards, notes)], mode_of(index))
    finally:
        for name in {*replaced, *shards} - checkpoints.shards_of(index):
            if checkpoints.is_own_shard(name, index.name):  # any others are the user's
                index.with_name(name).unlink(missing_ok=True)


def _narrowest_mode(paths: list[Path]) -> int | None:
    modes = [mode for mode in map(mode_of, paths) if mode is not None]
    return reduce(operator.and_, modes) if modes else None
