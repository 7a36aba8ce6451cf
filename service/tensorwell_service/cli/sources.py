"""What `put` and `load` read: files, and pipes, which have no suffix and cannot go back."""

import errno
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeAlias, cast

from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.formats import checkpoints, npy, safetensors
from tensorwell_core.formats.files import open_file
from tensorwell_core.formats.reading import CHUNK_BYTES, check_length
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MAX_JSON_BYTES
from tensorwell_core.rules import literals
from tensorwell_core.sizes import format_size
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service.cli.commands import Misuse

Contents: TypeAlias = Array | Stream | dict[str, Stream]

_SUFFIXES = (".npy", ".npz", ".safetensors", checkpoints.INDEX_SUFFIX, *checkpoints.PICKLE_SUFFIXES)
_OPENING_BYTES = 9  # in safetensors, the header's length and its first character


@contextmanager
def contents_of(path: str, raw: Layout | None, dtype: DType | None) -> Iterator[Contents]:
    """The path `-` is standard input. `raw` describes bare bytes, and `dtype` JSON's numbers."""
    if path == "-":
        if sys.stdin.isatty():
            raise Misuse("name a file, or pipe the data in")
        yield _recognise(cast(io.BufferedIOBase, sys.stdin.buffer), "standard input", raw, dtype)
        return
    file = Path(os.path.expanduser(path))
    if not path or not file.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    is_known = file.is_dir() or (file.is_file() and file.name.lower().endswith(_SUFFIXES))
    if is_known and raw is None:
        with open_file(file) as contents:
            yield contents
    else:
        with file.open("rb") as opened:
            yield _recognise(opened, path, raw, dtype)


def _recognise(
    file: io.BufferedIOBase, label: str, raw: Layout | None, dtype: DType | None
) -> Contents:
    pipe = _Pipe(file, label)
    if raw is not None:
        pipe.expect(raw.nbytes)
        return Stream(raw, partial(pipe.chunks, 0, raw.nbytes))
    if not pipe.opening:
        raise InvalidArgument(f"{label} is empty")
    if pipe.opening.startswith(npy.MAGIC):
        header = npy.read_header(pipe.read)
        pipe.expect(header.layout.nbytes)
        return npy.stream(header, partial(pipe.chunks, 0, header.layout.nbytes))
    if pipe.opening.endswith(b"\0\0{"):
        return _members(pipe)
    if pipe.opening.startswith(b"PK"):
        raise InvalidArgument(
            f"{label} is a zip archive: an .npz is read only from a file so named"
        )
    return _from_json(pipe, label, dtype)


def _members(pipe: "_Pipe") -> dict[str, Stream]:
    header = safetensors.read_header(pipe.read)
    pipe.expect(header.nbytes)
    streams = {
        id(entry): Stream(
            entry.layout, partial(pipe.chunks, entry.begin, entry.layout.nbytes), entry.begin
        )
        for entry in header.entries.values()
    }
    return {key: streams[id(entry)] for key, entry in header.entries.items()}


def _from_json(pipe: "_Pipe", label: str, dtype: DType | None) -> Array:
    others = ".npy, safetensors, or raw bytes with --shape and --dtype"
    text = pipe.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InvalidArgument(f"past {format_size(MAX_JSON_BYTES)}, {label} must be {others}")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{label} is not JSON ({error}), {others}") from None
    return literals.to_array(values, dtype)


class _Pipe:
    """A header, and then data that can be read once and in order."""

    def __init__(self, file: io.BufferedIOBase, label: str) -> None:
        self._file = file
        self._label = label
        self._position = self._length = 0
        self._unread = io.BytesIO()
        self.opening = self.read(_OPENING_BYTES)
        self._unread = io.BytesIO(self.opening)

    def read(self, nbytes: int) -> bytes:
        """One system call at a time: the file's own `read` can sleep through a Ctrl-C."""
        pieces = []
        while nbytes and (piece := self._unread.read(nbytes) or self._file.read1(nbytes)):
            pieces.append(piece)
            nbytes -= len(piece)
        return b"".join(pieces)

    def expect(self, nbytes: int) -> None:
        """The data begins here."""
        self._length = nbytes
        self._check_end()

    def chunks(self, begin: int, nbytes: int) -> Iterator[Chunk]:
        if nbytes and begin != self._position:
            raise Unavailable(f"the transfer broke off, and {self._label} cannot be read again")
        while nbytes and (wanted := min(CHUNK_BYTES, begin + nbytes - self._position)):
            chunk = self.read(wanted)
            self._position += len(chunk)
            if len(chunk) < wanted:
                check_length(self._position, self._length, f"the data in {self._label}")
            self._check_end()  # now, since a service stores the tensor once it has the last byte
            yield chunk

    def _check_end(self) -> None:
        if self._position == self._length and self.read(1):
            raise InvalidArgument(
                f"the data in {self._label} is too long: {self._length} bytes were expected"
            )
