"""Keeping remote storages alive for as long as this process has handles to them."""

import math
import os
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from tensorwell._http.connection import Connection
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import TensorwellError
from tensorwell_core.handle import Handle

# Releases wait this long for a request to ride on.
_LINGER_SECONDS = 0.05
_MOST_PER_REQUEST = 5000
_TIMEOUT_SECONDS = 5.0


class Hold:
    """The keeper of a remote storage: dropping it releases the storage."""

    __slots__ = ("_lease", "_ticket", "contents", "whole")

    def __init__(self, lease: "Lease", ticket: str) -> None:
        self._lease = lease
        self._ticket = ticket
        self.whole: Handle | None = None
        """For a group, its whole storage; and `contents`, if that was downloaded."""
        self.contents: Array | None = None

    def __del__(self) -> None:
        self._lease.release(self._ticket)


class Lease:
    """Renewed by a thread that starts with the first hold. A forked child takes its own."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection = connection
        self._seconds = seconds
        self._held: dict[str, int] = {}
        self._closed = False
        self._begin()

    def hold(self, ticket: str, storage_id: int) -> Hold:
        """Note a hold that the service has just made."""
        if not self._held:
            self._renewed = time.monotonic()
        self._held[ticket] = storage_id
        self._start_thread()
        return Hold(self, ticket)

    def release(self, ticket: str) -> None:
        """Called by the garbage collector, at any moment: so it takes no lock."""
        self._held.pop(ticket, None)
        self._released[ticket] = None
        self._wakes.put(None)

    def note_answer(self, request: str) -> None:
        """Let the service forget a request that will never be retried."""
        self._answered[request] = None

    def news(self) -> Document:
        """What the next request should tell the service."""
        self.adopt_after_fork()
        return {
            "id": self._id,
            "release": list(self._released)[:_MOST_PER_REQUEST],
            "answered": list(self._answered)[:_MOST_PER_REQUEST],
        }

    def delivered(self, news: Document) -> None:
        for ticket in news["release"]:
            self._released.pop(ticket, None)
        for request in news["answered"]:
            self._answered.pop(request, None)

    def adopt_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._begin()
            if self._held:
                self._renew()
                self._start_thread()

    def close(self) -> None:
        self._closed = True
        self._wakes.put(None)
        thread = self._thread if self._pid == os.getpid() else None
        if thread is None:
            self._connection.close()
        elif thread is not threading.current_thread():
            thread.join(2 * _TIMEOUT_SECONDS)

    def _begin(self) -> None:
        self._pid, self._id = os.getpid(), os.urandom(12).hex()
        self._released: dict[str, None] = {}
        self._answered: dict[str, None] = {}
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._renewed = -math.inf
        self._mutex = threading.Lock()
        self._thread: threading.Thread | None = None

    def _start_thread(self) -> None:
        with self._mutex:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._keep, name="tensorwell-lease", daemon=True
                )
                self._thread.start()

    def _keep(self) -> None:
        while not self._closed:
            with suppress(Empty):
                self._wakes.get(timeout=min(self._seconds / 6, 1.0))
                time.sleep(0 if self._closed else _LINGER_SECONDS)
                while True:
                    self._wakes.get_nowait()
            is_due = time.monotonic() - self._renewed > self._seconds / 4
            if (is_due or self._released) and not self._closed:
                with suppress(TensorwellError):  # the service is away, and we ask again soon
                    self._renew()
        with suppress(TensorwellError):  # then the lease runs out by itself
            self._connection.json("DELETE", f"/v1/leases/{self._id}", None, 0, _TIMEOUT_SECONDS)
        self._connection.close()

    def _renew(self) -> None:
        started, news = time.monotonic(), self.news()
        may_have_ended = started - self._renewed > self._seconds * 0.9
        document = {
            "release": news["release"],
            "answered": news["answered"],
            "hold": self._held.copy() if may_have_ended else {},
        }
        self._connection.json("PUT", f"/v1/leases/{self._id}", document, 0, _TIMEOUT_SECONDS)
        self.delivered(news)
        self._renewed = started
