"""Opening the caller's files, by their suffix or else by their first bytes."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints, npy, npz, safetensors
from tensorwell_core.formats.contents import Contents
from tensorwell_core.formats.paths import check_path, naming
from tensorwell_core.formats.sources import File, Pipe, Source

Format: TypeAlias = Literal["npy", "npz", "safetensors"]

_SUFFIXES: dict[str, Format] = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors"}
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[Contents]:
    """A tensor for `.npy`; a group for `.npz`, safetensors or the index of their shards.

    Headers and lengths are checked on entry. Until exit, the streams of a regular file can be read
    again and in any order, and show the files that were opened even if others have replaced them.
    """
    path = check_path(path)

    def open_shard(name: str) -> Contents:
        with naming(name):
            return read(open_source(path.parent / name, opened), "safetensors")

    with ExitStack() as opened:
        with naming(path):
            source = open_source(path, opened)
            if checkpoints.is_index(path.name):
                contents = checkpoints.read_index(source.read, open_shard)
            else:
                contents = read(source, format_of(source, path))
        yield contents


def open_source(path: Path, opened: ExitStack) -> Source:
    file = opened.enter_context(path.open("rb"))
    is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    source = File(file) if is_regular else Pipe(file, str(path))
    if source.opening.startswith(_LFS_POINTER):
        raise InvalidArgument("this is a Git LFS pointer, not the data: run `git lfs pull`")
    return source


def format_of(source: Source, path: Path | None) -> Format | None:
    if path and path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if source.opening.startswith(npy.MAGIC):
        return "npy"
    if source.opening[6:9] == b"\0\0{":  # the end of the header's length, and its first character
        return "safetensors"
    return "npz" if source.opening.startswith(b"PK") else None


def read(source: Source, format: Format | None) -> Contents:
    if format == "npy":
        array = npy.read_header(source.read)
        source.expect(array.layout.nbytes)
        stored = source.stream(array.layout, 0)
        return Contents(npy.stream(array, stored.chunks, stored.read_at), array.notes)
    if format == "npz":
        return npz.read(source.seekable())
    if format == "safetensors":
        header = safetensors.read_header(source.read)
        source.expect(header.nbytes)
        return Contents(header.streams(source.stream), header.notes)
    if not source.opening:
        raise InvalidArgument("it is empty")
    raise InvalidArgument(
        "neither its suffix nor its first bytes are those of .safetensors, .npy or .npz; a torch "
        f"checkpoint needs one of the suffixes {', '.join(checkpoints.TORCH_SUFFIXES)}, and other "
        "pickles are never loaded"
    )
