"""A request's body, for the blocking code that consumes it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from tensorwell_core import arrays, fibers, wire
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats.reading import read_exactly
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MAX_JSON_BYTES, KiB, MiB
from tensorwell_core.operations.context import BRIEF_BYTES
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service.borrowed_socket import cut_off
from tensorwell_service.context import check_token_again
from tensorwell_service.exchange import Request
from tensorwell_service.pump import Pump

T = TypeVar("T")

# JSON that is any longer takes a while to parse, or asks for many steps.
_SHORT_JSON_BYTES = 8 * KiB
# Less than this is not worth a system call of its own.
_DIRECT_BYTES = 32 * KiB
# Arrays that are taken out of a large body stay in memory until the request ends.
_KEPT_ARRAY_BYTES, _KEPT_BYTES = 4 * KiB, 16 * MiB
_ANY_LENGTH = range(1 << 64)


class Body:
    """Read once, front to back."""

    position = _kept_bytes = 0
    _rest = memoryview(b"")
    _pump: Pump | None = None
    """Of a body that is consumed while it arrives."""
    _ended = False
    _expected = _ANY_LENGTH, ""

    def __init__(self, request: Request) -> None:
        self.length = request.head.plain_length
        self._request = request

    def feed(self, consume: Callable[[], T], json_bytes: int | None = None) -> T:
        """Run `consume`, and receive what it reads. `json_bytes` are what it parses, if not all.

        A small body is first received whole, and a large one is consumed on a thread.
        """
        request, length = self._request, self.length
        if length is None or length > BRIEF_BYTES:
            self._pump = Pump(request)
            return self._pump.feed(consume)
        data = request.take()
        while request.unreceived:
            request.wait_for_more()
            check_token_again(request)
            data += request.take()
        self._rest = memoryview(data)
        if (length if json_bytes is None else json_bytes) > _SHORT_JSON_BYTES:
            return fibers.off_loop(consume)
        return consume()

    def read(self, nbytes: int) -> bytes:
        """Fewer only at the end."""
        return b"".join(self._take(nbytes))

    def rest(self) -> Iterator[Chunk]:
        return self._take(_ANY_LENGTH.stop)

    def stream(self, layout: Layout, start: int) -> Stream:
        """Bytes that must come later than all that were read before. Those between are dropped."""

        def chunks() -> Iterator[Chunk]:
            self._skip_to(start, layout.nbytes)
            yield from self._take(layout.nbytes)

        def read_into(memory: memoryview) -> None:
            self._skip_to(start, layout.nbytes)
            self.read_into(memory)

        return Stream(layout, chunks, start, read_into)

    def data(self, layout: Layout, start: int) -> Array | Stream:
        """`stream`, or the array itself if it is small and its bytes are next."""
        nbytes = layout.nbytes
        if start != self.position or not nbytes or self.length is None:
            return self.stream(layout, start)
        if self._pump:
            if nbytes > _KEPT_ARRAY_BYTES or self._kept_bytes > _KEPT_BYTES:
                return self.stream(layout, start)
            self._kept_bytes += nbytes
        data = self._next_bytes(nbytes, "the attached data")
        return np.ndarray(layout.shape, layout.dtype.numpy, data)

    def at_hand(self, stream: Stream) -> Array | Stream:
        """A small body's stream as an array, for which the engine need not leave the loop."""
        if self._pump or not stream.layout.nbytes:
            return stream
        array = arrays.private(stream.layout)
        stream.pour(arrays.as_bytes(array))
        return array

    def read_into(self, memory: memoryview) -> None:
        """Fill it with the next bytes, which `expect` or the body's length has promised."""
        while memory:
            borrowed = None if self._rest or not self._pump else self._pump.borrowed
            if borrowed and borrowed.left and len(memory) > _DIRECT_BYTES:
                count = borrowed.read_into(memory)
            elif self._next():
                count = min(len(memory), len(self._rest))
                memory[:count], self._rest = self._rest[:count], self._rest[count:]
            else:
                self._check_end()
                raise cut_off()
            self.position += count
            memory = memory[count:]
        self._check_end()

    def expect(self, nbytes: int, what: str) -> None:
        """Refuse a body with more or fewer bytes left: at once, or if it is chunked, at its end."""
        self._expected = range(self.position, self.position + nbytes), what
        if self.length is None:
            self._check_end()
        elif self.length - self.position != nbytes:
            self._refuse_length(self.length - self.position)

    def json(self) -> dict[str, Any]:
        """All of it, whatever the content type says: curl's default is wrong."""
        return self.parse(dict)

    def parse(self, kind: type[T], nbytes: int | None = None) -> T:
        """The next `nbytes` of JSON, or all."""
        declared = self.length if nbytes is None else nbytes
        if declared is None:
            return wire.parse(self.read(MAX_JSON_BYTES + 1), kind)
        wire.check_json_length(declared)
        return wire.parse(self._next_bytes(declared, "the body's JSON"), kind)

    def _next_bytes(self, nbytes: int, what: str) -> bytes:
        if nbytes > len(self._rest) or (self._pump and nbytes == len(self._rest)):
            return read_exactly(self.read, nbytes, what)
        piece, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        self.position += nbytes
        return piece.tobytes()

    def _skip_to(self, start: int, nbytes: int) -> None:
        if nbytes and start != self.position:
            if start < self.position:
                raise InvalidArgument(
                    "attached arrays must be in the order of their use, each used once"
                )
            for _ in self._take(start - self.position):
                pass

    def _take(self, nbytes: int) -> Iterator[Chunk]:
        wanted = min(nbytes, self._expected[0].stop - self.position)
        while wanted and self._next():
            piece, self._rest = self._rest[:wanted], self._rest[wanted:]
            wanted -= len(piece)
            self.position += len(piece)
            yield piece
        self._check_end()

    def _check_end(self) -> None:
        expected, _ = self._expected
        if self.position == expected.stop and self._next():
            self._refuse_length("more")
        if self._ended and expected is not _ANY_LENGTH and self.position < expected.stop:
            self._refuse_length(self.position - expected.start)
        if self._pump:
            check_token_again(self._request)

    def _refuse_length(self, found: int | str) -> None:
        expected, what = self._expected
        raise InvalidArgument(
            f"the body's length is wrong: {what} takes {expected.stop - expected.start} bytes, "
            f"and the body has {found}"
        )

    def _next(self) -> bool:
        if not (self._rest or self._ended):
            self._rest = self._pump.next_piece() if self._pump else self._rest
            self._ended = not self._rest
        return bool(self._rest)
