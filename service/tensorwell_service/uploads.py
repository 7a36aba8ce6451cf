"""A request's body, received on the event loop and consumed by an operation on a thread."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any, TypeVar

from starlette.requests import Request

from tensorwell_core import wire
from tensorwell_core.errors import InvalidArgument, TensorwellError, Unavailable
from tensorwell_core.formats.reading import read_exactly
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MAX_JSON_BYTES, KiB, MiB
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service.connection import connection_of
from tensorwell_service.context import service_of, threads_for
from tensorwell_service.intake import Intake, cut_off, stalled

T = TypeVar("T")

# A body up to this size is received before a thread is taken for it.
_SMALL_BYTES = 256 * KiB
_BUFFERED_BYTES = 4 * MiB
# Less than this is not worth a system call of its own.
_DIRECT_BYTES = 32 * KiB
_ANY_LENGTH = range(1 << 64)


class Body:
    """Read once, front to back."""

    def __init__(self, request: Request) -> None:
        headers = request.headers
        if "content-range" in headers:
            raise InvalidArgument(
                "Content-Range is not supported; write a region with PATCH ?index="
            )
        for header, plain in (("Content-Encoding", "identity"), ("Transfer-Encoding", "chunked")):
            if any(value.lower() != plain for value in headers.getlist(header)):
                raise InvalidArgument(f"that {header} is not supported; send the bytes as they are")
        if headers.get("content-type", "").lower().startswith("multipart/"):
            raise InvalidArgument(
                "send the bytes as the body (curl --data-binary or -T), not a form"
            )
        chunked = "transfer-encoding" in headers
        self.length = None if chunked else int(headers.get("content-length", 0))
        self.position = 0
        self._request = request
        self._connection = connection_of(request.scope)
        self._stall_seconds = service_of(request).settings.stall_seconds
        self._loop = asyncio.get_running_loop()
        self._arrivals: SimpleQueue[bytes | Intake | TensorwellError | None] = SimpleQueue()
        self._arrived = 0
        self._lent: Intake | None = None
        self._intake: Intake | None = None
        """Set once all that arrived before it was read."""
        self._demand = asyncio.Event()
        self._rest = memoryview(b"")
        self._ended = False
        self._expected = _ANY_LENGTH, ""

    async def feed(self, consume: Callable[[], T], inline_below: int = 0) -> T:
        """Run `consume` on a thread, and receive what it reads.

        One that never blocks may run on the event loop, for a body below `inline_below` bytes.
        """
        if self.length is not None and self.length <= _SMALL_BYTES:
            while await self._receive():
                pass
            if self.length < inline_below:
                return consume()
            return await self._loop.run_in_executor(threads_for(self._request), consume)
        work, pump = _on_own_thread(consume), asyncio.create_task(self._pump())
        try:
            return await asyncio.wrap_future(work)
        finally:
            pump.cancel()
            self._arrivals.put(InvalidArgument("the request was cancelled"))
            if self._lent:
                self._give_back(self._lent, work)

    def read(self, nbytes: int) -> bytes:
        """Fewer only at the end."""
        return b"".join(self._take(nbytes))

    def rest(self) -> Iterator[Chunk]:
        return self._take(_ANY_LENGTH.stop)

    def stream(self, layout: Layout, start: int) -> Stream:
        """Bytes that must come later than all that were read before. Those between are dropped."""

        def chunks() -> Iterator[Chunk]:
            self._skip_to(start, layout.nbytes)
            yield from self._take(layout.nbytes)

        def read_into(memory: memoryview) -> None:
            self._skip_to(start, layout.nbytes)
            self.read_into(memory)

        return Stream(layout, chunks, start, read_into)

    def read_into(self, memory: memoryview) -> None:
        """Fill it with the next bytes, which `expect` or the body's length has promised."""
        while memory:
            if (
                self._intake
                and self._intake.left
                and not self._rest
                and len(memory) > _DIRECT_BYTES
            ):
                count = self._intake.read_into(memory)
            elif self._next():
                count = min(len(memory), len(self._rest))
                memory[:count], self._rest = self._rest[:count], self._rest[count:]
            else:
                self._check_end()
                raise cut_off()
            self.position += count
            memory = memory[count:]
        self._check_end()

    def expect(self, nbytes: int, what: str) -> None:
        """Refuse a body with more or fewer bytes left: at once, or if it is chunked, at its end."""
        self._expected = range(self.position, self.position + nbytes), what
        if self.length is None:
            self._check_end()
        elif self.length - self.position != nbytes:
            self._refuse_length(self.length - self.position)

    def json(self, nbytes: int | None = None) -> dict[str, Any]:
        """The next `nbytes`, or all, whatever the content type says: curl's default is wrong."""
        declared = self.length if nbytes is None else nbytes
        if declared is None:
            return wire.parse(self.read(MAX_JSON_BYTES + 1))
        wire.check_json_length(declared)
        return wire.parse(read_exactly(self.read, declared, "the body's JSON"))

    def _skip_to(self, start: int, nbytes: int) -> None:
        if nbytes and start != self.position:
            if start < self.position:
                raise InvalidArgument(
                    "attached arrays must be in the order of their use, each used once"
                )
            for _ in self._take(start - self.position):
                pass

    def _take(self, nbytes: int) -> Iterator[Chunk]:
        wanted = min(nbytes, self._expected[0].stop - self.position)
        while wanted and self._next():
            piece, self._rest = self._rest[:wanted], self._rest[wanted:]
            wanted -= len(piece)
            self.position += len(piece)
            yield piece
        self._check_end()

    def _check_end(self) -> None:
        expected, _ = self._expected
        if self.position == expected.stop and self._next():
            self._refuse_length("more")
        if self._ended and expected is not _ANY_LENGTH and self.position < expected.stop:
            self._refuse_length(self.position - expected.start)

    def _refuse_length(self, found: int | str) -> None:
        expected, what = self._expected
        raise InvalidArgument(
            f"the body's length is wrong: {what} takes {expected.stop - expected.start} bytes, "
            f"and the body has {found}"
        )

    def _next(self) -> bool:
        while not (self._rest or self._ended):
            if self._intake:
                memory = memoryview(bytearray(min(self._intake.left, _SMALL_BYTES)))
                self._rest = memory and memory[: self._intake.read_into(memory)]
                self._ended = not self._rest
                continue
            if self._arrivals.empty():
                self._loop.call_soon_threadsafe(self._demand.set)
            match arrival := self._arrivals.get():
                case TensorwellError():
                    self._arrivals.put(arrival)
                    raise type(arrival)(*arrival.args)
                case Intake():
                    self._intake = arrival
                case _:
                    self._ended, self._rest = arrival is None, memoryview(arrival or b"")
        return bool(self._rest)

    async def _pump(self) -> None:
        """Nothing is received until it is wanted, so that a refusal can precede 100 Continue."""
        while True:
            await self._demand.wait()
            self._demand.clear()
            while self._arrivals.qsize() * _SMALL_BYTES < _BUFFERED_BYTES:
                if not await self._receive() or self._borrow_socket():
                    return

    def _borrow_socket(self) -> bool:
        """See Note [Bypass]."""
        if self.length is not None:
            self._lent = self._connection.lend(self.length - self._arrived)
        if self._lent:
            self._arrivals.put(self._lent)
        return self._lent is not None

    def _give_back(self, intake: Intake, work: Future[T]) -> None:
        self._request.scope["state"]["bypassed_bytes"] = intake.received
        if work.done():
            self._connection.take_back(intake)
        else:  # the service is stopping
            intake.interrupt()
        work.add_done_callback(lambda _: intake.close())

    async def _receive(self) -> bool:
        """Queue one piece, or the end, or why there is none. Says whether more will come."""
        may_stall = self._connection.awaits_body
        try:
            async with asyncio.timeout(self._stall_seconds) if may_stall else nullcontext():
                message = await self._request.receive()
        except TimeoutError:
            self._arrivals.put(stalled(self._stall_seconds))
            return False
        if message["type"] != "http.request":
            self._arrivals.put(cut_off())
            return False
        self._arrived += len(message["body"])
        self._arrivals.put(message["body"])
        if not message["more_body"]:
            self._arrivals.put(None)
        return bool(message["more_body"])


def _on_own_thread(call: Callable[[], T]) -> Future[T]:
    """A sender sets the pace, so in a pool of any size, slow ones could take every thread."""
    executor = ThreadPoolExecutor(1, "tensorwell-upload")
    try:
        return executor.submit(call)
    except RuntimeError as error:
        raise Unavailable("the service has too many uploads to start another") from error
    finally:
        executor.shutdown(wait=False)
