"""One lock, one commit and its effects, for any number of steps.

Note [Transactions]
    Writers queue on an `flock`, since SQLite's own busy handler sleeps for milliseconds. A
    transaction also creates and removes files: it creates them before its commit and removes
    them after, so a kill can leave only a file without a row. It leaves the header's sequence
    odd as well, which tells the next writer to recover.
"""

import fcntl
import os
from collections.abc import Callable
from io import FileIO
from operator import call
from typing import Any, TypeVar, TypeVarTuple

from tensorwell_core.errors import Conflict, TensorwellError
from tensorwell_core.memory import locks
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.queueing import Place

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Writer:
    """Its lists are what the open transaction does outside the database."""

    def __init__(self, database: Database, recover: Callable[[], None]) -> None:
        """`recover` removes what a killed transaction left, and counts the totals again."""
        self.created: list[str] = []
        """Files to remove if it fails."""
        self.on_commit: list[tuple[Any, ...]] = []
        """Each is a function, and then its arguments."""
        self.on_rollback: list[tuple[Any, ...]] = []
        self.files: list[FileIO] = []
        """Unlocked with the store and closed after it: the last close of a large one is slow."""
        self._database = database
        self.header = database.header
        self._totals = memoryview(database.header.totals).cast("B")
        self._recover = recover

    def run(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run `change` as one transaction; twice, if the first found the filesystem full."""
        try:
            return self.locked(self._commit, change, arguments)
        except TensorwellError as error:
            if not self._database.spend_ballast(error.__cause__):
                raise
        self.locked(self._database.checkpoint)
        return self.locked(self._commit, change, arguments)

    def locked(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Waits without the mutex, so that a stopped writer holds up no reader and no fork."""
        database, place = self._database, None
        try:
            while True:
                with database.mutex:
                    if database.is_busy:
                        raise Conflict(
                            "a signal handler or finalizer cannot change the store while its "
                            "thread is in the middle of doing so"
                        )
                    lock = None
                    try:
                        database.is_busy = True  # from here on, `disconnect` closes nothing
                        lock = database.lock_file()
                        if self.header.turn_is_over and place is None:
                            self.header.turn_is_over = False
                        elif locks.try_flock(lock, fcntl.LOCK_EX):
                            return action(*arguments)
                    finally:  # no Python function comes before the unlock: Note [Interrupts]
                        try:
                            if files := self.files:
                                self.files = []
                                for file in files:
                                    fcntl.flock(file, fcntl.LOCK_UN)
                        finally:
                            database.is_busy = False
                            if lock is not None:
                                fcntl.flock(lock, fcntl.LOCK_UN)
                if place is None:
                    place = Place(self.header, database.open_file("header"), database.lock_timeout)
                place.wait()
        finally:
            if place is not None:
                place.leave()

    def _commit(self, change: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        header, database = self.header, self._database
        if (sequence := header.sequence) & 1:
            self._recover()
            sequence = header.sequence = sequence + 1
        self.created, self.on_commit, self.on_rollback = [], [], []
        totals = self._totals.tobytes()
        header.sequence = sequence + 1
        try:
            database.begin()
            result = change(*arguments)
            database.commit(totals)
        except BaseException as error:
            self.on_commit = []
            database.rollback()
            # An interrupt may have come after the commit: then recovery sorts out the files.
            if isinstance(error, TensorwellError):
                for path in self.created:
                    remove(path)
                self._totals[:] = totals
                for effect in reversed(self.on_rollback):
                    call(*effect)
                header.sequence = sequence + 2
            raise
        for effect in self.on_commit:
            call(*effect)
        self.on_commit.clear()
        header.sequence = sequence + 2
        header.ring(-sequence - 2)
        return result


def remove(path: str) -> None:
    try:  # noqa: SIM105 (suppress takes microseconds)
        os.unlink(path)
    except FileNotFoundError:
        pass
