"""One pool of threads, shared by every kernel in the process.

The caller always works on its own job, and waits only for helpers that have joined it. So a job
finishes even if no helper ever comes: when all are busy, inside another job, or at exit.
"""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.mutex import Mutex

T = TypeVar("T")

_DEFAULT_CAP = 8  # beyond this, memory bandwidth and the GIL are the limit
_MAX_THREADS = 256
_WAVE = 1024


def thread_count() -> int:
    """How many threads work on one job, the caller included."""
    if setting := os.environ.get("TENSORWELL_THREADS"):
        with suppress(ValueError):
            if 1 <= int(setting) <= _MAX_THREADS:
                return int(setting)
        raise InvalidArgument(
            f"TENSORWELL_THREADS must be a number from 1 to {_MAX_THREADS}, not {quote(setting)}"
        )
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _DEFAULT_CAP)
    return min(os.cpu_count() or 1, _DEFAULT_CAP)


def run(task: Callable[[int], None], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, in any order and on any thread.

    After an exception no further task starts, and it is raised once none is still running.
    """
    helpers = min(thread_count(), count) - 1 if count > 1 else 0
    if not helpers or sys.is_finalizing():
        for index in range(count):
            task(index)
        return
    job = _Job(task, count, helpers)
    try:
        _pool.invite(job)
        job.work()
    finally:
        job.close()


def results(task: Callable[[int], T], count: int) -> Iterator[T]:
    """`map(task, range(count))` on the pool, holding a bounded number of results at a time."""
    done: dict[int, T] = {}

    def keep(offset: int) -> None:
        done[offset] = task(first + offset)

    for first in range(0, count, _WAVE):
        length = min(_WAVE, count - first)
        run(keep, length)
        yield from map(done.pop, range(length))


class _Job:
    def __init__(self, task: Callable[[int], None], count: int, helpers: int) -> None:
        self.task: Callable[[int], None] | None = task
        self.count, self.indices = count, itertools.count()
        self.errors: list[BaseException] = []
        # A helper holds its seat for as long as it works on this job, and the caller takes them
        # all for good. It uses no `with`, which Ctrl-C can leave locked in Python 3.14.
        self.seats = [threading.RLock() for _ in range(helpers)]

    def work(self) -> None:
        while (task := self.task) is not None and (index := next(self.indices)) < self.count:
            task(index)

    def help(self, seat: int) -> None:
        if self.seats[seat].acquire(blocking=False):
            try:
                self.work()
            except BaseException as error:
                self.task = None
                self.errors.append(error)
            finally:
                self.seats[seat].release()

    def close(self) -> None:
        self.task = None  # also keeps an unanswered invitation from holding the task's arrays
        while True:
            try:
                for seat in self.seats:
                    seat.acquire()
                break
            except BaseException as interruption:  # helpers may still be writing: wait again
                self.errors.append(interruption)
        if self.errors:
            del self.errors[:-1]
            raise self.errors.pop()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.invitations: SimpleQueue[tuple[_Job, int]] = SimpleQueue()
        self.growing = Mutex()
        self.size = 0

    def invite(self, job: _Job) -> None:
        # With no thread to be had (at exit, or at the process limit) the caller works alone.
        with self.growing, suppress(RuntimeError):
            while self.size < len(job.seats):
                threading.Thread(target=self.serve, name="tensorwell-kernel", daemon=True).start()
                self.size += 1
        for seat in range(min(len(job.seats), self.size)):
            self.invitations.put((job, seat))

    def serve(self) -> None:
        while True:
            _Job.help(*self.invitations.get())


_pool = _Pool()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.reset)
