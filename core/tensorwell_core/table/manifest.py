"""A whole table as plain arrays and a JSON description, as files and backups keep it."""

from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import msgspec

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.table.limits import MAX_PRIORITY, MAX_READERS
from tensorwell_core.table.spec import Spec, check_reader_name

PRIORITIES = "__priorities__"

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Progress(msgspec.Struct):
    """A reader's place. Rows that were given out count as returned."""

    position: _Count
    returned: list[tuple[_Count, _Count, _Count]]
    """The first id, the id after the last, and the attempts so far."""
    missed: _Count


class _Document(msgspec.Struct):
    first_id: _Count
    length: _Count
    highest_priority: Annotated[float, msgspec.Meta(ge=1, le=MAX_PRIORITY)]
    readers: Annotated[dict[str, Progress], msgspec.Meta(max_length=MAX_READERS)]


class Manifest(NamedTuple):
    """All that a table holds, apart from its arrays."""

    spec: Spec
    first_id: int
    length: int
    highest_priority: float
    readers: dict[str, Progress]

    @classmethod
    def from_json(cls, document: Any) -> Self:
        try:
            found = msgspec.convert(document, _Document)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidArgument(f"this does not describe a table: {error}") from None
        spec = Spec.from_json(document)
        if found.length > spec.rows:
            raise InvalidArgument(f"a table of {spec.rows} rows cannot hold {found.length}")
        for name, reader in found.readers.items():
            check_reader_name(name)
            ends = [
                end for start, stop, _ in reader.returned for end in (start + 1, stop, stop + 1)
            ]
            ends += [reader.position + 1, found.first_id + found.length + 1]
            if any(earlier > later for earlier, later in pairwise(ends)):
                raise InvalidArgument(f"the rows of the reader {quote(name)} are out of order")
        return cls(spec, found.first_id, found.length, found.highest_priority, found.readers)

    def to_json(self) -> dict[str, Any]:
        rest = _Document(self.first_id, self.length, self.highest_priority, self.readers)
        document: dict[str, Any] = msgspec.to_builtins(rest)
        return self.spec.to_json() | document

    def layouts(self) -> dict[str, Layout]:
        """A column for each field, oldest row first, and then the priorities."""
        priorities = contiguous(dtypes.FLOAT64, (self.length,))
        return self.spec.columns(self.length) | {PRIORITIES: priorities}


class Dump(NamedTuple):
    """One version of a table."""

    manifest: Manifest
    members: dict[str, Array]
    """As `Manifest.layouts` describes them."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.members.values())
