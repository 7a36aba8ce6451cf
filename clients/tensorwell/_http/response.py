"""An HTTP/1.1 answer. A body with a length goes straight from the socket to where it is wanted."""

from collections import deque
from collections.abc import Callable, Iterator

import httptools

from tensorwell._http.sockets import Line, TransportError
from tensorwell_core import fibers
from tensorwell_core.limits import MAX_HEAD_BYTES, KiB, MiB
from tensorwell_core.stream import Chunk

_PARSED_BYTES = 64 * KiB
_CHUNK_BYTES = MiB
# Less than this is not worth a system call of its own.
_DIRECT_BYTES = 16 * KiB


class Response:
    """Its body is read once, front to back. Reaching the end closes it."""

    def __init__(self, line: Line, keep: Callable[[Line], None]) -> None:
        """`keep` gets the line, if that can carry another request."""
        self.status_code = 0
        self.headers: dict[str, str] = {}
        self._line: Line = line
        self._keep = keep
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._pieces: deque[Chunk] = deque()
        self._is_complete = False
        self._unreceived: int | None = None
        """Of a body with a length, which needs the parser no more."""
        parsed = 0
        while not self.status_code:
            if parsed > MAX_HEAD_BYTES:
                raise TransportError("the answer's head is too long")
            parsed += self._parse_more()
        if not self._is_complete and "content-length" in self.headers:
            self._unreceived = int(self.headers["content-length"]) - sum(map(len, self._pieces))

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def take(self, nbytes: int) -> Chunk:
        """The body's next bytes."""
        pieces = self._pieces
        if pieces and len(pieces[0]) >= nbytes:
            piece = memoryview(pieces.popleft())
            if len(piece) > nbytes:
                pieces.appendleft(piece[nbytes:])
            return piece[:nbytes]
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
            if self._unreceived and not self._pieces and len(memory) > _DIRECT_BYTES:
                count = self._receive_into(memory)
            elif piece := memoryview(self._next_piece(_PARSED_BYTES)):
                count = min(len(piece), len(memory))
                memory[:count] = piece[:count]
                if count < len(piece):
                    self._pieces.appendleft(piece[count:])
            else:
                raise TransportError("the answer is shorter than its data")
            memory = memory[count:]
        return None

    def finish(self) -> None:
        """After all that was expected has been read."""
        if self._is_complete and not self._pieces:
            self.close()
        elif self._next_piece(1):
            raise TransportError("the answer is longer than its data")

    def close(self) -> None:
        if self._parser:
            self._parser = None  # they refer to each other
            (self._keep if self._is_complete else Line.close)(self._line)

    def _next_piece(self, most: int) -> Chunk:
        """Empty at the end."""
        while not (self._pieces or self._is_complete):
            if self._unreceived is None:
                self._parse_more()
            else:
                rest = memory = memoryview(bytearray(min(self._unreceived, most)))
                while rest:
                    rest = rest[self._receive_into(rest) :]
                return memory
        if self._pieces:
            return self._pieces.popleft()
        self.close()
        return b""

    def _receive_into(self, memory: memoryview) -> int:
        left = self._unreceived or 0
        if not (count := self._line.receive_into(memory[:left])):
            raise TransportError("the connection closed before the answer's end")
        self._unreceived, self._is_complete = left - count, left == count
        return count

    def _parse_more(self) -> int:
        if self._parser is None:
            raise TransportError("the answer was closed before its end")
        data = self._line.receive(_PARSED_BYTES)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise TransportError(f"the answer is not valid HTTP: {error}") from error
        if not data:
            is_unframed = self.headers.keys().isdisjoint(("content-length", "transfer-encoding"))
            if not (self.status_code and is_unframed):
                raise TransportError("the connection closed before the answer's end")
            self._is_complete = True
        return len(data)

    # What the parser calls. Interim answers are passed over.

    def on_message_begin(self) -> None:
        if self.status_code:
            raise ValueError("one request got two answers")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status_code:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").rstrip()

    def on_headers_complete(self) -> None:
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status_code = status
            if not self._parser.should_keep_alive():
                self._keep = Line.close

    def on_body(self, body: bytes) -> None:
        if body:  # an empty piece would mean the end
            self._pieces.append(body)

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status_code)
