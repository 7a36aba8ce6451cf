"""One process's connection to the index, shared by its threads and never by its forks."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from io import FileIO
from itertools import starmap
from typing import Any, Protocol, TypeAlias
from weakref import WeakSet

from tensorwell_core.errors import OutOfMemory, TensorwellError, Unavailable
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.mutex import Mutex
from tensorwell_core.store.directory import Directory, removed
from tensorwell_core.store.header import Header
from tensorwell_core.store.index.schema import SCHEMA, StorageRecord, read_storage

Row: TypeAlias = tuple[Any, ...]

FILE = "index.db"
DAMAGED = "the store's index is damaged: save what can still be read, and start a new store"

# Space set aside so that a delete can still commit when another program fills the filesystem.
_BALLAST_BYTES = 2 * MiB
# The log starts over only once its pages are in the database, which may have to grow for them. So
# the ballast must be able to take a whole log.
_LOG_BYTES = _BALLAST_BYTES * 3 // 4
_BYTES_FOR_DELETES = _BALLAST_BYTES // 8
_MANY_ROWS = 32
_PAGE_BYTES = 1024  # a commit logs whole pages
_SLACK_PAGES = 1024
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_PRAGMAS = f"""
PRAGMA synchronous = OFF;
PRAGMA secure_delete = OFF;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -8192;
PRAGMA journal_size_limit = {_LOG_BYTES};
"""


class Database:
    def __init__(self, directory: Directory, lock_timeout: float) -> None:
        self.directory = directory
        self.lock_timeout = lock_timeout
        self.mutex = Mutex()
        self.is_busy = False
        """Whether the mutex's holder has, or is about to take, the writers' lock."""
        self.on_disconnect: list[Callable[[], None]] = []
        """Each empties a cache that must not outlast the connection, or cross a fork."""
        self._connection: sqlite3.Connection | None = None
        self._cursor: sqlite3.Cursor | None = None
        self._lock_file: FileIO | None = None
        self._changed_rows = 0
        if not os.path.exists(directory / "header"):
            _check_unused(directory)
        self.header = Header.of(directory)
        with _registry_mutex:
            _databases.add(self)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        with self.mutex:
            try:
                return (self._connection or self._connect()).execute(sql, parameters).fetchall()
            except sqlite3.DatabaseError as error:
                raise explain(error, self.directory, self.lock_timeout) from error

    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """With the writers' lock. Returns the number of rows."""
        try:
            return (self._cursor or self._connect()).execute(sql, parameters).rowcount
        except sqlite3.DatabaseError as error:
            raise explain(error, self.directory, self.lock_timeout) from error

    def begin(self) -> None:
        if self.header.ballast_spent:  # nothing is left to take a long log
            with suppress(OutOfMemory):
                self.shorten_file()
        # Readers take SQLite's write lock for a moment at times, and only this form waits.
        self.change("BEGIN IMMEDIATE")

    def commit(self, totals: bytes) -> None:
        """`totals` are the header's from before. Whatever has lowered one may use the ballast."""
        before = self._changed_rows
        self._changed_rows = now = (self._connection or self._connect()).total_changes
        may_outgrow_ballast = self.header.ballast_spent or not 0 <= now - before < _MANY_ROWS
        if may_outgrow_ballast and not self.header.totals.fell_since(totals):
            self._check_growth()
        self.change("COMMIT")

    def rollback(self) -> None:
        if self._connection:
            self._connection.rollback()

    def checkpoint(self) -> None:
        """Let the log start over, in the space that it has."""
        self.rows("PRAGMA wal_checkpoint(RESTART)")

    def lock_file(self) -> FileIO:
        self._lock_file = self._lock_file or self.open_file("header")
        return self._lock_file

    def has_its_header(self) -> bool:
        with suppress(FileNotFoundError):
            return os.stat(self.directory / "header").st_ino == self.header.inode
        return False

    def open_file(self, name: str) -> FileIO:
        try:
            return descriptors.open_file(self.directory / name)
        except FileNotFoundError:
            raise removed() from None

    def used_bytes(self) -> int:
        return int(self.rows("PRAGMA page_count")[0][0] - self._free_pages()) * _PAGE_BYTES

    def has_slack(self) -> bool:
        return self._free_pages() > _SLACK_PAGES

    def trim(self) -> bool:
        """In a transaction: give some free pages back. Says whether there are more."""
        self.rows(f"PRAGMA incremental_vacuum({_SLACK_PAGES // 4})")
        return self._free_pages() > 0

    def shorten_file(self) -> None:
        self.rows("PRAGMA wal_checkpoint(PASSIVE)")

    def lay_ballast(self) -> None:
        with (
            pages.reporting_full(self.directory.path, _BALLAST_BYTES),
            self.open_file("ballast") as ballast,
        ):
            os.posix_fallocate(ballast.fileno(), 0, _BALLAST_BYTES)
            ballast.truncate(_BALLAST_BYTES)
        self.header.ballast_spent = False

    def spend_ballast(self, error: BaseException | None) -> bool:
        """If `error` says that the database found no space."""
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _NO_SPACE:
            return False
        self.header.ballast_spent = True
        with suppress(FileNotFoundError):
            os.truncate(self.directory / "ballast", 0)
        return True

    def disconnect(self) -> None:
        """Give up every descriptor. The next use opens them again."""
        with self.mutex:
            if not self.is_busy:
                connection, lock_file = self._connection, self._lock_file
                self._connection = self._cursor = self._lock_file = None
                for forget in self.on_disconnect:
                    forget()
                if connection:
                    connection.close()
                if lock_file:
                    lock_file.close()

    def __del__(self) -> None:
        with suppress(Exception):  # construction failed, or the interpreter is going down
            self.disconnect()

    def _check_growth(self) -> None:
        """The database must find room for the log's pages, or no delete could."""
        length = self.rows("PRAGMA page_count")[0][0] * _PAGE_BYTES
        try:
            growth = length - os.path.getsize(self.directory / FILE)
        except FileNotFoundError:
            raise removed() from None
        if growth > (0 if self.header.ballast_spent else _LOG_BYTES):  # the log may grow as much
            pages.check_room(self.directory.path, 2 * growth + _BYTES_FOR_DELETES)

    def _free_pages(self) -> int:
        return int(self.rows("PRAGMA freelist_count")[0][0])

    def _connect(self) -> sqlite3.Connection:
        try:
            connection = self._open_database()
        except sqlite3.OperationalError as error:  # its log needs space as well
            if not self.spend_ballast(error):
                raise
            connection = self._open_database()
        self._connection, self._cursor = connection, connection.cursor()
        return connection

    def _open_database(self) -> sqlite3.Connection:
        if not os.path.exists(self.directory / FILE):
            raise removed()
        connection = connect(self.directory / FILE, self.lock_timeout)
        try:
            connection.executescript(_PRAGMAS + "SELECT 1 FROM leases LIMIT 1")
            if not self.has_its_header():  # from here on, `_check_unused` sees this process
                raise Unavailable("the store's header was removed from outside: open it again")
        except BaseException:
            connection.close()
            raise
        return connection


class Transaction(Protocol):
    on_commit: list[tuple[Any, ...]]
    on_rollback: list[tuple[Any, ...]]


class Queries:
    """The base of each class that has SQL."""

    def __init__(self, database: Database) -> None:
        self._database, self._header = database, database.header
        self._rows, self._change = database.rows, database.change

    def _storages(self, clauses: str, *parameters: object) -> list[StorageRecord]:
        rows = self._rows(f"SELECT names, facts FROM storages {clauses}", parameters)
        return list(starmap(read_storage, rows))


def connect(path: str, seconds: float) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=seconds, isolation_level=None, check_same_thread=False)


@contextmanager
def exclusively(directory: Directory, name: str, seconds: float) -> Iterator[sqlite3.Connection]:
    """Raises `Timeout` while another process has the database open."""
    try:
        with _registry_mutex, closing(connect(directory / name, seconds)) as connection:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            yield connection
    except sqlite3.DatabaseError as error:
        raise explain(error, directory, seconds) from error


@contextmanager
def drafting(directory: Directory, draft: str) -> Iterator[sqlite3.Connection]:
    """An empty index in a file of its own, so that nobody ever opens half of one."""
    path = directory.make_file(draft, replace=True)
    try:
        with _registry_mutex, closing(connect(path, 0)) as connection:
            connection.executescript(
                f"""PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;
                    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN; {SCHEMA}"""
            )
            yield connection
            connection.executescript("PRAGMA journal_mode = WAL")  # this commits first
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, sqlite3.DatabaseError):
            raise explain(error, directory, 0) from error
        raise


def create(directory: Directory) -> None:
    had_one = os.path.exists(directory / "header") or os.path.exists(directory / "board")
    if os.path.exists(directory / FILE):
        return
    if had_one:
        raise TensorwellError(
            "the store's index was removed from outside Tensorwell, and its names with it: "
            "remove the directory to start a new store"
        )
    draft = f".{FILE}.{os.urandom(8).hex()}"
    with drafting(directory, draft):
        pass
    try:
        with suppress(FileExistsError):
            os.link(directory / draft, directory / FILE)
    finally:
        os.unlink(directory / draft)


def explain(error: sqlite3.DatabaseError, directory: Directory, seconds: float) -> TensorwellError:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_PROTOCOL:
            return locks.timed_out("the index", seconds)
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            return pages.filesystem_full(directory.path, _BALLAST_BYTES)
        case sqlite3.SQLITE_CANTOPEN:
            return Unavailable(
                "the store's index cannot be opened: check this user's rights to the directory, "
                "its free inodes, and `ulimit -n`"
            )
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            return TensorwellError(DAMAGED)
    return TensorwellError(f"the store's index failed: {error}")


def _check_unused(directory: Directory) -> None:
    """With two headers, there would be two writers' locks, and look-ups that never end."""
    if os.path.exists(directory / f"{FILE}-shm"):  # or no process has ever been, or all left
        try:
            with exclusively(directory, FILE, 0):
                pass
        except TimeoutError:
            if not os.path.exists(directory / "header"):  # it may be a new store, just made
                raise Unavailable(
                    "the store's header was removed from outside while processes have it open: "
                    "stop them and its service, and it will be made again"
                ) from None


# Note [Fork]
#     A SQLite connection must not cross a fork: a child that ignores it loses its own commits,
#     and one that closes it can hang. So a fork waits until no thread uses any database, and
#     closes them all. For the same reason nothing but SQLite may open the database file, since
#     any close drops the process's locks on it.
_databases: WeakSet[Database] = WeakSet()
_registry_mutex = Mutex()
_paused: list[Database] = []


def _before_fork() -> None:
    _registry_mutex.acquire()
    for database in list(_databases):
        database.mutex.acquire()
        _paused.append(database)
        database.disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop().mutex.release()
    _registry_mutex.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
