"""One worker's presence in etcd: a lease, and the keys that end with it."""

import json
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tensorwell_core.errors import Unavailable
from tensorwell_core.store.local import LocalStore
from tensorwell_service.cluster import identity, node_store
from tensorwell_service.cluster.etcd import Clause, Entry, Etcd
from tensorwell_service.settings import Settings

_JOIN_SECONDS = 5.0


class Admission(NamedTuple):
    lease: int
    identity: str
    token: str


@dataclass
class Marker:
    value: str
    is_there: bool = True
    """False once the key is known to have another value, and so needs no removing."""


class Presence:
    def __init__(self, etcd: Etcd, store: LocalStore, settings: Settings) -> None:
        self.wake = threading.Event()
        self.wake.set()
        self.current: Admission | None = None
        self._etcd = etcd
        self._store = store
        self._settings = settings
        self._has_tried = threading.Event()
        self._problem = "this node is still joining the cluster"
        self._renewed = 0.0
        self._interruptions = 0
        self._litter: deque[tuple[str, str]] = deque()

    def admission(self) -> Admission:
        self._has_tried.wait(_JOIN_SECONDS)
        if (current := self.current) is None:
            raise Unavailable(self._problem)
        return current

    def read(self, steps: Sequence[Clause]) -> list[list[Entry]]:
        """From the cluster that this node joined: an emptied etcd must not pass for it."""
        etcd = self._etcd
        answer = etcd.transact(steps, [etcd.equals("identity", self.admission().identity)])
        if not answer.succeeded:
            self._problem = "etcd no longer has the cluster that this node joined"
            self.current = None
            raise Unavailable(self._problem)
        return answer.found

    @contextmanager
    def holding(self, key: str) -> Iterator[Marker]:
        """Try to create a key, with a unique value, that lasts for this block."""
        marker = Marker(os.urandom(12).hex())
        try:
            found = self._etcd.keep(key, marker.value, self.admission().lease)
            marker.is_there = found == marker.value
            yield marker
        finally:
            if marker.is_there:
                self._litter.append((key, marker.value))
                self.wake.set()

    def maintain(self) -> None:
        """Join, or stay a member, and remove the keys that are no longer held."""
        etcd, started = self._etcd, time.monotonic()
        is_due = started - self._renewed > self._settings.node_seconds / 5
        try:
            if is_due or self.current is None or self._interruptions != etcd.interruptions:
                self._interruptions = etcd.interruptions
                self._renew()
                self._renewed = started
        finally:
            self._has_tried.set()
        if self._litter:
            key, marker = self._litter[0]
            etcd.transact([etcd.delete(key)], [etcd.equals(key, marker)])
            self._litter.popleft()
            self.wake.set()

    def _renew(self) -> None:
        if (current := self.current) is None or not self._etcd.renew(current.lease):
            try:
                self.current = self._join()
            except Unavailable as error:
                self._problem, self.current = str(error), None
                raise

    def _join(self) -> Admission:
        etcd, settings = self._etcd, self._settings
        cluster = identity.establish(etcd)
        node_store.belong_to(self._store, json.loads(cluster)["id"])
        if settings.cluster_token:
            token = settings.cluster_token.get_secret_value()
        else:
            token = etcd.keep("token", secrets.token_hex(24))
        return Admission(etcd.grant(settings.node_seconds), cluster, token)
