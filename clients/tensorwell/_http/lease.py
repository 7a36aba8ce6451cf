"""Keeping remote storages alive for as long as this process has handles to them."""

import itertools
import math
import os
import re
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from weakref import WeakSet

from tensorwell._http.connection import Connection
from tensorwell._http.forks import Heirs
from tensorwell_core.documents import Document
from tensorwell_core.errors import TensorwellError
from tensorwell_core.mutex import Mutex
from tensorwell_core.prefetch import Prefetcher

# Releases wait this long for a request to ride on.
_LINGER_SECONDS = 0.05
_MOST_PER_REQUEST = 5000
_TIMEOUT_SECONDS = 5.0


class Hold:
    """The keeper of a remote storage: dropping it releases the storage."""

    __slots__ = ("_lease", "_ticket", "prefetcher")

    def __init__(self, lease: "Lease", ticket: str) -> None:
        self._lease = lease
        self._ticket = ticket
        self.prefetcher: Prefetcher | None = None
        """Of a group."""

    def __del__(self) -> None:
        self._lease.release(self._ticket)


class Lease:
    """Renewed by a thread that starts with the first hold. A forked child takes its own."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection = connection
        self._seconds = seconds
        self._held: dict[str, int] = {}
        self._heirs = Heirs()
        self._closed = False
        self._begin()
        _leases.add(self)

    def hold(self, ticket: str, storage_id: int) -> Hold:
        """Note a hold that the service has just made."""
        if not self._held:
            self._renewed = time.monotonic()
        self._held[ticket] = storage_id
        if self._thread is None:
            self._start_thread()
        return Hold(self, ticket)

    def release(self, ticket: str) -> None:
        """Called by the garbage collector, at any moment: so it takes no lock."""
        self._held.pop(ticket, None)
        self._released[ticket] = None
        self._wakes.put(None)

    def disown(self, ticket: str) -> None:
        """Release a hold that the service may have made without our knowing."""
        self.release(ticket)
        self._start_thread()

    def new_key(self) -> str:
        """An Idempotency-Key that no other request of any client has."""
        return f"{self._unique}{next(self._requests):x}"

    def note_answer(self, request: str) -> None:
        """Let the service forget a request that will never be retried."""
        self._answered[request] = None

    def news(self) -> Document:
        """What the next request should tell the service."""
        news: Document = {"id": self._id}
        if self._released and (tickets := self._heirs.unneeded(list(self._released))):
            news["release"] = tickets[:_MOST_PER_REQUEST]
        if self._answered:
            news["answered"] = list(self._answered)[:_MOST_PER_REQUEST]
        return news

    def delivered(self, news: Document) -> None:
        for ticket in news.get("release", ()):
            self._released.pop(ticket, None)
        for request in news.get("answered", ()):
            self._answered.pop(request, None)

    def adopt_after_fork(self) -> None:
        """A child holds what it inherited from its first request on. See Note [Heirs]."""
        if self._thread is None and self._held:
            self._start_thread()
            self._wakes.put(None)

    def close(self) -> None:
        self._closed = True
        self._wakes.put(None)
        if self._thread is None:
            self._heirs.stand_alone()
            self._connection.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(2 * _TIMEOUT_SECONDS)

    def _begin(self) -> None:
        self._unique = os.urandom(12).hex()
        host = re.sub(r"[^\w.-]", "-", socket.gethostname()[:63], flags=re.ASCII)
        self._id = f"{host}:{os.getpid()}:{self._unique}"  # so that `holders` can tell whose it is
        self._requests = itertools.count()
        self._released: dict[str, None] = {}
        self._answered: dict[str, None] = {}
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._renewed = -math.inf
        self._mutex = Mutex()
        self._thread: threading.Thread | None = None

    def _start_thread(self) -> None:
        with self._mutex:
            if self._thread is None:
                _end_with_worker(os.getpid())
                thread = threading.Thread(target=self._keep, name="tensorwell-lease", daemon=True)
                thread.start()
                self._thread = thread

    def _keep(self) -> None:
        while not self._closed:
            with suppress(Empty):
                self._wakes.get(timeout=min(self._seconds / 6, 1.0))
                time.sleep(0 if self._closed else _LINGER_SECONDS)
                while True:
                    self._wakes.get_nowait()
            self._heirs.look_in()
            is_due = time.monotonic() - self._renewed > self._seconds / 4
            if (is_due or "release" in self.news()) and not self._closed:
                with suppress(TensorwellError):  # the service is away, and we ask again soon
                    self._renew()
                    self._heirs.stand_alone()
        with suppress(TensorwellError):  # then the lease runs out by itself
            self._end()
        self._heirs.stand_alone()
        self._heirs.forget()
        self._connection.close()

    def _renew(self) -> None:
        started, news = time.monotonic(), self.news()
        may_have_ended = started - self._renewed > self._seconds * 0.9
        again = self._held.copy() if may_have_ended else {}
        document = {key: news[key] for key in news if key != "id"} | {"hold": again}
        self._connection.json("PUT", f"/v1/leases/{self._id}", document, 0, _TIMEOUT_SECONDS)
        self.delivered(news)
        self._renewed = started
        for ticket in again.keys() - self._held.copy():  # its release may have overtaken us
            self.release(ticket)

    def _end(self) -> None:
        if not self._heirs.look_in():
            self._connection.json("DELETE", f"/v1/leases/{self._id}", None, 0, _TIMEOUT_SECONDS)
            return
        for ticket in list(self._held):  # what children need lasts until the lease runs out
            self.release(ticket)
        self._renew()


_leases: WeakSet[Lease] = WeakSet()


@cache
def _end_with_worker(pid: int) -> None:
    """multiprocessing ends a forked worker without running `atexit`."""
    import multiprocessing.util

    def close_all() -> None:
        others = set(threading.enumerate()) - {threading.current_thread()}
        if all(thread.daemon for thread in others):  # or they go on, and need their holds
            for lease in list(_leases):
                lease.close()

    def arrange(_: object = None) -> None:
        multiprocessing.util.Finalize(None, close_all, exitpriority=-100)

    if multiprocessing.parent_process():
        arrange()
    else:  # a forkserver's worker unpickles its arguments before it knows that it is one
        multiprocessing.util.register_after_fork(_leases, arrange)


def _before_fork() -> None:
    for lease in list(_leases):
        if lease._thread and lease._held and not lease._closed:
            lease._heirs.before_fork(lease._held.copy())


def _after_fork_in_parent() -> None:
    for lease in list(_leases):
        lease._heirs.after_fork_in_parent()


def _after_fork_in_child() -> None:
    for lease in list(_leases):
        lease._heirs.after_fork_in_child()
        lease._begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
