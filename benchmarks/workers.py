"""A process that runs what it is sent.

Each system has its own, so that no contestant shares a heap, a thread or the GIL with another.
"""

import gc
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar

from benchmarks.cases import Opener, Workload
from benchmarks.processes import Failure, running
from benchmarks.trials import Trial

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_SECONDS = 300
_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
from benchmarks.workers import serve
serve(int(sys.argv[1]))
"""


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.send(function, *args, **kwargs)
        result: T = self.receive()
        return result

    def send(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._connection.send((function, args, kwargs))

    def has_answered(self, within: float = 0) -> bool:
        return self._connection.poll(within)

    def receive(self) -> Any:
        if not self.has_answered(_PATIENCE_SECONDS):
            raise Failure(f"no answer in {_PATIENCE_SECONDS} s")
        try:
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Failure("the contestant's process died") from None
        if error:
            raise Failure(error)
        return result


@contextmanager
def worker() -> Iterator[Worker]:
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", _PROGRAM, theirs.fileno(), *sys.path]
    with (
        Connection(ours.detach()) as connection,
        theirs,
        running(command, pass_fds=[theirs.fileno()]),
    ):
        theirs.close()
        yield Worker(connection)


# The rest runs in the worker.

_trials: dict[str, tuple[Trial, ExitStack]] = {}
_left_open = ExitStack()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            function, args, kwargs = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            connection.send((function(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc().strip()))


def open_as_guest(opener: Opener[T]) -> T:
    """A client that is never closed, since that would empty a store which its host still uses."""
    return _left_open.enter_context(opener())


def enter(label: str, opener: Opener[Any], workload: Workload) -> None:
    with ExitStack() as stack:
        client = stack.enter_context(opener())
        trial = stack.enter_context(contextmanager(workload)(client))
        _trials[label] = trial, stack.pop_all()


def warm_up(label: str, seconds: float, calls: int) -> None:
    _trials[label][0].warm_up(seconds, calls)


def turn(label: str, seconds: float, calls: int) -> list[float]:
    return _trials[label][0].turn(seconds, calls)


def verify(label: str) -> None:
    _trials[label][0].verify()


def leave(label: str) -> None:
    _trials.pop(label)[1].close()
    gc.collect()
