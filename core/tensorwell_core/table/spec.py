"""What a table holds: its fields, how many rows, and what happens when it is full."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self, TypeAlias, get_args

from tensorwell_core.errors import Conflict, InvalidArgument, quote
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.lazy import cached_attribute
from tensorwell_core.names import check_name
from tensorwell_core.operations.fields import integer, specs, specs_to_json
from tensorwell_core.table.limits import (
    MAX_FIELDS,
    MAX_READER_NAME_BYTES,
    MAX_RESULT_BYTES,
    MAX_RESULT_ROWS,
    MAX_ROWS,
)

WhenFull: TypeAlias = Literal["overwrite", "wait"]
Fields: TypeAlias = dict[str, Layout]
"""The layout of one row's value, for each field."""


@dataclass(frozen=True)
class Spec:
    fields: Fields
    rows: int
    when_full: WhenFull

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            parse_fields(document.get("fields")),
            parse_rows(document.get("rows")),
            parse_when_full(document.get("when_full")),
        )

    @staticmethod
    def of(handle: Handle) -> "Spec":
        if handle.spec is None:
            raise InvalidArgument("this handle is not a table's")
        return parse_text(handle.spec)

    @property
    def text(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"))

    def to_json(self) -> dict[str, Any]:
        fields = specs_to_json(self.fields)
        return {"fields": fields, "rows": self.rows, "when_full": self.when_full}

    @cached_attribute
    def row_bytes(self) -> int:
        return sum(layout.nbytes for layout in self.fields.values())

    def columns(self, count: int) -> dict[str, Layout]:
        """The layouts of `count` rows."""
        return {key: contiguous(row.dtype, (count, *row.shape)) for key, row in self.fields.items()}

    def check_result(self, count: int) -> None:
        """Rows can be asked for more than once, so a result could be of any size."""
        if count > self.rows and (
            count > MAX_RESULT_ROWS or count * self.row_bytes > MAX_RESULT_BYTES
        ):
            raise InvalidArgument(
                f"{count} rows of {self.row_bytes} bytes are too many for one call: ask for at "
                f"most the table's {self.rows}, or for up to {MAX_RESULT_ROWS} rows and "
                f"{MAX_RESULT_BYTES} bytes"
            )

    def check_same(
        self, name: str, fields: Fields | None, rows: int | None, when_full: WhenFull | None
    ) -> None:
        """Raise unless the table is as a caller described it. The order of fields is free."""
        if fields is not None and fields != self.fields:
            key = next(k for k in self.fields | fields if self.fields.get(k) != fields.get(k))
            ours, theirs = _describe(self.fields.get(key)), _describe(fields.get(key))
            difference = f"{quote(key)} is {ours}, not {theirs}"
        elif rows not in (None, self.rows):
            difference = f"it has rows={self.rows}, not {rows}"
        elif when_full not in (None, self.when_full):
            difference = f"it has when_full={self.when_full!r}, not {when_full!r}"
        else:
            return
        raise Conflict(f"the table {name!r} exists with another spec: {difference}")


@lru_cache(maxsize=256)
def parse_text(text: str) -> Spec:
    return Spec.from_json(json.loads(text))


def parse_fields(value: object) -> Fields:
    if not isinstance(value, Mapping) or not 0 < len(value) <= MAX_FIELDS:
        raise InvalidArgument(
            f"expected 1 to {MAX_FIELDS} keys, each with a dtype or (dtype, shape), not "
            f"{quote(value)}"
        )
    fields = specs(value)
    for key in fields:
        if key.startswith("__") and key.endswith("__"):
            raise InvalidArgument(f"{quote(key)}: files use such keys, so a field cannot")
    return fields


def parse_rows(value: object) -> int:
    if not 0 < (rows := integer(value)) <= MAX_ROWS:
        raise InvalidArgument(f"a table has 1 to {MAX_ROWS} rows, not {rows}")
    return rows


def parse_when_full(value: Any) -> WhenFull:
    if not isinstance(value, str) or value not in get_args(WhenFull):
        raise InvalidArgument(f"{quote(value)} is neither 'overwrite' nor 'wait'")
    return "wait" if value == "wait" else "overwrite"


def check_reader_name(name: object) -> str:
    if len(check_name(name).encode()) > MAX_READER_NAME_BYTES:
        raise InvalidArgument(f"a reader's name has at most {MAX_READER_NAME_BYTES} bytes")
    return str(name)


def _describe(layout: Layout | None) -> str:
    return "absent" if layout is None else f"{layout.dtype} of shape {layout.shape}"
