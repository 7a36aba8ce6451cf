"""Where a file's bytes come from: a regular file, or a pipe, which cannot go back."""

import io
import os
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, cast

from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.formats.reading import CHUNK_BYTES, check_length
from tensorwell_core.layout import Layout
from tensorwell_core.stream import Chunk, Stream

_OPENING_BYTES = 32


class Source:
    """A header, which is `read`, and then data, of which `stream` gives parts."""

    opening: bytes
    """The first bytes, which tell the format. `read` still gives them."""

    def read(self, nbytes: int) -> bytes:
        raise NotImplementedError

    def expect(self, nbytes: int) -> None:
        """The header has ended, and exactly so many bytes must follow."""
        raise NotImplementedError

    def chunks(self, begin: int, nbytes: int) -> Iterator[Chunk]:
        raise NotImplementedError

    def seekable(self) -> BinaryIO:
        """All of it, for an archive, whose directory is at its end."""
        raise NotImplementedError

    def stream(self, layout: Layout, begin: int) -> Stream:
        return Stream(layout, partial(self.chunks, begin, layout.nbytes), begin)


class File(Source):
    """It is read, not mapped, so that truncating it cannot raise SIGBUS."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._start = 0
        self.opening = file.peek(_OPENING_BYTES)[:_OPENING_BYTES]

    def read(self, nbytes: int) -> bytes:
        return self._file.read(nbytes)

    def expect(self, nbytes: int) -> None:
        self._start = self._file.tell()
        check_length(self._file.seek(0, os.SEEK_END) - self._start, nbytes, "the file's data")

    def chunks(self, begin: int, nbytes: int) -> Iterator[Chunk]:
        for done in range(0, nbytes, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, nbytes - done)
            chunk = os.pread(self._file.fileno(), wanted, self._start + begin + done)
            if len(chunk) < wanted:
                raise self._cut_short()
            yield chunk

    def seekable(self) -> BinaryIO:
        return self._file

    def stream(self, layout: Layout, begin: int) -> Stream:
        """With no position, since a file can be read in any order."""
        chunks = partial(self.chunks, begin, layout.nbytes)
        return Stream(layout, chunks, read_at=partial(self._read_at, begin))

    def _read_at(self, begin: int, memory: memoryview, position: int) -> None:
        offset = self._start + begin + position
        if os.preadv(self._file.fileno(), [memory], offset) < len(memory):
            raise self._cut_short()

    def _cut_short(self) -> InvalidArgument:
        return InvalidArgument(f"{self._file.name} was cut short while it was being read")


class Pipe(Source):
    """Its data can be read once, and in order."""

    def __init__(self, file: BinaryIO, label: str) -> None:
        self._file = cast(io.BufferedIOBase, file)
        self._label = label
        self._position = self._length = 0
        self._unread = io.BytesIO()
        self.opening = self.read(_OPENING_BYTES)
        self._unread = io.BytesIO(self.opening)

    def read(self, nbytes: int) -> bytes:
        """One system call at a time: the file's own `read` can sleep through a Ctrl-C."""
        pieces = []
        while nbytes and (
            piece := self._unread.read(nbytes) or self._file.read1(min(nbytes, CHUNK_BYTES))
        ):
            pieces.append(piece)
            nbytes -= len(piece)
        return b"".join(pieces)

    def expect(self, nbytes: int) -> None:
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

    def seekable(self) -> BinaryIO:
        whole = io.BytesIO()
        whole.writelines(iter(partial(self.read, CHUNK_BYTES), b""))
        whole.seek(0)
        return whole

    def _check_end(self) -> None:
        if self._position == self._length and self.read(1):
            raise InvalidArgument(
                f"the data in {self._label} is too long: {self._length} bytes were expected"
            )
