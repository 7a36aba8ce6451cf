"""A store as one process has it open: its parts, wired together once per directory.

Beside the notes that clients read, a store keeps everything in one folder that is named after its
id. So if the directory is removed and made anew, processes of the old store cannot reach the new.
"""

import atexit
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from tensorwell_core.errors import (
    InvalidArgument,
    OutOfMemory,
    TensorwellError,
    Unauthorized,
    Unavailable,
)
from tensorwell_core.handle import Limit, Usage
from tensorwell_core.memory import host, pages
from tensorwell_core.memory.locks import KeyLock
from tensorwell_core.sizes import parse_size
from tensorwell_core.store import permissions
from tensorwell_core.store.allocator import Allocator
from tensorwell_core.store.attempts import Attempts
from tensorwell_core.store.backing import disk_directory, pool
from tensorwell_core.store.directory import Directory, Format, StrPath, locate
from tensorwell_core.store.durability import Durability
from tensorwell_core.store.index import database, ledgers, migration, receipts
from tensorwell_core.store.janitor import Janitor
from tensorwell_core.store.leases import LOAN, Leases
from tensorwell_core.store.lifetime import PROBES
from tensorwell_core.store.lookup import Lookup
from tensorwell_core.store.naming import Naming
from tensorwell_core.store.quotas import Quotas
from tensorwell_core.store.replicas import Copies
from tensorwell_core.store.storages import Storages
from tensorwell_core.store.waiters import Waiters

T = TypeVar("T")

FORMAT = Format("store", "format", 2)

_DEFAULT_LOCK_TIMEOUT = 30.0
_LONGEST_ROUND_SECONDS = 5.0
_NOTES = ("id", "token", "cluster")
_ID = "[0-9a-f]{32}"

_open_stores: WeakValueDictionary[tuple[str, str], "LocalStore"] = WeakValueDictionary()


class LocalStore(Storages):
    def __init__(self, directory: Directory, store_id: str) -> None:
        self.directory, self.id, self.lock_timeout = directory, store_id, _lock_timeout()
        home = directory.make_folder(f"store-{store_id}")
        migration.migrate(home, self.lock_timeout, partial(FORMAT.mark, directory))
        FORMAT.mark(directory)
        database.create(home)
        home.make_file("claims")
        home.make_file("ballast")
        db = database.Database(home, self.lock_timeout)
        self.janitor = Janitor(self._tidy_routinely)
        super().__init__(db, store_id, self.recover, self.janitor.remind)
        self.lookup = Lookup(self)
        self.quotas = Quotas(self)
        self.naming = Naming(self, self.lookup, self.quotas)
        self.durability = Durability(self, self.lookup, self.naming)
        self.allocator = Allocator(self, self.quotas, self.make_room)
        self.leases = Leases(self)
        self.copies = Copies(self)
        self.receipts = receipts.Receipts(db)
        self.attempts = Attempts(partial(db.open_file, "claims"), self.lock_timeout)
        self.tokens = ledgers.Tokens(db, self.writer.run)
        self.waiters = Waiters(db, self.lookup)
        self.users = self.recovered_bytes = 0
        if not self.header.counter:
            self.writer.run(self._initialise)
        with suppress(TensorwellError):  # a damaged store must open, so that it can be checked
            self.remind_if_untidy()

    @staticmethod
    def open(
        path: StrPath | None = None,
        capacity: int | str | None = None,
        disk_dir: StrPath | None = None,
        group: str | int | None = None,
    ) -> "LocalStore":
        """`group` opens the store to a Unix group, given by name or id, and it stays open."""
        limit = None if capacity is None else parse_size(capacity)
        group_id = None if group is None else permissions.group_id(group)
        if disk_dir:  # checked first, so that a refusal leaves no new store behind
            disk_directory.FORMAT.inspect(locate(disk_dir), group_id)
        store = _shared(locate(path), group_id)
        store.users += 1
        try:
            store.durability.enter()
            if group_id is not None:
                store.open_to(group_id)
            if disk_dir:
                store.durability.use(locate(disk_dir))
                store.remind_if_untidy()  # some of what it adopted may expire
            if limit is not None:
                store.writer.run(setattr, store.header, "capacity", limit)
        except BaseException:
            store.close()
            raise
        return store

    @property
    def exists(self) -> bool:
        """False once its directory was removed."""
        return os.path.exists(self.database.directory / database.FILE)

    @property
    def sequence(self) -> int:
        """Moves with every transaction."""
        return self.header.sequence

    @property
    def capacity(self) -> int:
        return self.header.capacity

    @property
    def clustered(self) -> bool:
        return bool(self.header.clustered)

    @clustered.setter
    def clustered(self, clustered: bool) -> None:
        self.header.clustered = clustered

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.janitor.stop(_LONGEST_ROUND_SECONDS)  # the caller may remove the directory next
            self.leave()
            self.janitor.stop()
            self._let_go()

    def leave(self) -> None:
        """Give back the pool: there may be nobody left to notice that it is idle."""
        with suppress(TensorwellError, OSError):
            if self._is_untidy():
                self.make_room()

    def open_to(self, group: int) -> None:
        """Let a Unix group use the store. Nobody makes files while this is done."""
        try:
            self.writer.run(self._open_to, group)
        except PermissionError as error:
            raise Unauthorized(f"only its owner can open {error.filename} to a group") from None
        self.directory.ownership.refresh()

    def key_lock(self) -> KeyLock:
        return KeyLock(self.database.open_file("claims"))

    def remind_if_untidy(self) -> None:
        """Take on what other processes have left, in case they are gone."""
        if self._is_untidy():
            self.janitor.remind()

    def settle(self, name: str | None = None) -> None:
        """After a name has changed: make that durable if it is on disk, and free the old file."""
        try:
            if self.durability.settle(name):
                self.writer.run(self.lifetime.sweep)
        except OutOfMemory as error:  # which would claim that nothing has changed
            raise Unavailable(
                f"the change was made, but may not be on disk yet: {error}"
            ) from error

    def tidy(self) -> None:
        """Unbind what has expired, and take back every storage that nobody has."""
        write = self.writer.run
        if (self.index.next_expiry() or float("inf")) <= time.time():
            while write(self.naming.expire):
                pass
        self.leases.reap(LOAN)
        if self.versions.lengthened:
            with suppress(OutOfMemory):  # what follows may make the room
                write(self.versions.record_lengths)
        if 0 < self.header.receipts_end <= time.time():
            write(self.receipts.prune)
        with suppress(Unavailable):  # what waits for the disk must not keep memory from coming back
            self.durability.settle()
        if self.index.loose(1) or self.header.sequence & 1:
            below = write(self.lifetime.sweep)
            while below is not None:
                below = write(self.lifetime.sweep, PROBES, below)

    def make_room(self, shed_for: int | None = None) -> bool:
        """Says whether a cached copy gave way, as one may for `shed_for` bytes."""
        self.writer.locked(self.budget.measure)  # this raises in a transaction, which cannot retry
        self.tidy()
        was_shed = shed_for is not None and self.copies.shed(shed_for)
        self._give_back(0)
        return was_shed

    def usage(self, prefix: str = "") -> Usage:
        self.tidy()
        return self.quotas.usage(prefix, self._between_commits(self._measure), self.limits())

    def limits(self) -> list[Limit]:
        return self._between_commits(self.quotas.limits) if self.header.limits else []

    def recover(self) -> None:
        """With the writers' lock, after a kill: recount, and remove the files that have no row."""
        self.audit.recount_totals()
        self.index.accounts.add_up()
        numbers = {storage.number for storage in self.audit.storages(on_disk=False)}
        self.recovered_bytes += self.memory.remove_strays(numbers) + self.durability.remove_strays()

    def _between_commits(self, read: Callable[[], T]) -> T:
        """The header's sums move during a transaction."""
        sequence = self.header.sequence
        result = read()
        return self.writer.run(read) if sequence & 1 or self.header.sequence != sequence else result

    def _measure(self) -> Usage:
        totals, capacity = self.header.totals, self.header.capacity
        used, held = totals.charged, self.index.unnamed_bytes()
        free = max(capacity - used - self.budget.overhead(), 0)
        counts = (totals.tensors, totals.groups, totals.disk)
        return Usage(used, used - held, held, self.header.pool_bytes, free, capacity, *counts)

    def _give_back(self, idle_seconds: float) -> None:
        """The pool's files, and the index's free pages."""
        self.memory.refilled.clear()
        if self.header.pool_length:
            self.writer.run(self.memory.pool.drain, idle_seconds)
        if self.database.has_slack():
            with suppress(OutOfMemory):
                while self.writer.run(self.database.trim):
                    pass
                self.database.shorten_file()
        self.budget.measure()

    def _initialise(self) -> None:
        """Of a new store, or one that has lost its header."""
        header = self.header
        if not header.counter:
            header.capacity = host.default_capacity(self.directory.path)
            header.ballast_spent = True  # so that the first allocation lays it down
            self.recover()
            header.disk_adopted = os.path.islink(self.disk.link)
            header.start_from_the_clock(self.audit.highest_number())
            self.audit.raise_versions(header.next_number())

    def _open_to(self, group: int) -> None:
        permissions.open_directory_to(self.directory.path, group)
        self.directory.ownership.refresh()
        if self.directory.ownership.group != group:
            if self.disk.is_visible:
                self.disk.records.open_to(group)
            # The marker comes last, since it says that all this was done.
            self.header.group_changes += 1
            for name in (f"store-{self.id}", *_NOTES, FORMAT.marker):
                permissions.open_tree_to(self.directory / name, group)

    def _is_untidy(self) -> bool:
        header = self.header
        return bool(
            header.sequence & 1  # its writer may have been killed
            or header.pool_length
            or self.versions.lengthened
            or 0 < header.receipts_end <= time.time()
            or self.index.loose(1)
            or self.durability.is_behind()
            or self.index.next_expiry()
            or self.holds.leases(LOAN)
            or self.database.has_slack()
        )

    def _tidy_routinely(self) -> bool:
        if not self.exists:
            return False
        try:
            self.tidy()
            self._give_back(pool.IDLE_SECONDS)
            return self._is_untidy()
        finally:
            if not self.users:  # it was closed meanwhile
                self._let_go()

    def _let_go(self) -> None:
        self.disk.leave()
        self.attempts.close()
        self.database.disconnect()


def _shared(path: str, group: int | None) -> LocalStore:
    with pages.reporting_full(path, 0):
        directory = Directory.prepare(path, FORMAT, group)
        key = (directory.path, _identify(directory))
        known = _open_stores.get(key)
        if known and not (known.users or known.database.has_its_header()):
            _open_stores.pop(key, None)
        store = _open_stores.get(key) or _open_stores.setdefault(key, LocalStore(directory, key[1]))
    store.directory.ownership.refresh()
    return store


def _identify(directory: Directory) -> str:
    """The store's id. If only that note was removed, its folder still tells."""
    store_id = os.urandom(16).hex()
    if not os.path.exists(directory / "id"):
        found = (re.fullmatch(f"store-({_ID})", name) for name in os.listdir(directory.path))
        store_id = next((match[1] for match in found if match), store_id)
    store_id = directory.keep_note("id", store_id)
    if not re.fullmatch(_ID, store_id):
        raise InvalidArgument(f"{directory.path} is not a store: its 'id' is not Tensorwell's")
    return store_id


def _lock_timeout() -> float:
    text = os.environ.get("TENSORWELL_LOCK_TIMEOUT") or _DEFAULT_LOCK_TIMEOUT
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise InvalidArgument(f"TENSORWELL_LOCK_TIMEOUT must be a number of seconds, not {text!r}")


@atexit.register
def _leave_all() -> None:
    for store in list(_open_stores.values()):
        if store.users and store.exists:
            store.leave()
