"""A blob is the bytes of one version of a tensor or group."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_128

from tensorwell_core import dtypes
from tensorwell_core.blueprint import Painter
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MiB
from tensorwell_core.stream import Chunk, Stream

# A piece that has just arrived is still in the cache when it is hashed.
_PIECE_BYTES = MiB // 2


class Blob(NamedTuple):
    id: int
    size: int
    digest: str | None = None
    """Unknown until its bytes have first gone by."""

    @property
    def layout(self) -> Layout:
        return contiguous(dtypes.UINT8, (self.size,))

    @staticmethod
    def decode(value: str | None) -> "Blob | None":
        """None while its put is under way."""
        return Blob(*json.loads(value)) if value and value.startswith("[") else None

    def encode(self) -> str:
        return json.dumps(self)


class Corrupt(Unavailable):
    """A blob's bytes are not those that were put."""


class Verifier:
    """Passes a blob's bytes through, and raises at their end unless they are right."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        hasher, size = xxh3_128(), 0
        for chunk in chunks:
            size += len(chunk)
            if size > self.blob.size:
                break
            hasher.update(chunk)
            yield chunk
        if size != self.blob.size:
            got = "more" if size > self.blob.size else f"only {size}"
            raise InvalidArgument(f"expected {self.blob.size} bytes of data, but got {got}")
        if self.blob.digest not in (None, hasher.hexdigest()):
            raise Corrupt("a node's copy does not match its digest")
        self.blob = self.blob._replace(digest=hasher.hexdigest())

    def pouring(self, chunks: Iterable[Chunk]) -> Stream:
        return Stream(self.blob.layout, lambda: self(chunks))

    def receiving(self, read_into: Callable[[memoryview], None]) -> Painter:
        """From a socket, with no copy."""

        def pieces(memory: memoryview) -> Iterator[Chunk]:
            for start in range(0, len(memory), _PIECE_BYTES):
                read_into(piece := memory[start : start + _PIECE_BYTES])
                yield piece

        def paint(memory: Array, zeroed: bool) -> None:
            for _ in self(pieces(memory.data)):
                pass

        return paint
