"""The SQLite database that says what a store holds, shared by threads, processes and forks.

Note [Transactions]
    Writers queue on an `flock`, since SQLite's own busy handler sleeps for milliseconds. A
    transaction also creates and removes files: it creates them before its commit and removes
    them after, so a kill can leave only a file without a row. It leaves the board's sequence
    odd as well, which tells the next writer to recover.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from io import FileIO
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from tensorwell_core.errors import Conflict, TensorwellError, Unavailable
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.store.board import Board
from tensorwell_core.store.directory import Directory, removed
from tensorwell_core.store.schema import SCHEMA, Row

P = ParamSpec("P")
T = TypeVar("T")

DAMAGED = "the store's catalog is damaged: save what can still be read, and start a new store"

# Space set aside so that a delete can still commit when another program fills the filesystem.
_BALLAST_BYTES = MiB
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_PRAGMAS = f"""
PRAGMA synchronous = OFF;
PRAGMA secure_delete = OFF;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -8192;
PRAGMA journal_size_limit = {4 * MiB};
"""
_HIGHEST_NUMBER = """
SELECT max(0, ifnull((SELECT max(max(id, written)) FROM storages), 0),
              ifnull((SELECT max(bound) FROM names), 0),
              ifnull((SELECT max(change) FROM unsettled), 0))
"""


class Effects:
    """What a transaction does outside the database."""

    __slots__ = ("charged", "created", "files", "on_commit", "removed")

    def __init__(self) -> None:
        self.charged = 0
        self.created: list[str] = []
        self.removed: list[str] = []
        self.on_commit: list[Callable[[], None]] = []
        self.files: list[FileIO] = []
        """Unlocked with the catalog and closed after it: the last close of a large one is slow."""


_IDLE = Effects()


class Catalog:
    def __init__(self, directory: Directory, lock_timeout: float) -> None:
        self.directory = directory
        self.lock_timeout = lock_timeout
        self.board = Board.of(directory)
        self.effects = _IDLE
        self.recoveries: list[Callable[[], int]] = []
        """Each removes what a killed transaction left, and says how many bytes that was."""
        self.recovered_bytes = 0
        self.mutex = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._lock_file: FileIO | None = None
        self._group_changes = -1
        with _registry_mutex:
            _catalogs.add(self)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        with self.mutex:
            try:
                return (self._connection or self._connect()).execute(sql, parameters).fetchall()
            except sqlite3.DatabaseError as error:
                if self.effects is not _IDLE:
                    raise  # `write` may try again
                raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        (self._connection or self._connect()).executemany(sql, rows)

    def write(self, change: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `change` as one transaction; twice, if the first found the filesystem full."""
        try:
            try:
                return self._transact(change, args, kwargs)
            except sqlite3.OperationalError as error:
                self._spend_ballast(error)
            return self._transact(change, args, kwargs, checkpoint=True)
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from error

    def recover(self) -> None:
        self.recovered_bytes += sum(recover() for recover in self.recoveries)
        self.effects.charged = self.board.charged

    def raise_counter(self) -> None:
        self.board.counter = max(self.board.counter, self.rows(_HIGHEST_NUMBER)[0][0])

    def share(self, file: int | str) -> None:
        """Give a new file the store's rights."""
        if self._group_changes != self.board.group_changes:
            self._group_changes = self.board.group_changes
            self.directory.rights.refresh()
        self.directory.rights.give(file)

    def keep_ballast(self) -> None:
        """Whatever adds to the store may not take the space that deletes rely on.

        Deleting a group logs every page that its members are on, so it grows with the catalog.
        """
        if self.board.ballast_spent:
            sql = """SELECT (page_count - freelist_count) * page_size
                     FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
            size = _BALLAST_BYTES + 2 * self.rows(sql)[0][0]
            with (
                pages.reporting_full(self.directory.path, size),
                self.open_file("ballast") as ballast,
            ):
                os.posix_fallocate(ballast.fileno(), 0, size)
                ballast.truncate(size)
            self.board.ballast_spent = False

    def open_file(self, name: str) -> FileIO:
        try:
            return descriptors.open_file(self.directory / name)
        except FileNotFoundError:
            raise removed() from None

    def disconnect(self) -> None:
        """Give up every descriptor. The next use opens them again."""
        with self.mutex:
            if self.effects is _IDLE:
                connection, lock_file = self._connection, self._lock_file
                self._connection = self._lock_file = None
                if connection:
                    connection.close()
                if lock_file:
                    lock_file.close()

    def __del__(self) -> None:
        with suppress(Exception):  # construction failed, or the interpreter is going down
            self.disconnect()

    def _transact(
        self,
        change: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        checkpoint: bool = False,
    ) -> T:
        """Waits without the mutex, so that a stopped writer holds up no reader and no fork."""
        effects, patience = Effects(), None
        try:
            while True:
                with self.mutex:
                    if self.effects is not _IDLE:
                        raise Conflict(
                            "a signal handler or finalizer cannot change the store while its "
                            "thread is in the middle of doing so"
                        )
                    try:
                        self.effects = effects  # from here on, `disconnect` closes nothing
                        self._lock_file = self._lock_file or self.open_file("board")
                        if locks.try_flock(self._lock_file.fileno(), fcntl.LOCK_EX):
                            if checkpoint:
                                self.rows("PRAGMA wal_checkpoint(RESTART)")
                            return self._commit(change, args, kwargs)
                    finally:  # no Python function comes before the unlock: Note [Interrupts]
                        try:
                            for file in effects.files:
                                fcntl.flock(file, fcntl.LOCK_UN)
                        finally:
                            self.effects = _IDLE
                            if self._lock_file:
                                fcntl.flock(self._lock_file, fcntl.LOCK_UN)
                patience = patience or locks.Patience(self.lock_timeout, "the catalog")
                patience.pause()
        finally:
            for file in effects.files:
                file.close()
            self.board.wake()

    def _commit(self, change: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        board, effects = self.board, self.effects
        connection = self._connection or self._connect()
        if board.sequence & 1:
            self.recover()
            board.sequence += 1
        effects.charged = board.charged
        board.sequence += 1
        try:
            # Readers take SQLite's write lock for a moment at times, and only this form waits.
            connection.execute("BEGIN IMMEDIATE")
            result = change(*args, **kwargs)
            connection.execute("COMMIT")
        except BaseException as error:
            connection.rollback()
            # An interrupt may have come after the commit: then recovery sorts out the files.
            if isinstance(error, TensorwellError | sqlite3.Error):
                _remove(effects.created)
                board.sequence += 1
            raise
        board.charged = effects.charged
        for action in effects.on_commit:
            action()
        _remove(effects.removed)
        board.sequence += 1
        return result

    def _connect(self) -> sqlite3.Connection:
        try:
            self._connection = self._open_database()
        except sqlite3.OperationalError as error:  # its log needs space as well
            self._spend_ballast(error)
            self._connection = self._open_database()
        return self._connection

    def _open_database(self) -> sqlite3.Connection:
        path = self.directory / "catalog.db"
        if not os.path.exists(path):
            raise removed()
        connection = sqlite3.connect(
            path, self.lock_timeout, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(_PRAGMAS + "SELECT 1 FROM leases LIMIT 1")
        except BaseException:
            connection.close()
            raise
        return connection

    def _spend_ballast(self, error: sqlite3.OperationalError) -> None:
        if error.sqlite_errorcode & 0xFF not in _NO_SPACE:
            raise error
        self.board.ballast_spent = True
        with suppress(FileNotFoundError):
            os.truncate(self.directory / "ballast", 0)

    def _explain(self, error: sqlite3.DatabaseError) -> TensorwellError:
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_PROTOCOL:
                return locks.timed_out("the catalog", self.lock_timeout)
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return pages.filesystem_full(self.directory.path, _BALLAST_BYTES)
            case sqlite3.SQLITE_CANTOPEN:
                return Unavailable(
                    "the store's catalog cannot be opened: check this user's rights to the "
                    "directory, its free inodes, and `ulimit -n`"
                )
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                return TensorwellError(DAMAGED)
        return TensorwellError(f"the store's catalog failed: {error}")


def create_database(directory: Directory) -> None:
    """Put an empty catalog in place whole, so that nobody ever opens half of one."""
    had_one = os.path.exists(directory / "board")
    if os.path.exists(directory / "catalog.db"):
        return
    if had_one:
        raise TensorwellError(
            "the store's catalog was removed from outside Tensorwell, and its names with it: "
            "remove the directory to start a new store"
        )
    with _registry_mutex, closing(sqlite3.connect(":memory:", isolation_level=None)) as draft:
        draft.executescript("PRAGMA page_size = 1024;" + SCHEMA)  # a commit logs whole pages
        image = bytearray(draft.serialize())
    image[18:20] = b"\2\2"  # the header's read and write versions: 2 means write-ahead log
    directory.make_file("catalog.db", bytes(image))


def _remove(paths: list[str]) -> None:
    for path in paths:
        try:  # noqa: SIM105 (this is in every put, and suppress takes microseconds)
            os.unlink(path)
        except FileNotFoundError:
            pass


# Note [Fork]
#     A SQLite connection must not cross a fork: a child that ignores it loses its own commits,
#     and one that closes it can hang. So a fork waits until no thread uses any catalog, and
#     closes them all. For the same reason nothing but SQLite may open the database file, since
#     any close drops the process's locks on it.
_catalogs: WeakSet[Catalog] = WeakSet()
_registry_mutex = threading.RLock()
_paused: list[Catalog] = []


def _before_fork() -> None:
    _registry_mutex.acquire()
    for catalog in list(_catalogs):
        catalog.mutex.acquire()
        _paused.append(catalog)
        catalog.disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop().mutex.release()
    _registry_mutex.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
