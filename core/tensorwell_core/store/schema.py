"""The catalog's tables, and how their rows become handles."""

from functools import lru_cache
from typing import Any

from tensorwell_core import dtypes
from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.layout import Layout, strided
from tensorwell_core.store.directory import Format

FORMAT = Format("store", "format", 1)

SCHEMA = """
BEGIN;
CREATE TABLE storages (
    id INTEGER PRIMARY KEY,
    device TEXT NOT NULL,
    dynamism TEXT NOT NULL,
    capacity INTEGER NOT NULL,
    allocated INTEGER NOT NULL,
    frozen INTEGER NOT NULL,
    start INTEGER NOT NULL,             -- the length of the file's header
    written INTEGER NOT NULL,
    seed TEXT,                          -- unsigned, which SQLite's integers are not
    file TEXT,                          -- on the disk device; other files are named by id
    layout TEXT NOT NULL,               -- of the tensor it was made for, while that has no name
    bound_bytes INTEGER NOT NULL,       -- that tensor's bytes at construction
    deterministic INTEGER NOT NULL,     -- how a deferred allocation is filled
    size INTEGER NOT NULL,              -- the file's length in whole pages
    names INTEGER NOT NULL,             -- a group counts once
    holds INTEGER NOT NULL DEFAULT 0,
    pooled REAL NOT NULL DEFAULT 0      -- since when it waits for reuse
);
CREATE INDEX loose ON storages (pooled) WHERE names = 0 AND holds = 0;

CREATE TABLE names (
    name TEXT PRIMARY KEY,
    storage INTEGER NOT NULL,
    layout TEXT NOT NULL,
    bound INTEGER NOT NULL,
    role TEXT NOT NULL,
    expires REAL,
    window_start INTEGER,               -- the part of a group's storage that this name sees
    window_bytes INTEGER,
    detail                              -- a member's position, or a group's key
) WITHOUT ROWID;
CREATE INDEX expiring ON names (expires) WHERE expires IS NOT NULL AND role != 'member';

-- Names on the disk device whose record in the disk directory is not yet up to date.
CREATE TABLE unsettled (change INTEGER PRIMARY KEY, name TEXT NOT NULL, storage INTEGER NOT NULL);

CREATE TABLE leases (id TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE holds (
    lease TEXT NOT NULL,
    ticket TEXT NOT NULL,
    storage INTEGER NOT NULL,
    PRIMARY KEY (lease, ticket)
) WITHOUT ROWID;

CREATE TABLE receipts (
    request TEXT NOT NULL,
    step INTEGER NOT NULL,
    result TEXT NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (request, step)
) WITHOUT ROWID;
COMMIT;
"""

Row = tuple[Any, ...]

SELECT_HANDLE = """
SELECT s.id, s.device, s.dynamism, ifnull(n.window_bytes, s.capacity), s.allocated, s.frozen,
       ifnull(n.window_start, s.start), s.written, s.seed, s.file,
       n.layout, n.name, n.bound, n.role, n.expires
FROM names n JOIN storages s ON s.id = n.storage
"""
SELECT_UNNAMED = """
SELECT id, device, dynamism, capacity, allocated, frozen, start, written, seed, file,
       layout, NULL, 0, 'tensor', NULL
FROM storages
"""


def to_handle(row: Row) -> Handle:
    """From a row of either SELECT above."""
    (number, device, dynamism, capacity, allocated, frozen, start, written, seed, file) = row[:10]
    storage = Storage(
        number,
        DEVICES[device],
        dynamism,
        capacity,
        allocated == 1,
        frozen == 1,
        start,
        written,
        None if seed is None else int(seed),
        file,
    )
    return Handle(storage, decode_layout(row[10]), *row[11:])


def encode_seed(seed: int | None) -> str | None:
    return None if seed is None else str(seed)


@lru_cache(maxsize=1024)
def encode_layout(layout: Layout) -> str:
    """The dtype's name and item size, the offset, the sizes and then the strides."""
    numbers = (layout.dtype.itemsize, layout.offset, *layout.shape, *layout.strides)
    return f"{layout.dtype.name}:{','.join(map(str, numbers))}"


@lru_cache(maxsize=1024)
def decode_layout(text: str) -> Layout:
    name, _, numbers = text.rpartition(":")
    itemsize, offset, *dims = map(int, numbers.split(","))
    rank = len(dims) // 2
    return strided(dtypes.stored(name, itemsize), tuple(dims[:rank]), tuple(dims[rank:]), offset)
