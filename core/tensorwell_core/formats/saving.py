"""Saving to the caller's disk, in the format of the suffix."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import BinaryIO

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints, npy, npz, safetensors
from tensorwell_core.formats.contents import Contents, Notes
from tensorwell_core.formats.paths import check_path, mode_of, naming, replacing
from tensorwell_core.formats.reading import exactly
from tensorwell_core.sizes import parse_size
from tensorwell_core.stream import Chunk, Stream

SHARD_BYTES = 5 * 10**9


def save_file(
    path: str | os.PathLike[str], contents: Contents, key: str, shard_size: int | str = SHARD_BYTES
) -> None:
    """Replace the file whole or not at all. A single tensor goes into a container under `key`.

    The path of an index asks for a checkpoint in shards of up to `shard_size`.
    """
    path = check_path(path)
    data, notes = contents
    members = {key: data} if isinstance(data, Stream) else data
    with naming(path):
        if (other := checkpoints.preferred_to(path.name)) and path.with_name(other).exists():
            raise InvalidArgument(
                f"whoever loads this folder would take {other} instead: remove that first"
            )
        if checkpoints.is_index(path.name) and not checkpoints.is_torch(path.name):
            _save_shards(path, members, notes, parse_size(shard_size))
            return
        write = _writer(path.suffix.lower(), data, members, notes)
        with replacing(path, mode_of(path)) as file:
            write(file)


def _save_shards(index: Path, members: Mapping[str, Stream], notes: Notes, nbytes: int) -> None:
    """The shards get new names, so that replacing the index replaces all of them at once."""
    shards = checkpoints.split(index.name, members, nbytes)
    writers = {name: _writer(".safetensors", shard, shard, notes) for name, shard in shards.items()}
    replaced = checkpoints.shards_of(index)
    mode = _narrowest_mode([index.parent / name for name in replaced] or [index])
    try:
        for name, write in writers.items():
            with replacing(index.with_name(name), mode) as file:
                write(file)
        with replacing(index, mode_of(index)) as file:
            file.write(checkpoints.index_of(shards, notes))
    finally:
        for name in {*replaced, *shards} - checkpoints.shards_of(index):
            if checkpoints.is_own_shard(name, index.name):  # any others are the user's
                index.with_name(name).unlink(missing_ok=True)


def _narrowest_mode(paths: list[Path]) -> int | None:
    modes = [mode for mode in map(mode_of, paths) if mode is not None]
    return reduce(operator.and_, modes) if modes else None


def _writer(
    suffix: str, data: Stream | Mapping[str, Stream], members: Mapping[str, Stream], notes: Notes
) -> Callable[[BinaryIO], None]:
    """What cannot be written is refused before any file is made."""
    if suffix == ".npz":
        return partial(npz.write, members=members, notes=notes)
    if suffix == ".safetensors":
        _, chunks = safetensors.write(members, notes, extended=False)
    elif suffix != ".npy":
        raise InvalidArgument(
            "the suffix must be .safetensors, .safetensors.index.json, .npy or .npz"
        )
    elif isinstance(data, Stream):
        chunks = _npy_chunks(npy.header(data.layout.dtype, data.layout.shape, notes), data)
    else:
        raise InvalidArgument(".npy holds one tensor: save a group as .safetensors or .npz")
    return lambda file: file.writelines(chunks)


def _npy_chunks(header: bytes, stream: Stream) -> Iterator[Chunk]:
    yield header
    yield from exactly(stream.chunks(), stream.layout.nbytes, "the tensor's data")
