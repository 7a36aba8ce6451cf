"""A name's version as etcd has it, and a group's list of members.

A tensor's blob is its row-major bytes. A group's is its storage, followed by its manifest.
"""

import zlib

import msgspec

from tensorwell_core import dtypes
from tensorwell_core.binding import Kind
from tensorwell_core.blueprint import GroupPlan
from tensorwell_core.devices import SHM
from tensorwell_core.handle import GroupHandle, Handle, Member, Storage
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import KiB
from tensorwell_service.cluster.etcd import Entry

MAX_ATTRS_BYTES = 256 * KiB
"""A put writes them twice, escaped, and etcd takes requests of 1.5 MiB."""

# Room for over a thousand members. Every node hears of every record, and etcd keeps a history.
_INLINE_MANIFEST_BYTES = 16 * KiB


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Kind
    blob: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    attrs: str | None = None
    version: int = 0
    expires: float | None = None
    seed: int | None = None
    manifest: bytes | None = None
    """A compressed copy of a group's, unless it is large: a listing then needs no other node."""

    def handle(self) -> Handle:
        """A far one: its storage id is the blob's."""
        layout = contiguous(dtypes.stored(self.dtype, self.itemsize), self.shape)
        storage = Storage(self.blob, SHM, "static", layout.nbytes, frozen=True, seed=self.seed)
        return Handle(
            storage, layout, self.name, self.version, self.kind, self.expires, attrs=self.attrs
        )

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def decode(entry: Entry) -> "Record":
        document = msgspec.json.decode(entry.value or "")
        if "storage" in document:  # format 1, where the version was etcd's revision
            blob = document["storage"]["id"]
            document |= {"kind": document["role"], "blob": blob, "version": entry.revision}
        return msgspec.convert(document, Record)


class _Member(msgspec.Struct):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    start: int


class Manifest(msgspec.Struct):
    members: dict[str, _Member]
    key: str | None
    by_once: bool | None = None
    """Format 1 does not say, and then only the key can tell."""

    @staticmethod
    def of(plan: GroupPlan) -> "Manifest":
        described = {
            name: _Member(layout.dtype.name, layout.dtype.itemsize, layout.shape, start)
            for name, (layout, start) in plan.members.items()
        }
        return Manifest(described, plan.key, plan.by_once)

    @staticmethod
    def decode(text: bytes) -> "Manifest":
        return msgspec.json.decode(text, type=Manifest)

    @staticmethod
    def within(record: Record) -> "Manifest | None":
        return Manifest.decode(zlib.decompress(record.manifest)) if record.manifest else None

    def encode(self) -> tuple[bytes, bytes | None]:
        """For the blob, and for the record."""
        text = msgspec.json.encode(self)
        compressed = zlib.compress(text)
        return text, compressed if len(compressed) <= _INLINE_MANIFEST_BYTES else None

    def group(self, whole: Handle) -> GroupHandle:
        members = {
            name: Member(contiguous(dtypes.stored(m.dtype, m.itemsize), m.shape), m.start)
            for name, m in self.members.items()
        }
        by_once = self.key is not None if self.by_once is None else self.by_once
        return GroupHandle(whole, members, self.key, by_once)
