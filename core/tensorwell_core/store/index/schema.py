"""The index's tables, and the typed records in them.

A column exists where a query needs it. The rest of a record is one JSON array, `facts`, which is
quicker to read and write than as many columns.
"""

from functools import lru_cache
from typing import TypeAlias

import msgspec
from msgspec import Struct

from tensorwell_core import dtypes
from tensorwell_core.handle import Member, Role
from tensorwell_core.layout import Layout, strided
from tensorwell_core.rules.resizing import Dynamism

SCHEMA = """
CREATE TABLE storages (
    id INTEGER PRIMARY KEY,
    names INTEGER NOT NULL,             -- a group counts once, and so does each kept version
    holds INTEGER NOT NULL,             -- by leases, and as a copy for the cluster
    size INTEGER NOT NULL,
    on_disk INTEGER NOT NULL,
    facts TEXT NOT NULL
);
CREATE INDEX unnamed ON storages (holds) WHERE names = 0;
CREATE TABLE members (storage INTEGER PRIMARY KEY, manifest BLOB NOT NULL);

CREATE TABLE names (
    name TEXT PRIMARY KEY,
    storage INTEGER NOT NULL,
    kind TEXT NOT NULL,
    expires REAL NOT NULL,              -- zero for never
    facts TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX expiring ON names (expires) WHERE expires > 0;
CREATE INDEX collections ON names (kind, name) WHERE kind != 'tensor';
CREATE TABLE history (
    name TEXT NOT NULL,
    bound INTEGER NOT NULL,
    storage INTEGER NOT NULL,
    facts TEXT NOT NULL,
    PRIMARY KEY (name, bound)
) WITHOUT ROWID;
CREATE TABLE attributes (bound INTEGER PRIMARY KEY, attrs TEXT NOT NULL);

-- Names on the disk device whose record in the disk directory is not yet up to date.
CREATE TABLE unsettled (change INTEGER PRIMARY KEY, name TEXT NOT NULL, storage INTEGER NOT NULL);

CREATE TABLE leases (id TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE holds (
    lease TEXT NOT NULL,
    ticket TEXT NOT NULL,
    storage INTEGER NOT NULL,
    PRIMARY KEY (lease, ticket)
) WITHOUT ROWID;
CREATE TABLE copies (blob INTEGER PRIMARY KEY, storage INTEGER NOT NULL, role TEXT NOT NULL);

CREATE TABLE receipts (
    request TEXT NOT NULL,
    step INTEGER NOT NULL,
    number INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    lease TEXT NOT NULL,                -- of a client that says when it has its answer
    result TEXT NOT NULL,
    PRIMARY KEY (request, step)
) WITHOUT ROWID;

CREATE TABLE tokens (digest TEXT PRIMARY KEY, document TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE limits (
    prefix TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    evict INTEGER NOT NULL,
    account INTEGER NOT NULL
) WITHOUT ROWID;
"""

Charges: TypeAlias = dict[int, int]
"""For each limit's account, how many of a storage's names it covers. See Note [Accounts]."""


class StorageRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    id: int
    number: int
    """What its file is called in memory: files are recycled, and ids are not."""
    size: int
    """The bytes that it is charged."""
    names: int
    capacity: int
    layout: str
    """Of the tensor that it was made for. Its slot may have a newer length: Note [Slots]."""
    bound_bytes: int
    """That tensor's bytes at construction."""
    written: int = 0
    device: str = "shm"
    dynamism: Dynamism = "unbounded"
    deterministic: bool = True
    """How a deferred allocation is filled."""
    allocated: bool = True
    frozen: bool = False
    seed: int | None = None
    scope: str = ""
    """The prefix to which its maker's rights were limited."""
    start: int = 0
    """The length of the file's header."""
    file: str | None = None
    spec: str | None = None
    """Only a table has one."""
    members: int | None = None
    """How many, in a group. A group that is not frozen is a draft."""
    torn: bool = False
    """A process died, or was interrupted, while it wrote elements."""
    charges: Charges | None = None
    passing: bool = False
    """It receives a scoped token's upload, and so is no temporary although it has no name."""
    linked: bool = False
    """A name may have a layout of its own, so `layout` does not tell where an append begins."""
    pending: int = 0
    """As in a slot, for a write that found its own taken: Note [Slots]."""


class NameRecord(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    layout: str
    """Empty where it is the storage's own."""
    bound: int
    role: Role = "tensor"
    expires: float | None = None
    window: tuple[int, int] | None = None
    """The start and length of the part of a group's storage that this name sees."""
    has_attrs: bool = False
    key: str | None = None
    by_once: bool = False
    keep: int = 1


UNNAMED = NameRecord("", 0)
CLAIMED = NameRecord("claimed", 0)
"""Of a handle that brings a layout of its own."""


class Entry(Struct, gc=False):
    """A storage, and one of its names or none, as they were at the sequence `seen`."""

    seen: int
    storage: StorageRecord
    layout: Layout
    name: str | None = None
    record: NameRecord = UNNAMED
    attrs: str | None = None


encode = msgspec.json.Encoder().encode
_decode_storage = msgspec.json.Decoder(StorageRecord).decode
decode_name = msgspec.json.Decoder(NameRecord).decode


def read_storage(names: int, facts: str) -> StorageRecord:
    """From two columns of its row. The count of names there is the one that `check` repairs."""
    storage = _decode_storage(facts)
    storage.names = names
    return storage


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


def encode_members(members: dict[str, Member]) -> bytes:
    """In columns, with each layout once."""
    layouts: dict[Layout, int] = {}
    choices = [layouts.setdefault(layout, len(layouts)) for layout, _ in members.values()]
    starts = [start for _, start in members.values()]
    return msgspec.msgpack.encode([[*members], [*map(encode_layout, layouts)], choices, starts])


def decode_members(manifest: bytes) -> dict[str, Member]:
    keys, texts, choices, starts = msgspec.msgpack.decode(manifest)
    layouts = list(map(decode_layout, texts))
    return dict(zip(keys, map(Member, map(layouts.__getitem__, choices), starts), strict=True))
