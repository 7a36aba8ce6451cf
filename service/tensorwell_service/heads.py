"""What a request's line and headers say.

Note [Repeated heads]
    A client that calls in a loop sends the same head again and again. So all requests with the
    same bytes there share one `Head`, and what follows from those bytes alone is worked out once:
    their parse, their route and its arguments, and the rights of the service's own tokens.
"""

from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import httptools

from tensorwell import protocol
from tensorwell._http.framing import REMEMBERED_HEAD_BYTES, Fields, TooLongError
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_HEAD_BYTES

MAX_KEY_LENGTH = 200

_CODINGS = {"Content-Encoding": "identity", "Transfer-Encoding": "chunked"}


class Head:
    verdict: Any = None
    """What the application has made of it."""

    def __init__(self, text: bytes) -> None:
        found = Fields(httptools.HttpRequestParser, text)
        if found.method == "CONNECT":
            raise InvalidArgument("this service is not a proxy")
        url = httptools.parse_url(found.url)
        self.method, self.version = found.method, found.version
        self.raw_path, self.query = url.path or b"/", url.query or b""
        self.path = self.raw_path.decode("ascii")
        if b"%" in found.url:
            _check_escapes(found.url)
            self.path = unquote(self.path)
        self.items, self.fields = found.items, dict(found.items)
        coding = self.fields.get(b"transfer-encoding")
        self.length = int(self.fields.get(b"content-length", 0)) if coding is None else None
        """Of the body, unless it comes in chunks."""
        is_framed = coding is None or coding.lower() == b"chunked"
        self.keep_alive = is_framed and found.keep_alive and found.version == "1.1"

    def get(self, name: str) -> str | None:
        """The last header of that name, which is in lower case."""
        value = self.fields.get(name.encode())
        return None if value is None else value.decode("latin-1")

    def listed(self, name: str, default: str = "") -> str:
        """A header that is a list, which may come in several lines."""
        wanted = name.encode()
        values = [value for key, value in self.items if key == wanted]
        return b", ".join(values).decode("latin-1") if values else default

    @cached_property
    def is_conditional(self) -> bool:
        return b"if-match" in self.fields or b"if-none-match" in self.fields

    @cached_property
    def expects_continue(self) -> bool:
        """HTTP/1.0 has no interim answers."""
        return self.version == "1.1" and self.fields.get(b"expect", b"").lower() == b"100-continue"

    @cached_property
    def idempotency_key(self) -> str | None:
        key = self.get(protocol.IDEMPOTENCY_KEY)
        if key is not None and not 0 < len(key) <= MAX_KEY_LENGTH:
            raise InvalidArgument(f"an Idempotency-Key has 1 to {MAX_KEY_LENGTH} characters")
        return key

    @cached_property
    def json_length(self) -> int | None:
        if (length := self.get(protocol.JSON_LENGTH)) is None:
            return None
        if not (length.isascii() and length.isdecimal() and len(length) < 19):
            raise InvalidArgument(
                f"{protocol.JSON_LENGTH} must be a number of bytes, not {quote(length)}"
            )
        return int(length)

    @cached_property
    def plain_length(self) -> int | None:
        """`length`, of a body that is the bytes themselves."""
        if b"content-range" in self.fields:
            raise InvalidArgument(
                "Content-Range is not supported; write a region with PATCH ?index="
            )
        for name, plain in _CODINGS.items():
            if self.listed(name.lower(), plain).lower() != plain:
                raise InvalidArgument(f"that {name} is not supported; send the bytes as they are")
        if self.fields.get(b"content-type", b"").lower().startswith(b"multipart/"):
            raise InvalidArgument(
                "send the bytes as the body (curl --data-binary or -T), not a form"
            )
        return self.length


_remembered = lru_cache(maxsize=512)(Head)


def parse(text: bytes) -> Head:
    """See Note [Repeated heads]."""
    return _remembered(text) if len(text) <= REMEMBERED_HEAD_BYTES else Head(text)


def malformed(error: Exception) -> InvalidArgument:
    if isinstance(error, InvalidArgument):
        return error
    if isinstance(error, TooLongError):
        return InvalidArgument(
            f"a URL and its headers are limited to {MAX_HEAD_BYTES} bytes; POST /v1/read takes a "
            "long index"
        )
    is_url = isinstance(error, httptools.HttpParserInvalidURLError | UnicodeError)
    hint = "; percent-encode spaces and all that is not ASCII" if is_url else ""
    return InvalidArgument(f"this is not valid HTTP/1.1: {quote(str(error))}{hint}")


def _check_escapes(url: bytes) -> None:
    """Decoded leniently, all bytes that are not UTF-8 would spell the same name."""
    try:
        unquote_to_bytes(url).decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"the escapes in the URL are not UTF-8: {quote(url)}") from None
