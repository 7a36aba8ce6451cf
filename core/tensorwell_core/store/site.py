"""A store as one process has it open: its parts, wired together once per directory.

Beside the notes that clients read, a store keeps everything in one folder that is named after its
id. So if the directory is removed and made anew, processes of the old store cannot reach the new.
"""

import atexit
import os
import re
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from tensorwell_core.errors import (
    InvalidArgument,
    OutOfMemory,
    TensorwellError,
    Unauthorized,
    Unavailable,
)
from tensorwell_core.handle import Handle, Usage
from tensorwell_core.memory import host, pages
from tensorwell_core.memory.locks import KeyLock
from tensorwell_core.store import access, tables
from tensorwell_core.store.allocator import Allocator
from tensorwell_core.store.catalog import Catalog, create_database
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.disk import Disk
from tensorwell_core.store.janitor import Janitor
from tensorwell_core.store.leases import Leases
from tensorwell_core.store.namespace import Namespace
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.receipts import Receipts
from tensorwell_core.store.reclaimer import POOL_IDLE_SECONDS, Reclaimer
from tensorwell_core.store.schema import FORMAT
from tensorwell_core.store.waiting import Waiters

_DEFAULT_LOCK_TIMEOUT = 30.0
_NOTES = ("id", "token", "cluster")
_ID = "[0-9a-f]{32}"

_sites: WeakValueDictionary[tuple[str, str], "Site"] = WeakValueDictionary()


class Site:
    def __init__(self, directory: Directory, store_id: str) -> None:
        self.directory = directory
        self.id = store_id
        home = directory.make_folder(f"store-{store_id}")
        create_database(home)
        home.make_file("claims")
        home.make_file("ballast")
        self.catalog = catalog = Catalog(home, _lock_timeout())
        self.pins = Pins(catalog)
        self.janitor = Janitor(self._tidy_routinely)
        self.reclaimer = Reclaimer(catalog, self.pins, self.janitor.remind)
        self.receipts = Receipts(catalog)
        self.names = Namespace(
            catalog, self.pins, self.reclaimer, self.receipts, self.janitor.remind
        )
        self.disk = Disk(catalog, self.names, store_id)
        self.leases = Leases(catalog, self.pins, self.reclaimer)
        self.allocator = Allocator(
            catalog,
            self.pins,
            self.reclaimer,
            self.disk,
            self.janitor.remind,
            self.make_room,
            self.leases.shed_cache,
        )
        self.waiters = Waiters(catalog)
        self.users = 0
        self._unannounced: set[int] = set()
        self.last_edit: tuple[int, Handle, int | None] | None = None
        """The sequence after an in-place call, its tensor, and that storage's count of names."""
        if not catalog.board.counter:
            catalog.write(self._initialise)
        self.remind_if_untidy()

    @staticmethod
    def open(path: str, group: int | None = None) -> "Site":
        with pages.reporting_full(path, 0):
            directory = Directory.prepare(path, FORMAT, group)
            key = (directory.path, _identify(directory))
            site = _sites.get(key) or _sites.setdefault(key, Site(directory, key[1]))
        site.directory.rights.refresh()
        site.disk.enter()
        site.users += 1
        return site

    @property
    def exists(self) -> bool:
        """False once its directory was removed."""
        return os.path.exists(self.catalog.directory / "catalog.db")

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.janitor.stop()
            self.leave()
            self.janitor.stop()
            self._let_go()

    def leave(self) -> None:
        """Give back the pool: there may be nobody left to notice that it is idle."""
        with suppress(TensorwellError, OSError):
            if self._is_untidy():
                self.make_room()

    def set_capacity(self, capacity: int) -> None:
        self.catalog.write(setattr, self.catalog.board, "capacity", capacity)

    def open_to(self, group: int) -> None:
        """Let a Unix group use the store. Nobody makes files while this is done."""
        try:
            self.catalog.write(self._open_to, group)
        except PermissionError as error:
            raise Unauthorized(f"only its owner can open {error.filename} to a group") from None
        self.directory.rights.refresh()

    def key_lock(self) -> KeyLock:
        return KeyLock(self.catalog.open_file("claims"))

    def remind_if_untidy(self) -> None:
        """Take on what other processes have left, in case they are gone."""
        if self._is_untidy():
            self.janitor.remind()

    def announce_later(self, storage_id: int) -> None:
        """For an in-place write whose own transaction failed."""
        self._unannounced.add(storage_id)
        self.janitor.remind()

    def settle(self, name: str | None = None) -> None:
        """After a name has changed: make that durable if it is on disk, and free the old file."""
        try:
            if self.disk.is_used and self.disk.settle(name):
                self.catalog.write(self.reclaimer.sweep)
        except OutOfMemory as error:  # which would claim that nothing has changed
            raise Unavailable(
                f"the change was made, but may not be on disk yet: {error}"
            ) from error

    def tidy(self) -> None:
        """Unbind what has expired, and take back every storage that nobody has."""
        catalog = self.catalog
        for storage_id in self._unannounced.copy():
            catalog.write(tables.raise_version, catalog, storage_id)
            self._unannounced.discard(storage_id)
        if (self.names.next_expiry() or float("inf")) <= time.time():
            while catalog.write(self.names.expire):
                pass
        with suppress(Unavailable):  # what waits for the disk must not keep memory from coming back
            self.disk.settle()
        if self.reclaimer.has_loose(pooled=False) or catalog.board.sequence & 1:
            below = catalog.write(self.reclaimer.sweep)
            while below is not None:
                below = catalog.write(self.reclaimer.sweep, below=below)

    def make_room(self) -> None:
        self.tidy()
        self.catalog.write(self.reclaimer.drain_pool)

    def usage(self) -> Usage:
        self.tidy()
        [(named, held, pooled, disk)] = self.catalog.rows(
            """SELECT ifnull(sum(size * (file IS NULL AND names > 0)), 0),
                      ifnull(sum(size * (file IS NULL AND names = 0 AND NOT pooled)), 0),
                      ifnull(sum(size * (pooled > 0)), 0),
                      ifnull(sum(size * (file IS NOT NULL)), 0)
               FROM storages"""
        )
        sql = "SELECT count(*), ifnull(sum(role = 'group'), 0) FROM names"
        [(names, groups)] = self.catalog.rows(sql)
        capacity = self.catalog.board.capacity
        free = max(capacity - named - held, 0)
        return Usage(
            named + held, named, held, pooled, free, capacity, names - groups, groups, disk
        )

    def _initialise(self) -> None:
        board = self.catalog.board
        if not board.counter:
            board.capacity = host.default_capacity(self.directory.path)
            board.ballast_spent = True  # so that the first allocation lays it down
            self.catalog.recover()  # the board may be all that is new
            self.catalog.raise_counter()
            board.disk_adopted = os.path.islink(self.catalog.directory / "disk")
            board.next_number()

    def _open_to(self, group: int) -> None:
        access.open_directory_to(self.directory.path, group)
        self.directory.rights.refresh()
        if self.directory.rights.group != group:
            self.disk.open_to(group)
            # The marker comes last, since it says that all this was done.
            self.catalog.board.group_changes += 1
            for name in (f"store-{self.id}", *_NOTES, FORMAT.marker):
                access.open_tree_to(self.directory / name, group)

    def _is_untidy(self) -> bool:
        killed_writer = bool(self.catalog.board.sequence & 1)
        if (
            killed_writer
            or self._unannounced
            or self.reclaimer.has_loose()
            or self.disk.is_behind()
        ):
            return True
        return self.names.next_expiry() is not None

    def _tidy_routinely(self) -> bool:
        if not self.exists:
            return False
        try:
            self.tidy()
            if self.reclaimer.has_loose():
                self.catalog.write(self.reclaimer.drain_pool, POOL_IDLE_SECONDS)
            return self._is_untidy()
        finally:
            if not self.users:  # it was closed meanwhile
                self._let_go()

    def _let_go(self) -> None:
        self.disk.leave()
        self.catalog.disconnect()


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
    for site in list(_sites.values()):
        if site.users and site.exists:
            site.leave()
