"""Waiting for a name's version to pass a given one, asleep until some process commits."""

import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from weakref import WeakKeyDictionary

from tensorwell_core.store.index.database import Database
from tensorwell_core.store.lookup import Lookup

# Every commit wakes every waiter, so on a busy store they look only this often.
_LEAST_PAUSE_SECONDS = 0.001


class Waiters:
    """One thread serves all who wait in this process, and ends when nobody does."""

    def __init__(self, database: Database, lookup: Lookup) -> None:
        self._header, self._mutex = database.header, database.mutex
        self._lookup = lookup
        self._waiting: dict[Future[int], tuple[str, int]] = {}
        self._owners: WeakKeyDictionary[Future[int], object] = WeakKeyDictionary()
        self._pid: int | None = None  # where the thread runs: a forked child has none

    def subscribe(self, name: str, newer_than: int, owner: object) -> Future[int]:
        """The first version seen that is newer. Cancel the future to stop waiting."""
        future: Future[int] = Future()
        if (version := self._version(name)) > newer_than:
            future.set_result(version)
            return future
        with self._mutex:
            if self._pid != os.getpid():
                threading.Thread(target=self._watch, name="tensorwell-wait", daemon=True).start()
                self._pid, self._waiting = os.getpid(), {}
            self._waiting[future] = (name, newer_than)
            self._owners[future] = owner
        self._header.listen()
        self._answer({future: (name, newer_than)})  # the thread may have slept through a change
        return future

    def dismiss(self, owner: object, error: Exception) -> None:
        with self._mutex:
            futures = [future for future in self._waiting if self._owners[future] is owner]
        _fail(futures, error)

    def _watch(self) -> None:
        while True:
            bell = self._header.listen()
            with self._mutex:
                self._waiting = {f: wish for f, wish in self._waiting.items() if not f.done()}
                if not self._waiting:
                    self._pid = None
                    return
                waiting = self._waiting.copy()
            self._answer(waiting)
            resume = time.monotonic() + _LEAST_PAUSE_SECONDS * (1 + len(waiting) / 250)
            self._header.sleep(bell)
            time.sleep(max(resume - time.monotonic(), 0))

    def _answer(self, waiting: dict[Future[int], tuple[str, int]]) -> None:
        try:
            versions = {
                name: self._version(name) for name in {name for name, _ in waiting.values()}
            }
        except Exception as error:  # it belongs to the waiters, who would otherwise hang
            _fail(waiting, error)
            return
        for future, (name, newer_than) in waiting.items():
            if versions[name] > newer_than:
                with suppress(InvalidStateError):
                    future.set_result(versions[name])

    def _version(self, name: str) -> int:
        handle = self._lookup.find(name)
        return handle.version if handle else 0


def _fail(futures: Iterable[Future[int]], error: Exception) -> None:
    for future in futures:
        with suppress(InvalidStateError):
            future.set_exception(error)
