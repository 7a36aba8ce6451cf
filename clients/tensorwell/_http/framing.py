"""Where an HTTP/1.1 message's head and body end, for the client and the service alike.

httptools sees each head by itself, so that one that repeats is parsed only once. It sees no body,
so that a large one can go straight from the socket to its place.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from tensorwell_core.limits import MAX_HEAD_BYTES, KiB

Parser = TypeVar("Parser", HttpRequestParser, HttpResponseParser)

END_OF_HEAD = b"\r\n\r\n"
REMEMBERED_HEAD_BYTES = KiB

# The lines of a chunked body, in RFC 9112, section 7.1.
_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})(;[\t -~\x80-\xff]*)?\r\n")
_END_OF_CHUNK = re.compile(rb"\r\n")
_TRAILER = re.compile(rb"([!-9;-~]+:[\t -~\x80-\xff]*)?\r\n")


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
    version = ""

    def __init__(self, kind: type[Parser], head: bytes) -> None:
        self.items: list[tuple[bytes, bytes]] = []
        self._parser: Parser = kind(self)
        with suppress(HttpParserUpgrade):  # `curl --http2` and Java offer one
            self._parser.feed_data(head + END_OF_HEAD)
        del self._parser  # they refer to each other
        if not self.version:  # as after the preface of HTTP/2
            raise HttpParserError("the head is of another protocol")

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
    """One chunked body, without its trailers. httptools would not say at which byte it ends."""

    is_complete = False
    _expected = _SIZE
    """What the next line must look like."""
    _left = _framing_bytes = 0
    _begun = b""
    """The start of a line."""

    def decode(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's bytes in `data`, and what follows its end."""
        data, self._begun = self._begun + data, b""
        pieces, position = [], 0
        while position < len(data) and not self.is_complete:
            if self._left:
                pieces.append(piece := data[position : position + self._left])
                self._left, self._framing_bytes = self._left - len(piece), 0
                position += len(piece)
            elif end := data.find(b"\n", position) + 1:
                self._take_line(data[position:end])
                position = end
            else:
                self._begun, position = data[position:], len(data)
            if self._framing_bytes + len(self._begun) > MAX_HEAD_BYTES:
                raise TooLongError
        return b"".join(pieces), data[position:]

    def _take_line(self, line: bytes) -> None:
        if not (match := self._expected.fullmatch(line)):
            raise HttpParserError("the body's chunks are malformed")
        self._framing_bytes += len(line)
        if self._expected is _SIZE:
            self._left = int(match[1], 16)
            self._expected = _END_OF_CHUNK if self._left else _TRAILER
        elif self._expected is _END_OF_CHUNK:
            self._expected = _SIZE
        else:
            self.is_complete = not match[1]
