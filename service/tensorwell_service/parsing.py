"""From a connection's bytes to its requests."""

from collections.abc import Callable
from urllib.parse import unquote, unquote_to_bytes

import httptools
import msgspec
from starlette.types import Scope

from tensorwell import protocol
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_HEAD_BYTES
from tensorwell_service.exchange import Exchange, Header


class RequestParser:
    in_head = False
    receiving: Exchange | None = None
    """The request whose body is under way."""

    _url = b""
    _unparsed = 0
    """Bytes since the parser last finished a head or gave a piece of a body."""

    def __init__(self, begin: Callable[[Scope, bool], Exchange]) -> None:
        """`begin(scope, keep_alive)` gets each request once its head is complete."""
        self._begin = begin
        self._headers: list[Header] = []
        self._start_over()

    def feed(self, data: bytes) -> None:
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            raise _invalid(error) from None
        if self._unparsed > MAX_HEAD_BYTES:
            raise _too_long()

    def skip_body(self) -> None:
        """Its rest has gone another way."""
        self.on_message_complete()
        self._start_over()

    def _start_over(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # Or a request with `Connection: close` would go unanswered if more bytes came with it.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _decline_upgrade(self, rest: bytes) -> None:
        """`curl --http2` and Java offer one. The parser then skips the body, so it starts over."""
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, version)]
        lines += [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        self._start_over()
        self.feed(b"\r\n".join([*lines, b"", rest]))

    # What httptools calls.

    def on_message_begin(self) -> None:
        self.in_head, self._url, self._headers = True, b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_head:  # trailers come after the token and the conditions were read
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, url, headers = self._parser, self._url, self._headers
        if len(url) + sum(map(len, map(b"".join, headers))) > MAX_HEAD_BYTES:
            raise _too_long()
        if (method := parser.get_method().decode()) == "CONNECT":
            raise InvalidArgument("this service is not a proxy")
        self._unparsed = 0
        if parser.should_upgrade():
            return
        parts, version = httptools.parse_url(url), parser.get_http_version()
        raw_path = parts.path or b"/"
        path = raw_path.decode("ascii")
        if b"%" in url:
            _check_escapes(url)
            path = unquote(path)
        request = {
            "method": method,
            "http_version": version,
            "path": path,
            "raw_path": raw_path,
            "query_string": parts.query or b"",
            "headers": headers,
        }
        self.receiving = self._begin(request, version == "1.1" and parser.should_keep_alive())
        self.in_head = False

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if self.receiving:
            self.receiving.add(body)

    def on_message_complete(self) -> None:
        if exchange := self.receiving:
            exchange.is_received, self.receiving = True, None
            exchange.wake()


def refusal_of(error: InvalidArgument) -> bytes:
    """The whole response to what is not a request."""
    body = msgspec.json.encode(protocol.to_problem(error))
    head = f"content-type: {protocol.PROBLEM_JSON}\r\ncontent-length: {len(body)}\r\n"
    return f"HTTP/1.1 400 Bad Request\r\n{head}connection: close\r\n\r\n".encode() + body


def _invalid(error: httptools.HttpParserError) -> InvalidArgument:
    cause = error.__context__ if isinstance(error, httptools.HttpParserCallbackError) else error
    if isinstance(cause, InvalidArgument):
        return cause
    is_url = isinstance(cause, httptools.HttpParserInvalidURLError | UnicodeError)
    hint = "; percent-encode spaces and all that is not ASCII" if is_url else ""
    return InvalidArgument(f"this is not valid HTTP/1.1: {quote(str(cause))}{hint}")


def _too_long() -> InvalidArgument:
    return InvalidArgument(
        f"a URL and its headers are limited to {MAX_HEAD_BYTES} bytes; POST /v1/read takes a long "
        "index"
    )


def _check_escapes(url: bytes) -> None:
    """Decoded leniently, all bytes that are not UTF-8 would spell the same name."""
    try:
        unquote_to_bytes(url).decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"the escapes in the URL are not UTF-8: {quote(url)}") from None
