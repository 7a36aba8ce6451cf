"""Sending one version of a tensor from the mapping to the socket."""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorwell_core.limits import KiB, MiB
from tensorwell_core.store.reading import Snapshot
from tensorwell_core.stream import Chunk
from tensorwell_service.connection import Connection, connection_of
from tensorwell_service.context import in_thread, service_of

SMALL_BYTES = 64 * KiB
"""Up to this, a body is copied and sent in one piece."""

_PIECE_BYTES = MiB
_WRITER_PATIENCE_SECONDS = 5.0
_WATCH_SECONDS = 0.25
_RANGE = re.compile(r"bytes=\s*(\d{0,19})-(\d{0,19})")


class Download(Response):
    """Keeps `snapshot` open while it sends, but breaks off before it holds up a writer long."""

    def __init__(
        self,
        request: Request,
        length: int,
        chunks: Iterator[Chunk],
        headers: Mapping[str, str],
        snapshot: Snapshot | None = None,
    ) -> None:
        self._request = request
        self._snapshot = snapshot
        self._sent = 0
        all_headers = {"accept-ranges": "bytes", "cache-control": "no-store", **headers}
        status = 200
        if _matches(request.headers.get("if-none-match"), headers["etag"]):
            status, chunks, length = 304, iter(()), 0
        elif part := _range(request, length, headers["etag"]):
            all_headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{length}"
            status, chunks, length = 206, _within(chunks, part), len(part)
        if status != 304:
            all_headers["content-length"] = str(length)
        self._chunks, self._length = chunks, 0 if request.method == "HEAD" else length
        super().__init__(None, status, all_headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._length > SMALL_BYTES:
                await self._stream(connection_of(scope), send)
                return
            self.body = b"".join(map(bytes, self._chunks)) if self._length else b""
        finally:
            self._chunks = iter(())
            if self._snapshot:
                self._snapshot.close()
                self._snapshot = None
        await super().__call__(scope, receive, send)

    async def _stream(self, connection: Connection, send: Send) -> None:
        """The transport sends from the mapping itself, so the snapshot must outlast its buffer.

        With no allowance for buffering, `send` first waits until all before it has left. The last
        byte goes alone and copied, so a download that breaks off is always visibly short.
        """
        watchdog = asyncio.create_task(self._watch(connection))
        connection.transport.set_write_buffer_limits(0)
        try:
            await send(
                {
                    "type": "http.response.start",
                    "status": self.status_code,
                    "headers": self.raw_headers,
                }
            )
            while self._sent < self._length and not connection.closed.done():
                chunk = memoryview(await self._next_chunk())
                is_last = self._sent + len(chunk) == self._length
                body = chunk[:-1] if is_last else chunk
                for start in range(0, len(body), _PIECE_BYTES):
                    piece = body[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    self._sent += len(piece)
                    await asyncio.sleep(0)  # a fast reader never makes us wait, and others must run
                if is_last:
                    await send({"type": "http.response.body", "body": bytes(chunk[-1:])})
                    return
        finally:
            watchdog.cancel()
            if not connection.transport.is_closing():
                connection.transport.set_write_buffer_limits()

    async def _next_chunk(self) -> Chunk:
        if self._snapshot and self._snapshot.lies_ready:
            return next(self._chunks)
        return await in_thread(self._request, next, self._chunks)

    async def _watch(self, connection: Connection) -> None:
        service = service_of(self._request)
        patience = min(_WRITER_PATIENCE_SECONDS, service.site.catalog.lock_timeout / 2)
        sent, moved_at, unwanted_at = -1, 0.0, time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = time.monotonic()
            progress = self._sent - connection.transport.get_write_buffer_size()
            if progress != sent:
                sent, moved_at = progress, now
            if not (self._snapshot and self._snapshot.blocks_a_writer()):
                unwanted_at = now
            if now - moved_at > service.settings.stall_seconds or now - unwanted_at > patience:
                connection.transport.abort()
                return


def etag(version: int) -> str:
    return f'"{version}"'


def _matches(header: str | None, tag: str) -> bool:
    if header is None:
        return False
    return any(item.strip().removeprefix("W/") in (tag, "*") for item in header.split(","))


def _range(request: Request, length: int, tag: str) -> range | None:
    """The one range that was asked for. RFC 9110 lets a server ignore any other kind."""
    match = _RANGE.fullmatch(request.headers.get("range", ""))
    if not match or not any(match.groups()) or request.headers.get("if-range", tag) != tag:
        return None
    first, last = match.groups()
    if first and last and int(last) < int(first):
        return None
    if first:
        part = range(int(first), min(int(last) + 1, length) if last else length)
    else:
        part = range(max(length - int(last), 0), length)
    if not part:
        detail = f"the range lies outside the {length} bytes"
        raise HTTPException(416, detail, {"content-range": f"bytes */{length}"})
    return part


def _within(chunks: Iterator[Chunk], part: range) -> Iterator[Chunk]:
    position = 0
    for chunk in chunks:
        if position + len(chunk) > part.start:
            yield memoryview(chunk)[max(part.start - position, 0) : part.stop - position]
        position += len(chunk)
        if position >= part.stop:
            return
