"""The kinds of argument that only a table's operations take."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, get_args

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.operations.fields import Kind, integer, specs_to_json
from tensorwell_core.table import spec
from tensorwell_core.table.limits import MAX_FIELDS
from tensorwell_core.table.manifest import Manifest
from tensorwell_core.table.values import parse_count


def _values(value: object) -> dict[str, Any]:
    """Only the table can check them."""
    if not isinstance(value, Mapping) or len(value) > 2 * MAX_FIELDS:
        raise InvalidArgument(f"expected a mapping of field to value, not {quote(value)}")
    return dict(value)


def _manifest(value: object) -> Manifest:
    return value if isinstance(value, Manifest) else Manifest.from_json(value)


def _take_number(value: object) -> int:
    if not 0 < (number := integer(value)) <= 1 << 53:
        raise InvalidArgument(f"a take's number lies between 1 and 2**53, unlike {number}")
    return number


def _schema(kind: str | list[str], example: object, **more: object) -> dict[str, Any]:
    return {"type": kind, "examples": [example], **more}


_FIELDS = _schema("object", {"obs": ["float32", [2]], "reward": "float32"})

Fields: TypeAlias = Annotated[spec.Fields, Kind(spec.parse_fields, _FIELDS, specs_to_json)]
Rows: TypeAlias = Annotated[int, Kind(spec.parse_rows, _schema("integer", 1000, minimum=1))]
WhenFull: TypeAlias = Annotated[
    spec.WhenFull,
    Kind(spec.parse_when_full, _schema("string", "overwrite", enum=get_args(spec.WhenFull))),
]
Count: TypeAlias = Annotated[int, Kind(parse_count, _schema("integer", 1, minimum=1))]
TakeNumber: TypeAlias = Annotated[int, Kind(_take_number, _schema("integer", 7, minimum=1))]
ReaderName: TypeAlias = Annotated[str, Kind(spec.check_reader_name, _schema("string", "workers"))]
Row: TypeAlias = Annotated[
    dict[str, Any],
    Kind(_values, _schema("object", {"obs": [0, 1], "reward": 0.5}), operand="members"),
]
Values: TypeAlias = Annotated[
    dict[str, Any],
    Kind(_values, _schema("object", {"obs": [[0, 1]], "reward": [0.5]}), operand="members"),
]
Numbers: TypeAlias = Annotated[
    Any, Kind(lambda value: value, _schema(["array", "number"], [0]), operand="data")
]
TableManifest: TypeAlias = Annotated[
    Manifest, Kind(_manifest, _schema("object", {}), Manifest.to_json)
]
