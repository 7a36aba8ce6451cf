"""An HTTP/1.1 answer. A body with a length goes straight from the socket to where it is wanted."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from httptools import HttpParserError, HttpResponseParser

from tensorwell._http.framing import REMEMBERED_HEAD_BYTES, Chunks, Fields, TooLongError, split_head
from tensorwell._http.sockets import Line, TransportError
from tensorwell_core import fibers
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.stream import Chunk

_PARSED_BYTES = 64 * KiB
_CHUNK_BYTES = MiB
# Less than this is not worth a system call of its own.
_DIRECT_BYTES = 16 * KiB
_MOST_HEADS = 100
_BODILESS = (204, 304)


class _Head(NamedTuple):
    status: int
    headers: Mapping[str, str]
    length: int | None
    keep_alive: bool


class Response:
    """Its body is read once, front to back. Reaching the end closes it."""

    _chunks: Chunks | None = None
    _is_closed = False

    def __init__(self, line: Line, keep: Callable[[Line], None]) -> None:
        """`keep` gets the line, if that can carry another request."""
        self._line = line
        try:
            head, data = self._receive_head()
        except (HttpParserError, ValueError) as error:
            raise _malformed(error) from error
        self.status_code, self.headers, self._unreceived, keep_alive = head
        self._keep = keep if keep_alive else Line.close
        if self._unreceived is None and "transfer-encoding" in self.headers:
            self._chunks = Chunks()
        self._rest: Chunk = self._body_in(data)
        """Of the body, what has been received and not read."""

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def take(self, nbytes: int) -> Chunk:
        """The body's next bytes."""
        if nbytes <= len(rest := memoryview(self._rest)):
            self._rest = rest[nbytes:]
            return rest[:nbytes]
        memory = memoryview(bytearray(nbytes))
        self.read_into(memory)
        return memory

    def chunks(self) -> Iterator[Chunk]:
        while piece := self._next_piece(_CHUNK_BYTES):
            yield piece

    def read_into(self, memory: memoryview) -> None:
        """Fill it with the body's next bytes."""
        if len(memory) > _CHUNK_BYTES and fibers.is_awaited():
            return fibers.off_loop(lambda: self.read_into(memory))
        while memory:
            if self._unreceived and not self._rest and len(memory) > _DIRECT_BYTES:
                count = self._receive_into(memory)
            elif piece := memoryview(self._next_piece(_PARSED_BYTES)):
                count = min(len(piece), len(memory))
                memory[:count], self._rest = piece[:count], piece[count:]
            else:
                raise TransportError("the answer is shorter than its data")
            memory = memory[count:]
        return None

    def finish(self) -> None:
        """After all that was expected has been read."""
        if self._next_piece(1):
            raise TransportError("the answer is longer than its data")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            (self._keep if self._unreceived == 0 else Line.close)(self._line)

    def _receive_head(self) -> tuple[_Head, bytes]:
        """And what has come after it. Interim answers are passed over."""
        data = b""
        for _ in range(_MOST_HEADS):
            text, data = split_head(HttpResponseParser, data or self._receive(), self._receive)
            # The service's id for the request is last, and mostly all that differs from before.
            before, _, request_id = text.rpartition(b"\r\nx-request-id: ")
            repeats = request_id.isalnum() and 0 < len(before) <= REMEMBERED_HEAD_BYTES
            head = _remembered(before) if repeats else _parse(text)
            if head.status >= 200:
                return head, data
        raise TooLongError

    def _next_piece(self, most: int) -> Chunk:
        """Empty at the end."""
        piece, self._rest = self._rest, b""
        while not piece and self._unreceived != 0:
            if self._is_closed:
                raise TransportError("the answer was closed before its end")
            if self._unreceived:
                piece = rest = memoryview(bytearray(min(self._unreceived, most)))
                while rest:
                    rest = rest[self._receive_into(rest) :]
            elif self._chunks:
                piece = self._body_in(self._receive())
            elif not (piece := self._line.receive(_PARSED_BYTES)):  # it ends with its connection
                self._unreceived = 0
        if not piece:
            self.close()
        return piece

    def _body_in(self, data: bytes) -> bytes:
        has_more = False
        if self._chunks:
            try:
                data, after = self._chunks.decode(data)
            except HttpParserError as error:
                raise _malformed(error) from error
            self._unreceived, has_more = 0 if self._chunks.is_complete else None, bool(after)
        elif self._unreceived is not None:
            self._unreceived -= len(data)
            has_more = self._unreceived < 0
        if has_more:
            raise _malformed(ValueError("one request got two answers"))
        return data

    def _receive(self) -> bytes:
        if not (data := self._line.receive(_PARSED_BYTES)):
            raise TransportError("the connection closed before the answer's end")
        return data

    def _receive_into(self, memory: memoryview) -> int:
        left = self._unreceived or 0
        if not (count := self._line.receive_into(memory[:left])):
            raise TransportError("the connection closed before the answer's end")
        self._unreceived = left - count
        return count


def _parse(text: bytes) -> _Head:
    found = Fields(HttpResponseParser, text)
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in found.items}
    length = int(headers["content-length"]) if "content-length" in headers else None
    return _Head(
        found.status, headers, 0 if found.status in _BODILESS else length, found.keep_alive
    )


_remembered = lru_cache(maxsize=64)(_parse)


def _malformed(error: Exception) -> TransportError:
    if isinstance(error, TooLongError):
        return TransportError("the answer's head is too long")
    return TransportError(f"the answer is not valid HTTP: {error}")
