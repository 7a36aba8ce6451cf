"""What a backup says about its names and its files: `manifest.json`."""

import zlib
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import msgspec
from msgspec import Struct

from tensorwell_core import dtypes
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Role
from tensorwell_core.layout import Layout, Shape, strided
from tensorwell_core.rules.resizing import Dynamism
from tensorwell_service.tokens import Grant

_NAME, _CHECKSUM = "manifest.json", "manifest.crc32"

FileName: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]
Attrs: TypeAlias = dict[str, Any] | None


class File(Struct):
    nbytes: int
    xxh3_64: str


class Geometry(Struct, array_like=True):
    """A `Layout`."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(layout.dtype.name, layout.shape, layout.strides, layout.offset)

    def layout(self) -> Layout:
        return strided(dtypes.resolve(self.dtype), self.shape, self.strides, self.offset)


class TensorName(Struct, omit_defaults=True):
    name: str
    geometry: Geometry
    role: Role = "tensor"
    attrs: Attrs = None
    expires: float | None = None


class Values(Struct):
    """Where a storage's elements are in the backup, row-major, and where they go in the storage."""

    file: FileName
    key: str
    geometry: Geometry


class Tensors(Struct, omit_defaults=True):
    """A storage and its names."""

    names: list[TensorName]
    capacity: int
    values: Values | None = None
    device: str = "shm"
    dynamism: Dynamism = "unbounded"
    deferred: bool = False


class MemberLink(Struct):
    """A name outside a group for one of its members, or for a view of one."""

    name: TensorName
    group: FileName
    """The first file of the group's version."""
    key: str
    device: str


class Version(Struct, omit_defaults=True):
    files: Annotated[list[FileName], msgspec.Meta(min_length=1)]
    """Versions that are one storage, as links are, have the same files."""
    device: str = "shm"
    attrs: Attrs = None
    key: str | None = None
    by_once: bool = False


class Group(Struct, omit_defaults=True):
    name: str
    versions: Annotated[list[Version], msgspec.Meta(min_length=1)]
    """Oldest first."""
    longest_key_bytes: int
    keep: int = 1
    expires: float | None = None


class Table(Struct, omit_defaults=True):
    name: str
    file: FileName
    """As `save` writes it, with priorities, readers and attributes."""
    expires: float | None = None


class Limit(Struct):
    prefix: str
    size: int
    evict: bool


class Manifest(Struct, tag_field="format", tag=2):
    created: float
    files: dict[FileName, File] = {}
    tensors: list[Tensors] = []
    groups: list[Group] = []
    member_links: list[MemberLink] = []
    tables: list[Table] = []
    limits: list[Limit] = []
    tokens: dict[str, Grant] = {}
    """By their hashes."""
    left_out: dict[str, str] = {}
    """The names that could not be read, or of which a version could not, and why."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            text, checksum = (folder / _NAME).read_bytes(), (folder / _CHECKSUM).read_bytes()
        except FileNotFoundError as error:
            raise InvalidArgument(f"{folder} is damaged: {error.filename} is missing") from None
        if checksum.strip() != b"%08x" % zlib.crc32(text):
            raise InvalidArgument(f"{folder} is damaged: {_NAME} has changed since it was written")
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise InvalidArgument(f"{folder} is from another Tensorwell: {error}") from None

    def write(self, folder: Path) -> None:
        (folder / _NAME).write_bytes(text := msgspec.json.encode(self))
        (folder / _CHECKSUM).write_bytes(b"%08x\n" % zlib.crc32(text))

    @property
    def names(self) -> list[str]:
        names = [name.name for storage in self.tensors for name in storage.names]
        names += [link.name.name for link in self.member_links]
        return names + [group.name for group in self.groups] + [it.name for it in self.tables]

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files.values())
