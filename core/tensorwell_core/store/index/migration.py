"""From a store of format 1 to one of format 2. No storage's file moves.

Until its tables are dropped, the old catalog is the truth, so after a kill the work starts over.
From then on an old process can read nothing, and so cannot take new files for strays. The old
board stays: without it, such a process would start an empty catalog.
"""

import fcntl
import json
import os
import sqlite3
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from tensorwell_core import documents
from tensorwell_core.errors import Conflict, Timeout
from tensorwell_core.handle import Member
from tensorwell_core.limits import MAX_RECEIPTS
from tensorwell_core.memory import descriptors, holders, locks
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.header import Header
from tensorwell_core.store.index import database, receipts
from tensorwell_core.store.index.schema import (
    NameRecord,
    StorageRecord,
    decode_layout,
    encode,
    encode_members,
)

_CATALOG = "catalog.db"
_DRAFT = ".index.migrating"
# Sequence, spent ballast, counter, charged, capacity, the disk's adoption, and clustered.
_BOARD = struct.Struct("IIqqqqq")
_COPY_ROLES = {"\tcache": "cache", "\treplicas": "replica"}
_PATIENCE_SECONDS = 0.5


def migrate(home: Directory, lock_timeout: float, mark: Callable[[], None]) -> None:
    """`mark` raises the directory's format, which keeps old processes from opening it."""
    if not os.path.exists(home / _CATALOG):
        return
    with descriptors.open_file(home.make_file("board")) as board:
        locks.flock(board, fcntl.LOCK_EX, lock_timeout, "the store")
        if not os.path.exists(home / _CATALOG):
            return
        try:
            with database.exclusively(home, _CATALOG, _PATIENCE_SECONDS) as old:
                tables = old.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
                if drops := "".join(f"DROP TABLE {name};" for (name,) in tables.fetchall()):
                    _convert(home, old, board.read(_BOARD.size).ljust(_BOARD.size, b"\0"))
                    mark()
                    # A sequence that is odd ends all that an idle old process remembers.
                    os.pwrite(board.fileno(), b"\xff" * 4, 0)
                    old.executescript(f"PRAGMA secure_delete = OFF; BEGIN; {drops} COMMIT")
        except Timeout:
            raise _in_use(home) from None
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                os.unlink(home / (_CATALOG + suffix))


def _in_use(home: Directory) -> Conflict:
    users = ", ".join(map(str, holders.of_path(home / _CATALOG))) or "one out of this one's sight"
    return Conflict(
        "this store has format 1, and an older Tensorwell still has it open: stop its service and "
        f"the programs that use it ({users}), and it will be upgraded when it is next opened"
    )


def _convert(home: Directory, old: sqlite3.Connection, board: bytes) -> None:
    with database.drafting(home, _DRAFT) as new:
        _copy_storages(old, new, _copy_names(old, new))
        _copy_holds(old, new)
        new.executemany(
            "INSERT INTO unsettled VALUES (?, ?, ?)", old.execute("SELECT * FROM unsettled")
        )
    os.replace(home / _DRAFT, home / database.FILE)
    _, _, counter, _, capacity, disk_adopted, clustered = _BOARD.unpack(board)
    header = Header.of(home)
    if counter:  # or else the board was lost, and opening the store makes up for it
        header.capacity, header.disk_adopted, header.clustered = capacity, disk_adopted, clustered
        header.start_from_the_clock(counter)
        header.ballast_spent, header.sequence = True, 1  # the first writer counts the totals


def _copy_names(old: sqlite3.Connection, new: sqlite3.Connection) -> dict[int, int]:
    """Returns the number of members of each group's storage."""
    counts = {}
    sql = "SELECT n.*, start FROM names n JOIN storages ON id = storage WHERE role != 'member'"
    for name, storage, layout, bound, role, expires, *window, key, start in old.execute(sql):
        seen = None if window[0] is None else (window[0], window[1])
        record = NameRecord(layout, bound, role, expires, seen, key=key, by_once=key is not None)
        kind = "group" if role == "group" else "tensor"
        row = (name, storage, kind, expires or 0, encode(record).decode())
        new.execute("INSERT INTO names VALUES (?, ?, ?, ?, ?)", row)
        if role == "group":
            rows = old.execute(
                """SELECT name, layout, window_start FROM names
                   WHERE name > ? AND name < ? ORDER BY detail""",
                (f"{name}/", f"{name}0"),
            )
            members = {
                path[len(name) + 1 :]: Member(decode_layout(text), position - start)
                for path, text, position in rows
            }
            new.execute("INSERT INTO members VALUES (?, ?)", (storage, encode_members(members)))
            counts[storage] = len(members)
    return counts


def _copy_storages(
    old: sqlite3.Connection, new: sqlite3.Connection, members: dict[int, int]
) -> None:
    cursor = old.execute("SELECT * FROM storages WHERE NOT pooled")
    columns = [column[0] for column in cursor.description]
    for values in cursor:
        row = dict(zip(columns, values, strict=True))
        holds, _ = row.pop("holds"), row.pop("pooled")
        row |= {flag: bool(row[flag]) for flag in ("allocated", "frozen", "deterministic")}
        row["seed"] = None if row["seed"] is None else int(row["seed"])
        storage = StorageRecord(
            number=row["id"], members=members.get(row["id"]), linked=True, **row
        )
        facts, on_disk = encode(storage).decode(), storage.file is not None
        new.execute(
            "INSERT INTO storages VALUES (?, ?, ?, ?, ?, ?)",
            (storage.id, storage.names, holds, storage.size, on_disk, facts),
        )


def _copy_holds(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    for lease, expires in old.execute("SELECT * FROM leases"):
        if lease not in _COPY_ROLES:
            new.execute("INSERT INTO leases VALUES (?, ?)", (lease, expires))
    for lease, ticket, storage in old.execute("SELECT * FROM holds ORDER BY lease DESC"):
        if lease not in _COPY_ROLES:
            new.execute("INSERT INTO holds VALUES (?, ?, ?)", (lease, ticket, storage))
        elif not new.execute(
            "INSERT OR IGNORE INTO copies VALUES (?, ?, ?)",
            (int(ticket), storage, _COPY_ROLES[lease]),
        ).rowcount:  # it was caught between the two roles
            new.execute("UPDATE storages SET holds = holds - 1 WHERE id = ?", (storage,))
    for request, step, result, expires in old.execute(
        "SELECT * FROM receipts WHERE expires > ? ORDER BY expires DESC LIMIT ?",
        (time.time(), MAX_RECEIPTS),
    ):
        receipt = receipts.encode(documents.to_handle(json.loads(result)))
        row = (receipts.digest("", request), step, int(expires) + 1, receipt)
        new.execute("INSERT INTO receipts VALUES (?, ?, 0, ?, '', ?)", row)
