"""Answers whose bodies are at hand."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorwell import protocol
from tensorwell_core.stream import Chunk
from tensorwell_core.wire import Encoder
from tensorwell_service.exchange import Header, Reply

JSON = (b"content-type", b"application/json")
BINARY = (b"content-type", b"application/octet-stream")
PROBLEM = (b"content-type", protocol.PROBLEM_JSON.encode())
_JSON_LENGTH = protocol.JSON_LENGTH.encode()


class InPieces(Response):
    def __init__(
        self, first: bytes, rest: Iterable[Chunk], nbytes: int, status: int, *headers: Header
    ) -> None:
        super().__init__(first, status, {"content-length": str(len(first) + nbytes)})
        self.raw_headers += headers
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        for piece in self._rest:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # a fast reader never makes us wait, and others must run
        await send({"type": "http.response.body"})


def json_reply(document: Any, status: int = 200, *headers: Header) -> Response:
    return Reply(msgspec.json.encode(document), status, JSON, *headers)


def with_arrays(document: Any, status: int = 200, plain: Header = JSON) -> Response:
    """The JSON, and then the arrays that are in it. `plain` is its type if there are none."""
    encoder = Encoder()
    text = encoder.json(document)
    length = (_JSON_LENGTH, b"%d" % len(text))
    if not encoder.nbytes:
        return Reply(text, status, plain, length)
    if encoder.is_small:
        return Reply(encoder.joined(text), status, BINARY, length)
    return InPieces(text, encoder.chunks(), encoder.nbytes, status, BINARY, length)


def etag_header(version: int) -> Header:
    return b"etag", b'"%d"' % version
