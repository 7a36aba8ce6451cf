"""Blocking code on an event loop, so that each call is written once.

Note [Fibers]
    `await call(function)` runs a blocking function in a greenlet, on the loop's own thread. Where
    the function would block, it parks, and the loop goes on until there is a reason to resume it.
    Outside a fiber, the functions here simply block.

    Fibers share a thread, so one must not park while it holds a lock that belongs to the thread.

    A cancelled call goes on by itself, so that it happens wholly or not at all. Only a wait for
    others, which might never end, is broken off.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from types import coroutine
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

from greenlet import getcurrent, greenlet

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, TimerHandle
    from asyncio import Future as LoopFuture
    from concurrent.futures import Executor, Future

T = TypeVar("T")

_WORKER_THREADS = 32
_MOST_IDLE = 16
_CALLS_PER_TURN = 32
# uvloop counts in milliseconds, and would spin through a shorter wait.
_SHORTEST_TIMER_SECONDS, _LONGEST_TIMER_SECONDS = 0.001, 120.0


class Interrupted(BaseException):
    """Ends a wait for others, once nobody wants its outcome."""


class Fiber(greenlet):
    """It runs one call after another, since starting a greenlet costs more than a small call."""

    __slots__ = ("_timer", "calls", "failure", "finished", "is_interrupted", "result", "work")

    def __init__(self) -> None:
        super().__init__(_serve)
        self.work: Callable[[], Any] | None = None
        """Until it is done."""
        self.result: Any = None
        self.failure: BaseException | None = None
        self.finished: LoopFuture[None] | None = None
        self.is_interrupted, self.calls = False, 0
        self._timer: tuple[AbstractEventLoop, float, TimerHandle] | None = None
        """Where and when it will be resumed."""

    def park(self, deadline: float, *, interruptible: bool) -> bool:
        """Until `resume`, which may also come for no reason. False once the deadline has passed.

        Most waits end long before it, so one timer serves many: an early one only resumes it.
        """
        if interruptible and self.is_interrupted:
            raise Interrupted
        if (left := deadline - time.monotonic()) <= 0:
            return False
        loop, timer = _running_loop(), self._timer
        if left < math.inf and not (timer and timer[0] is loop and timer[1] <= deadline):
            self.stop_timer()
            seconds = min(max(left, _SHORTEST_TIMER_SECONDS), _LONGEST_TIMER_SECONDS)
            self._timer = loop, deadline, loop.call_later(seconds, _ring, ref(self))
        self.parent.switch()  # type: ignore[union-attr]
        return True

    def stop_timer(self) -> None:
        if self._timer:
            self._timer[2].cancel()
            self._timer = None

    def resume(self) -> None:
        if self.work is not None:
            self.parent = getcurrent()
            self.switch()
            if self.work is not None or not self.finished:
                return
            if self.finished.cancelled():  # nobody will take the outcome, which may hold tensors
                self.result = self.failure = None
            else:
                self.finished.set_result(None)

    def interrupt(self, _: object = None) -> None:
        self.is_interrupted = True
        self.resume()

    async def finish(self, until: "LoopFuture[Any] | None") -> None:
        loop = _running_loop()
        self.finished = loop.create_future()
        if until:
            until.add_done_callback(self.interrupt)
        try:
            await self.finished
        except BaseException:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon(self.interrupt)
            raise
        finally:
            if until:
                until.remove_done_callback(self.interrupt)


def _ring(reference: "ref[Fiber]") -> None:
    if (fiber := reference()) is not None:
        fiber.stop_timer()
        fiber.resume()


def _serve() -> None:
    """An idle fiber that referred to itself could never be collected."""
    while True:
        _work().switch()


def _work() -> Any:
    """Returns the greenlet to go back to."""
    fiber: Any = getcurrent()
    try:
        fiber.result = fiber.work()
    except BaseException as error:
        fiber.failure = error
    fiber.work = None
    return fiber.parent


class _Idle(threading.local):
    def __init__(self) -> None:
        self.fibers: list[Fiber] = []


_idle = _Idle()


async def call(function: Callable[[], T], until: "LoopFuture[Any] | None" = None) -> T:
    """See Note [Fibers]. Once `until` is done, a wait for others raises `Interrupted`."""
    idle = _idle.fibers
    fiber = idle.pop() if idle else Fiber()
    fiber.calls += 1
    if not fiber.calls % _CALLS_PER_TURN:  # or a loop of calls that never wait would stop all else
        await _next_turn()
    fiber.work, fiber.parent, fiber.gr_context = function, getcurrent(), copy_context()
    fiber.switch()
    is_kept = True
    if fiber.work is not None:
        await fiber.finish(until)
        is_kept = len(idle) < _MOST_IDLE and not (until and until.done())
    result: T = fiber.result
    error = fiber.failure
    fiber.result = fiber.failure = fiber.gr_context = None
    if is_kept:
        idle.append(fiber)
    else:
        fiber.stop_timer()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # a cycle through the traceback would keep the operands alive


@coroutine
def _next_turn() -> Generator[None, None, None]:
    yield


def current() -> Fiber:
    return getcurrent()  # type: ignore[return-value]


def is_awaited() -> bool:
    return type(getcurrent()) is Fiber


def off_loop(function: Callable[[], T], threads: "Executor | None" = None) -> T:
    """For work that takes long."""
    if not is_awaited():
        return function()
    return result((threads or _workers(os.getpid())).submit(copy_context().run, function))


def result(future: "Future[T] | LoopFuture[T]") -> T:
    """In a fiber: the outcome of a thread's work or of a task, however long that takes."""
    try:
        _park_until(future, None, interruptible=False)
        return future.result()
    finally:
        del future  # a cycle through the traceback would keep the operands alive


def wait_for(future: "Future[Any]", seconds: float | None) -> bool:
    """Whether the future was done in time."""
    if is_awaited():
        _park_until(future, seconds, interruptible=True)
    else:
        with suppress(TimeoutError):
            future.exception(seconds and min(seconds, threading.TIMEOUT_MAX))
    return future.done()


def sleep(seconds: float, *, interruptible: bool = False) -> None:
    if not is_awaited():
        time.sleep(seconds)
        return
    fiber: Any = getcurrent()
    deadline = time.monotonic() + seconds
    _running_loop().call_soon(fiber.resume)  # however short it is, others get a turn
    fiber.park(math.inf, interruptible=interruptible)
    while fiber.park(deadline, interruptible=interruptible):
        pass


def wait_for_socket(descriptor: int, seconds: float, *, writing: bool, interruptible: bool) -> bool:
    """In a fiber: whether the socket became ready in time."""
    fiber: Any = getcurrent()
    loop, deadline, is_ready = _running_loop(), time.monotonic() + seconds, False

    def wake() -> None:
        nonlocal is_ready
        is_ready = True
        fiber.resume()

    (loop.add_writer if writing else loop.add_reader)(descriptor, wake)
    try:
        while not is_ready and fiber.park(deadline, interruptible=interruptible):
            pass
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)
    return is_ready


def _park_until(
    future: "Future[Any] | LoopFuture[Any]", seconds: float | None, interruptible: bool
) -> None:
    fiber: Any = getcurrent()
    loop, deadline = _running_loop(), math.inf if seconds is None else time.monotonic() + seconds

    def wake_from_a_thread(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(fiber.resume)

    future.add_done_callback(wake_from_a_thread)
    while not future.done() and fiber.park(deadline, interruptible=interruptible):
        pass


def _running_loop() -> "AbstractEventLoop":
    loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()  # it is slow to import
    return loop


@cache
def _workers(pid: int) -> "Executor":
    """Our own, so that transfers cannot starve the loop's; a forked child needs new ones."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_WORKER_THREADS, "tensorwell-async")
