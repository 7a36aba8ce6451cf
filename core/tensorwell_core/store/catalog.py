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
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.store.board import Board
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.schema import FORMAT_VERSION, SCHEMA, Row

P = ParamSpec("P")
T = TypeVar("T")

# Space set aside so that a delete can still commit when another program fills the filesystem.
_BALLAST_BYTES = MiB
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_PRAGMAS = "PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -8192;"


class Effects:
    """What a transaction does outside the database."""

    __slots__ = ("charged", "created", "descriptors", "on_commit", "removed")

    def __init__(self, charged: int) -> None:
        self.charged = charged
        self.created: list[str] = []
        self.removed: list[str] = []
        self.on_commit: list[Callable[[], None]] = []
        self.descriptors: list[int] = []
        """Closed once the locks are released, since the last close of a large file is slow."""


class Catalog:
    def __init__(self, directory: Directory, lock_timeout: float) -> None:
        self.directory = directory
        self.lock_timeout = lock_timeout
        self.board = Board.of(directory)
        self.effects = Effects(0)
        self.recoveries: list[Callable[[], object]] = []
        self.mutex = threading.RLock()
        self._writer = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._lock_fd: int | None = None
        with _registry_mutex:
            _catalogs.add(self)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        with self.mutex:
            return (self._connection or self._connect()).execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        (self._connection or self._connect()).executemany(sql, rows)

    def write(self, change: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `change` as one transaction; twice, if the first found the filesystem full."""
        try:
            return self._transact(change, *args, **kwargs)
        except sqlite3.OperationalError as error:
            self._spend_ballast(error)
        try:
            self.rows("PRAGMA wal_checkpoint(RESTART)")
            return self._transact(change, *args, **kwargs)
        except sqlite3.OperationalError as error:
            self._spend_ballast(error)
            raise pages.filesystem_full(self.directory.path, _BALLAST_BYTES) from error

    def restore_ballast(self) -> None:
        """Tensors may not take the space that deletes rely on."""
        with open(self.directory.make_file("ballast"), "r+b") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, _BALLAST_BYTES)
        self.board.ballast_spent = False

    def disconnect(self) -> None:
        """Give up every descriptor. The next use opens them again."""
        with self._writer, self.mutex:
            self._disconnect()

    def __del__(self) -> None:
        with suppress(Exception):  # construction failed, or the interpreter is going down
            self._disconnect()

    def _transact(self, change: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._writer.acquire(timeout=self.lock_timeout):
            raise locks.timed_out("the catalog", self.lock_timeout)
        effects = self.effects = Effects(0)
        try:
            lock_fd = self._lock_fd if self._lock_fd is not None else self._open_lock()
            try:
                locks.flock(lock_fd, fcntl.LOCK_EX, self.lock_timeout, "the catalog")
                with self.mutex:
                    return self._commit(change, *args, **kwargs)
            finally:
                fcntl.flock(lock_fd, fcntl.LOCK_UN)
        finally:
            self._writer.release()
            for fd in effects.descriptors:
                descriptors.close(fd)
            self.board.wake()

    def _commit(self, change: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        board, effects = self.board, self.effects
        connection = self._connection or self._connect()
        if board.sequence & 1:
            for recover in self.recoveries:
                recover()
            board.sequence += 1
        effects.charged = board.charged
        board.sequence += 1
        try:
            connection.execute("BEGIN")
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

    def _open_lock(self) -> int:
        try:
            self._lock_fd = os.open(self.directory / "board", os.O_RDONLY)
        except FileNotFoundError as error:
            raise Unavailable("the store's directory was removed") from error
        return self._lock_fd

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
            raise Unavailable("the store's directory was removed")
        connection = sqlite3.connect(
            path, self.lock_timeout, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(_PRAGMAS)
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version != FORMAT_VERSION:
                raise TensorwellError(
                    f"this store has format {version}, and this Tensorwell reads format "
                    f"{FORMAT_VERSION}: upgrade it, or use another directory"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def _spend_ballast(self, error: sqlite3.OperationalError) -> None:
        code = error.sqlite_errorcode & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise locks.timed_out("the catalog", self.lock_timeout) from error
        if code not in _NO_SPACE:
            raise error
        self.board.ballast_spent = True
        with suppress(FileNotFoundError):
            os.truncate(self.directory / "ballast", 0)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        if self._lock_fd is not None:
            os.close(self._lock_fd)
        self._connection = self._lock_fd = None


def create_database(directory: Directory) -> None:
    """Put an empty catalog in place whole, so that nobody ever opens half of one."""
    if os.path.exists(directory / "catalog.db"):
        return
    draft = sqlite3.connect(":memory:", isolation_level=None)
    try:
        draft.executescript("PRAGMA page_size = 1024;" + SCHEMA)  # a commit logs whole pages
        image = bytearray(draft.serialize())
    finally:
        draft.close()
    image[18:20] = b"\2\2"  # the header's read and write versions: 2 means write-ahead log
    directory.make_file("catalog.db", bytes(image))


def _remove(paths: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


# Note [Fork]
#     A SQLite connection must not cross a fork: a child that ignores it loses its own commits,
#     and one that closes it can hang. So a fork waits until no thread uses any catalog, and
#     closes them all. For the same reason nothing but SQLite may open the database file, since
#     any close drops the process's locks on it.
_catalogs: WeakSet[Catalog] = WeakSet()
_registry_mutex = threading.Lock()
_paused: list[Catalog] = []


def _before_fork() -> None:
    _registry_mutex.acquire()
    for catalog in list(_catalogs):
        catalog._writer.acquire()
        catalog.mutex.acquire()
        _paused.append(catalog)
        catalog._disconnect()


def _after_fork() -> None:
    while _paused:
        catalog = _paused.pop()
        catalog.mutex.release()
        catalog._writer.release()
    _registry_mutex.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
