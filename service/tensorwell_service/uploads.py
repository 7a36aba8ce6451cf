"""A request's body, received on the event loop and consumed by an operation on a thread."""

import asyncio
import codecs
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from starlette.requests import Request

from tensorwell_core.errors import InvalidArgument, TensorwellError, Timeout
from tensorwell_core.formats.reading import json_object
from tensorwell_core.limits import MAX_JSON_BYTES, KiB, MiB
from tensorwell_core.stream import Chunk
from tensorwell_service.context import service_of

T = TypeVar("T")

# A body up to this size is received before a thread is taken for it.
_SMALL_BYTES = 256 * KiB
_BUFFERED_BYTES = 4 * MiB


class Body:
    """Read once, front to back."""

    def __init__(self, request: Request) -> None:
        headers = request.headers
        if "content-range" in headers:
            raise InvalidArgument(
                "Content-Range is not supported; write a region with PATCH ?index="
            )
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise InvalidArgument("a Content-Encoding is not supported; send the bytes as they are")
        if headers.get("content-type", "").lower().startswith("multipart/"):
            raise InvalidArgument(
                "send the bytes as the body (curl --data-binary or -T), not a form"
            )
        chunked = "transfer-encoding" in headers
        self.length = None if chunked else int(headers.get("content-length", 0))
        self.position = 0
        self._request = request
        self._stall_seconds = service_of(request).settings.stall_seconds
        self._loop = asyncio.get_running_loop()
        self._arrivals: SimpleQueue[bytes | TensorwellError | None] = SimpleQueue()
        self._demand = asyncio.Event()
        self._rest = memoryview(b"")
        self._ended = False

    async def feed(self, consume: Callable[[], T], inline_below: int = 0) -> T:
        """Run `consume` on a thread, and receive what it reads.

        One that never blocks may run on the event loop, for a body below `inline_below` bytes.
        """
        service = service_of(self._request)
        if self.length is not None and self.length <= _SMALL_BYTES:
            while await self._receive():
                pass
            if self.length < inline_below:
                return consume()
            return await self._loop.run_in_executor(service.calls, consume)
        pump = asyncio.create_task(self._pump())
        try:
            return await self._loop.run_in_executor(service.uploads, consume)
        finally:
            pump.cancel()
            self._arrivals.put(InvalidArgument("the request was cancelled"))

    def read(self, nbytes: int) -> bytes:
        """Fewer only at the end."""
        return b"".join(self._take(nbytes))

    def rest(self) -> Iterator[Chunk]:
        return self._take(1 << 63)

    def span(self, start: int, nbytes: int) -> Iterator[Chunk]:
        """Bytes that come later than all that were read so far. Those between are dropped."""
        if nbytes:
            if start < self.position:
                raise InvalidArgument(
                    "attached arrays must be in the order of their use, each used once"
                )
            for _ in self._take(start - self.position):
                pass
        yield from self._take(nbytes)

    def expect(self, nbytes: int, what: str) -> None:
        """Refuse a declared length that leaves another number of bytes, before they come."""
        if self.length is not None and self.length - self.position != nbytes:
            raise InvalidArgument(
                f"the body's length is wrong: {what} takes {nbytes} bytes, and the body has "
                f"{self.length - self.position}"
            )

    def json(self, nbytes: int | None = None) -> dict[str, Any]:
        """The next `nbytes`, or all, whatever the content type says: curl's default is wrong."""
        declared = self.length if nbytes is None else nbytes
        too_large = InvalidArgument(
            f"JSON is limited to {MAX_JSON_BYTES} bytes; send arrays as data"
        )
        if (declared or 0) > MAX_JSON_BYTES:
            raise too_large
        text = self.read(MAX_JSON_BYTES + 1 if declared is None else declared)
        if len(text) > MAX_JSON_BYTES:
            raise too_large
        return json_object(text.removeprefix(codecs.BOM_UTF8).strip() or b"{}", "the body")

    def _take(self, nbytes: int) -> Iterator[Chunk]:
        while nbytes and (self._rest or self._next()):
            piece, self._rest = self._rest[:nbytes], self._rest[nbytes:]
            nbytes -= len(piece)
            self.position += len(piece)
            yield piece

    def _next(self) -> bool:
        while not (self._rest or self._ended):
            if self._arrivals.empty():
                self._loop.call_soon_threadsafe(self._demand.set)
            arrival = self._arrivals.get()
            if isinstance(arrival, TensorwellError):
                self._arrivals.put(arrival)
                raise type(arrival)(*arrival.args)
            self._ended = arrival is None
            self._rest = memoryview(arrival or b"")
        return bool(self._rest)

    async def _pump(self) -> None:
        """Nothing is received until it is wanted, so that a refusal can precede 100 Continue."""
        while True:
            await self._demand.wait()
            self._demand.clear()
            while self._arrivals.qsize() * _SMALL_BYTES < _BUFFERED_BYTES:
                if not await self._receive():
                    return

    async def _receive(self) -> bool:
        """Queue one piece, or the end, or why there is none. Says whether more will come."""
        try:
            async with asyncio.timeout(self._stall_seconds):
                message = await self._request.receive()
        except TimeoutError:
            self._arrivals.put(Timeout(f"the upload stalled for {self._stall_seconds:g} s"))
            return False
        if message["type"] != "http.request":
            self._arrivals.put(InvalidArgument("the upload was cut off"))
            return False
        self._arrivals.put(message["body"])
        if not message["more_body"]:
            self._arrivals.put(None)
        return bool(message["more_body"])
