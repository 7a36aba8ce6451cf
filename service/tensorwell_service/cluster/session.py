"""One worker's presence in etcd: a lease, and the keys that end with it."""

import json
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tensorwell_core.errors import Unavailable
from tensorwell_service.cluster.copies import Copies
from tensorwell_service.cluster.etcd import Etcd
from tensorwell_service.settings import Settings

FORMAT_VERSION = 1

_JOIN_SECONDS = 3.0


class Membership(NamedTuple):
    lease: int
    identity: str
    """The value of the cluster's `identity` key, which an emptied etcd would not have."""
    token: str


class Session:
    def __init__(self, etcd: Etcd, copies: Copies, settings: Settings) -> None:
        self.wake = threading.Event()
        self._etcd = etcd
        self._copies = copies
        self._settings = settings
        self.current: Membership | None = None
        self._has_tried = threading.Event()
        self._problem = "this node is still joining the cluster"
        self._renewed = 0.0
        self._litter: deque[tuple[str, str]] = deque()

    def membership(self) -> Membership:
        self._has_tried.wait(_JOIN_SECONDS)
        if self.current is None:
            raise Unavailable(self._problem)
        return self.current

    @contextmanager
    def holding(self, key: str) -> Iterator[str | None]:
        """Try to create a key that lasts for this block. If we did, gives its unique value."""
        marker = os.urandom(12).hex()
        try:
            ours = self._etcd.keep(key, marker, self.membership().lease) == marker
            yield marker if ours else None
        finally:
            self._litter.append((key, marker))
            self.wake.set()

    def maintain(self) -> None:
        """Join, or stay a member, and remove the keys that are no longer held."""
        etcd = self._etcd
        try:
            if time.monotonic() - self._renewed > self._settings.node_seconds / 5:
                started = time.monotonic()
                if self.current is None or not etcd.renew(self.current.lease):
                    self.current = None
                    self.current = self._join()
                self._renewed = started
        except Unavailable as error:
            self._problem = str(error)
            raise
        finally:
            self._has_tried.set()
        if self._litter:
            key, marker = self._litter[0]
            etcd.transact([etcd.delete(key)], [etcd.equals(key, marker)])
            self._litter.popleft()
            self.wake.set()

    def leave(self) -> None:
        if self.current:
            with suppress(Unavailable):  # then the lease runs out by itself
                self._etcd.revoke(self.current.lease)

    def _join(self) -> Membership:
        etcd, settings = self._etcd, self._settings
        proposal = json.dumps({"format": FORMAT_VERSION, "id": os.urandom(16).hex()})
        identity = etcd.keep("identity", proposal)
        cluster = json.loads(identity)
        if cluster["format"] != FORMAT_VERSION:
            raise Unavailable("a newer Tensorwell made this cluster: upgrade this node")
        self._copies.belong_to(cluster["id"])
        if settings.cluster_token:
            token = settings.cluster_token.get_secret_value()
        else:
            token = etcd.keep("token", secrets.token_hex(24))
        return Membership(etcd.grant(settings.node_seconds), identity, token)
