"""Sending one version of a tensor from the mapping to the socket."""

import asyncio
import mmap
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorwell_core import fibers
from tensorwell_core.errors import Conflict, TensorwellError, Unavailable
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.store.snapshot import Snapshot
from tensorwell_core.stream import Chunk
from tensorwell_service.channel import Channel
from tensorwell_service.context import in_thread
from tensorwell_service.exchange import Request

T = TypeVar("T")

# Up to this, a body is copied and sent in one piece.
SMALL_BYTES = 64 * KiB
_PIECE_BYTES = MiB
_WRITER_PATIENCE_SECONDS = 5.0
_WATCH_SECONDS = 0.25
_CONDITIONS = frozenset((b"if-match", b"if-none-match", b"range"))
_RANGE = re.compile(r"bytes=\s*(\d{0,19})-(\d{0,19})", re.IGNORECASE)


class Download(Response):
    """Keeps `snapshot` open while it sends, but breaks off before it holds up a writer long."""

    def __init__(
        self,
        request: Request,
        length: int,
        chunks: Iterator[Chunk] | memoryview,
        headers: Mapping[str, str],
        snapshot: Snapshot | None = None,
        seek: Callable[[int], Iterator[Chunk]] | None = None,
    ) -> None:
        """`seek(position)` gives the chunks from there on, without making the earlier ones."""
        self._request = request
        self._snapshot = snapshot
        self._lies_ready = snapshot is not None and snapshot.lies_ready
        if isinstance(chunks, memoryview):
            self._lies_ready, chunks = True, iter([chunks])
        all_headers = {"accept-ranges": "bytes", "cache-control": "no-store", **headers}
        status, tag = 200, headers["etag"]
        if not _matches(request.head.listed("if-match", tag), tag):
            raise Conflict(f"the version is {tag}, which is not the one in If-Match")
        if _matches(request.head.listed("if-none-match"), tag):
            status, length = 304, 0
        elif part := _range(request, length, tag):
            all_headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{length}"
            skipped = 0 if seek else part.start
            chunks = _within(seek(part.start) if seek else chunks, skipped, len(part))
            status, length = 206, len(part)
        if status != 304:
            all_headers["content-length"] = str(length)
        self._chunks, self._length = chunks, 0 if request.head.method == "HEAD" else length
        super().__init__(None, status, all_headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._length > SMALL_BYTES:
                await self._stream(self._request.channel, send)
                return
            if self._length:
                self.body = await self._fetch(lambda: b"".join(map(bytes, self._chunks)))
        finally:
            self._chunks = iter(())
            if self._snapshot:
                self._snapshot.close()
                self._snapshot = None
        await super().__call__(scope, receive, send)

    async def _stream(self, connection: Channel, send: Send) -> None:
        """The transport sends from the mapping itself, so the snapshot must outlast its buffer.

        With no allowance for buffering, `send` first waits until all before it has left. The last
        byte goes alone and copied, so a download that breaks off is always visibly short.
        """
        if connection.transport.is_closing():  # the reader left while we waited for a writer
            await connection.closed
            return
        watchdog = asyncio.create_task(self._yield_to_writers(connection))
        # TLS pauses on reaching its limit, and plain sockets on passing it.
        connection.transport.set_write_buffer_limits(int(connection.scheme == "https"), 0)
        try:
            head = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **head})
            left = self._length
            while left and not connection.closed.done():
                chunk = await self._fetch(self._next_chunk)
                left -= len(chunk)
                body = chunk if left else chunk[:-1]
                for start in range(0, len(body), _PIECE_BYTES):
                    piece = body[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)  # a fast reader never makes us wait, and others must run
                if not left:
                    await send({"type": "http.response.body", "body": bytes(chunk[-1:])})
        except TensorwellError:  # too late for a problem document
            connection.transport.abort()
            await connection.closed
        finally:
            watchdog.cancel()
            if not connection.transport.is_closing():
                connection.transport.set_write_buffer_limits()

    async def _fetch(self, fetch: Callable[[], T]) -> T:
        return (
            fetch()
            if self._lies_ready
            else await fibers.call(partial(in_thread, self._request, fetch))
        )

    def _next_chunk(self) -> memoryview:
        if self._lies_ready:
            return memoryview(next(self._chunks))
        joined = bytearray()  # a group of small members should not cost a thread's turn for each
        for chunk in self._chunks:
            if not joined and len(chunk) >= SMALL_BYTES:
                np.frombuffer(chunk, np.uint8)[:: mmap.PAGESIZE].max()  # wait here for a disk
                return memoryview(chunk)
            joined += chunk
            if len(joined) >= _PIECE_BYTES:
                break
        if not joined:
            raise Unavailable("the data ended early")
        return memoryview(joined)

    async def _yield_to_writers(self, connection: Channel) -> None:
        lock_timeout = self._request.service.store.lock_timeout
        patience = min(_WRITER_PATIENCE_SECONDS, lock_timeout / 2)
        unwanted_at = time.monotonic()
        while time.monotonic() - unwanted_at <= patience:
            await asyncio.sleep(_WATCH_SECONDS)
            if not (self._snapshot and self._snapshot.blocks_a_writer()):
                unwanted_at = time.monotonic()
        connection.transport.abort()


def is_unconditional(request: Request) -> bool:
    """Whether it asks for the whole body, whatever the version."""
    return _CONDITIONS.isdisjoint(request.head.fields) and request.head.method != "HEAD"


def etag(version: int) -> str:
    return f'"{version}"'


def _matches(header: str, tag: str) -> bool:
    """Also without the quotes, which shells eat."""
    given = (item.strip().removeprefix("W/").strip('"') for item in header.split(","))
    return not {tag.strip('"'), "*"}.isdisjoint(given)


def _range(request: Request, length: int, tag: str) -> range | None:
    """The one range that was asked for. RFC 9110 lets a server ignore any other kind."""
    match = _RANGE.fullmatch(request.head.listed("range"))
    if request.head.method == "HEAD" or request.head.listed("if-range", tag) != tag:
        return None
    if not match or not any(match.groups()):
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


def _within(chunks: Iterator[Chunk], skipped: int, length: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if piece := memoryview(chunk)[skipped : skipped + length]:
            yield piece
        skipped, length = max(skipped - len(chunk), 0), length - len(piece)
        if not length:
            return
