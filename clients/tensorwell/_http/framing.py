"""Where an HTTP/1.1 message's head and body end, for the client and the service alike.

httptools checks the syntax. It sees each head by itself, so that one that repeats is parsed only
once, and never a body with a length, which can so go straight from the socket to its place.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from tensorwell_core.limits import MAX_HEAD_BYTES, KiB

Parser = TypeVar("Parser", HttpRequestParser, HttpResponseParser)

END_OF_HEAD = b"\r\n\r\n"
REMEMBERED_HEAD_BYTES = KiB


class TooLongError(HttpParserError):
    """A head, or what stands between two chunks."""


def split_head(
    kind: type[Parser], data: bytes, receive: Callable[[], bytes]
) -> tuple[bytes, bytes]:
    """The head that `data` begins, and what has come after it. Bad bytes are refused at once."""
    parser, piece = None, data
    while True:
        head, is_whole, rest = data.partition(END_OF_HEAD)
        if len(head) > MAX_HEAD_BYTES:
            raise TooLongError
        if is_whole:
            return head, rest
        parser = parser or kind(None)
        parser.feed_data(piece)
        piece = receive()
        data += piece


class Fields(Generic[Parser]):
    """What the parser finds in a head. Names are in lower case."""

    url = b""

    def __init__(self, kind: type[Parser], head: bytes) -> None:
        self.items: list[tuple[bytes, bytes]] = []
        self._parser: Parser = kind(self)
        with suppress(HttpParserUpgrade):  # `curl --http2` and Java offer one
            self._parser.feed_data(head + END_OF_HEAD)
        del self._parser  # they refer to each other

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.items.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.version, self.keep_alive = parser.get_http_version(), parser.should_keep_alive()
        if isinstance(parser, HttpRequestParser):
            self.method = parser.get_method().decode()
        else:
            self.status = parser.get_status_code()


class Chunks:
    """One chunked body. Its trailers are passed over."""

    is_complete = False
    _framing_bytes = 0

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = HttpRequestParser(self)
        self._parser.feed_data(b"PUT / HTTP/1.1\r\ntransfer-encoding: chunked" + END_OF_HEAD)

    def decode(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's bytes in `data`, and what follows its end."""
        start, view = 0, memoryview(data)
        while start < len(data) and not self.is_complete:
            # The parser does not say where a body ends, but that is after an empty line, which
            # may have begun in the data before.
            if start < 2:
                end = start + 1
            else:
                found = data.find(b"\n\r\n", start - 2)
                end = len(data) if found < 0 else found + 3
            self._parser.feed_data(view[start:end])
            start = end
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._framing_bytes = 0 if body else self._framing_bytes + start
        if self._framing_bytes > MAX_HEAD_BYTES:
            raise TooLongError
        return body, data[start:]

    def on_message_complete(self) -> None:
        self.is_complete = True
