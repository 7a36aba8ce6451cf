"""A large body on its way from the event loop to the thread that consumes it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Semaphore
from typing import TypeVar

from starlette.requests import Request

from tensorwell_core.errors import InvalidArgument, TensorwellError, Unavailable
from tensorwell_core.limits import KiB, MiB
from tensorwell_service.borrowed_socket import BorrowedSocket, cut_off, stalled
from tensorwell_service.connection import connection_of
from tensorwell_service.context import service_of
from tensorwell_service.exchange import exchange_of

T = TypeVar("T")

_PIECE_BYTES = 256 * KiB
_BUFFERED_BYTES = 4 * MiB
# Starting a thread takes as long as receiving 256 KiB, so a few stay for the next uploads.
_KEPT_THREADS = 4
_kept = ThreadPoolExecutor(_KEPT_THREADS, "tensorwell-upload")
_idle = Semaphore(_KEPT_THREADS)


class Pump:
    def __init__(self, request: Request, length: int | None) -> None:
        self.borrowed: BorrowedSocket | None = None
        """The borrowed socket, once all that arrived before was read. See Note [Bypass]."""
        self._request = request
        self._connection = connection_of(request.scope)
        self._unreceived = length
        self._loop = asyncio.get_running_loop()
        self._arrivals: SimpleQueue[bytes | BorrowedSocket | TensorwellError] = SimpleQueue()
        """An empty piece is the end."""
        self._demand = asyncio.Event()
        self._lent: BorrowedSocket | None = None

    async def feed(self, consume: Callable[[], T]) -> T:
        work = _on_own_thread(consume)
        pumping = None if self._hand_over() else asyncio.create_task(self._pump())
        try:
            return await asyncio.wrap_future(work)
        finally:
            if pumping:
                pumping.cancel()
            self._arrivals.put(InvalidArgument("the request was cancelled"))
            if self._lent:
                self._give_back(self._lent, work)

    def next_piece(self) -> memoryview:
        """For the consumer's thread. It is empty at the end."""
        if not self.borrowed:
            if self._arrivals.empty():
                self._loop.call_soon_threadsafe(self._demand.set)
            match arrival := self._arrivals.get():
                case TensorwellError():
                    self._arrivals.put(arrival)
                    raise type(arrival)(*arrival.args)
                case bytes():
                    return memoryview(arrival)
            self.borrowed = arrival
        memory = memoryview(bytearray(min(self.borrowed.left, _PIECE_BYTES)))
        return memory and memory[: self.borrowed.read_into(memory)]

    def _hand_over(self) -> bool:
        """What has arrived, and the socket for the rest. Says whether that leaves nothing to do."""
        exchange = exchange_of(self._request.scope)
        if b"expect" in self._request.scope["state"]["headers"] or self._connection.is_closed:
            return False
        return not self._queue(exchange.take(), not exchange.is_received) or self._borrow_socket()

    async def _pump(self) -> None:
        """Nothing is received until it is wanted, so that a refusal can precede 100 Continue."""
        while True:
            await self._demand.wait()
            self._demand.clear()
            while self._arrivals.qsize() * _PIECE_BYTES < _BUFFERED_BYTES:
                if not await self._receive() or self._borrow_socket():
                    return

    async def _receive(self) -> bool:
        """Queue one piece, or the end, or why there is none. Says whether more will come."""
        try:
            piece, has_more = await receive_piece(self._request)
        except TensorwellError as error:
            self._arrivals.put(error.with_traceback(None))
            return False
        return self._queue(piece, has_more)

    def _queue(self, piece: bytes, has_more: bool) -> bool:
        if self._unreceived is not None:
            self._unreceived -= len(piece)
        if piece:
            self._arrivals.put(piece)
        if not has_more:
            self._arrivals.put(b"")
        return has_more

    def _borrow_socket(self) -> bool:
        if self._unreceived is not None:
            self._lent = self._connection.lend(self._unreceived)
        if self._lent:
            self._arrivals.put(self._lent)
        return self._lent is not None

    def _give_back(self, borrowed: BorrowedSocket, work: Future[T]) -> None:
        exchange_of(self._request.scope).bytes_in += borrowed.received
        if work.done():
            self._connection.take_back(borrowed)
        else:  # the service is stopping
            borrowed.interrupt()
        work.add_done_callback(lambda _: borrowed.close())


async def receive_piece(request: Request) -> tuple[bytes, bool]:
    """The body's next bytes, and whether more will come."""
    if not exchange_of(request.scope).is_received:
        seconds = service_of(request).settings.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                message = await request.receive()
        except TimeoutError:
            raise stalled(seconds) from None
    else:
        message = await request.receive()
    if message["type"] != "http.request":
        raise cut_off()
    return message["body"], message["more_body"]


def _on_own_thread(call: Callable[[], T]) -> Future[T]:
    """A sender sets the pace, so in a pool of any size, slow ones could take every thread."""
    if _idle.acquire(blocking=False):
        work = _kept.submit(call)
        work.add_done_callback(lambda _: _idle.release())
        return work
    executor = ThreadPoolExecutor(1, "tensorwell-upload")
    try:
        return executor.submit(call)
    except RuntimeError as error:
        raise Unavailable("the service has too many uploads to start another") from error
    finally:
        executor.shutdown(wait=False)
