"""A large body on its way from the event loop to the thread that consumes it."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from threading import Semaphore
from typing import TypeVar

from tensorwell_core import fibers
from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_core.limits import KiB, MiB
from tensorwell_service.borrowed_socket import BorrowedSocket
from tensorwell_service.exchange import Request

T = TypeVar("T")

_PIECE_BYTES = 256 * KiB
_BUFFERED_BYTES = 4 * MiB
# Starting a thread takes as long as receiving 256 KiB, so a few stay for the next uploads.
_KEPT_THREADS = 4
_kept = ThreadPoolExecutor(_KEPT_THREADS, "tensorwell-upload")
_idle = Semaphore(_KEPT_THREADS)


class Pump:
    def __init__(self, request: Request) -> None:
        self.borrowed: BorrowedSocket | None = None
        """The borrowed socket, once all that arrived before was read. See Note [Bypass]."""
        self._request = request
        self._fiber = fibers.current()
        self._arrivals: SimpleQueue[bytes | BorrowedSocket | TensorwellError] = SimpleQueue()
        """An empty piece is the end."""
        self._is_wanted = not request.head.expects_continue  # a refusal may precede 100 Continue

    def feed(self, consume: Callable[[], T]) -> T:
        work, lent = _on_own_thread(consume), None
        try:
            lent = self._pump(work)
        except TensorwellError as error:
            self._arrivals.put(error.with_traceback(None))
        try:
            return fibers.result(work)
        finally:
            del work  # a cycle through the traceback would keep the operands alive
            if lent:
                self._request.bytes_in += lent.received
                self._request.unreceived = lent.left
                self._request.channel.take_back()
                lent.close()

    def next_piece(self) -> memoryview:
        """For the consumer's thread. It is empty at the end."""
        if not self.borrowed:
            if self._arrivals.empty():
                self._ask()
            match arrival := self._arrivals.get():
                case TensorwellError():
                    self._arrivals.put(arrival)
                    raise type(arrival)(*arrival.args)
                case bytes():
                    return memoryview(arrival)
            self.borrowed = arrival
        memory = memoryview(bytearray(min(self.borrowed.left, _PIECE_BYTES)))
        return memory and memory[: self.borrowed.read_into(memory)]

    def _pump(self, work: Future[T]) -> BorrowedSocket | None:
        """Queue the pieces as they are wanted, or those that have arrived and then the socket."""
        request = self._request
        work.add_done_callback(self._ask)
        while not work.done():
            if self._is_wanted:
                if piece := request.take():
                    self._arrivals.put(piece)
                if request.unreceived == 0:
                    self._arrivals.put(b"")
                    break
                request.ask_to_continue()
                if request.unreceived and (lent := request.channel.lend(request.unreceived)):
                    self._arrivals.put(lent)
                    return lent
                self._is_wanted = self._arrivals.qsize() * _PIECE_BYTES < _BUFFERED_BYTES
            if self._is_wanted:
                request.wait_for_more(work.done)
            else:
                self._fiber.park(math.inf, interruptible=False)
        return None

    def _ask(self, _: object = None) -> None:
        """From the consumer's thread."""
        with suppress(RuntimeError):  # the loop is closed
            self._request.channel.loop.call_soon_threadsafe(self._go_on)

    def _go_on(self) -> None:
        self._is_wanted = True
        self._fiber.resume()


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
