"""The kinds of argument that operations take.

Each is parsed here and nowhere else, from Python and from JSON alike, so that a mistake raises the
same error on every path.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from tensorwell_core import attributes, devices, dtypes, names
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Layout, Shape, contiguous
from tensorwell_core.limits import MAX_GROUP_MEMBERS, MAX_INT64, MAX_KEPT_VERSIONS, MAX_RANK
from tensorwell_core.rules import indexing, literals, memory_formats, resizing, scalars
from tensorwell_core.sizes import parse_size
from tensorwell_core.stream import Stream

Operand: TypeAlias = Literal["ref", "template", "data", "members"]


@dataclass(frozen=True, eq=False)
class Kind:
    parse: Callable[[Any], Any]
    schema: dict[str, Any]
    """JSON Schema, with an example."""
    to_json: Callable[[Any], Any] = lambda value: value
    operand: Operand | None = None
    """How it holds tensors or their data, which a transport carries in its own way."""


class Earlier(NamedTuple):
    """The result of an earlier step of the same batch."""

    step: int


def integer(value: Any) -> int:
    if type(value) is not int:
        if _is_boolean(value) or not hasattr(value, "__index__"):
            raise InvalidArgument(f"{quote(value)} is not an integer")
        try:
            value = operator.index(value)
        except TypeError as error:
            raise InvalidArgument(f"{quote(value)} is not an integer") from error
    if value.bit_length() > 64:
        raise InvalidArgument(f"{quote(value)} overflows 64 bits")
    return int(value)


def _is_boolean(value: Any) -> bool:
    """Python's, or any library's tensor of them."""
    if isinstance(value, int | np.integer):
        return isinstance(value, bool)
    return str(getattr(value, "dtype", "")).endswith("bool")


def integers(value: Any) -> Shape:
    is_sequence = isinstance(value, (tuple, list, range))
    if not (is_sequence or (isinstance(value, np.ndarray) and value.ndim)):
        return (integer(value),)
    if len(value[: MAX_RANK + 1]) > MAX_RANK:
        raise InvalidArgument(f"a tensor has at most {MAX_RANK} dimensions")
    return tuple(map(integer, value))


def version(value: Any) -> int:
    if not 0 <= (number := integer(value)) <= MAX_INT64:
        raise InvalidArgument(f"{number} is negative or too large")
    return number


def _byte_count(value: Any) -> int:
    return parse_size(value) if isinstance(value, str) else version(value)


def real(value: Any) -> float:
    number = scalars.parse(value)
    if isinstance(number, complex) or (isinstance(number, int) and number.bit_length() > 1000):
        raise InvalidArgument(f"{quote(value)} is not a real number that a float can hold")
    return float(number)


def seconds(value: Any) -> float:
    if isinstance(value, bool) or not real(value) >= 0:
        raise InvalidArgument(f"{quote(value)} is not a number of seconds")
    return real(value)


def _ttl(value: Any) -> float:
    if not 0 < seconds(value) < math.inf:
        raise InvalidArgument(f"a lifetime is positive and finite, and {quote(value)} is not")
    return seconds(value)


def flag(value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise InvalidArgument(f"{quote(value)} is neither true nor false")
    return bool(value)


def _dynamism(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in get_args(resizing.Dynamism):
        raise InvalidArgument(f"{quote(value)} is not one of {get_args(resizing.Dynamism)}")
    return value.lower()


def key(value: Any) -> str:
    if not isinstance(value, str) or len(value) > 4096 or not value.isprintable():
        raise InvalidArgument(f"{quote(value)} is not a printable string of up to 4096 characters")
    return str.__str__(value)  # msgspec encodes no subclass, such as NumPy's


def _index(value: Any) -> indexing.Index:
    return indexing.parse(value) if isinstance(value, str) else indexing.normalize(value)


def _ref(value: Any) -> Any:
    if isinstance(value, (Handle, Earlier)):
        return value
    if not isinstance(value, str):
        raise InvalidArgument(f"expected a tensor of this store, not {type(value).__name__}")
    return names.check_name(value)


def _template(value: Any) -> Any:
    return value if isinstance(value, Layout) else _ref(value)


def is_literal(value: Any) -> bool:
    return isinstance(value, literals.LITERAL) and not isinstance(value, Earlier | np.generic)


def _data(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        native = dtypes.of_numpy(value.dtype).numpy
        # NumPy's `isnative` overlooks the byte order of a structure's fields that are arrays.
        return value.astype(native) if native.names and value.dtype != native else value
    if is_literal(value):
        return literals.widest(value)
    return value if isinstance(value, Stream) else _ref(value)


def _members(value: Any) -> dict[str, Any]:
    """Members that are the same memory, read the same way, become the same object."""
    if not isinstance(value, Mapping):
        raise InvalidArgument(
            f"a group maps keys to tensors, and a {type(value).__name__} does not"
        )
    if len(value) > MAX_GROUP_MEMBERS:
        raise InvalidArgument(f"a group has at most {MAX_GROUP_MEMBERS} members, not {len(value)}")
    members: dict[str, Any] = {}
    distinct: dict[object, Any] = {}
    for key, member in value.items():
        try:
            data = _data(member)
        except InvalidArgument as error:
            raise InvalidArgument(f"{quote(key)}: {error}") from None
        members[names.check_name(key)] = distinct.setdefault(_identity(data), data)
    return members


def _keep(value: Any) -> int:
    if not 1 <= (count := integer(value)) <= MAX_KEPT_VERSIONS:
        raise InvalidArgument(f"a name keeps 1 to {MAX_KEPT_VERSIONS} versions, not {count}")
    return count


def specs(value: Any) -> dict[str, Layout]:
    """Each is a dtype, for one value, or a dtype and a shape."""
    if not isinstance(value, Mapping) or len(value) > MAX_GROUP_MEMBERS:
        raise InvalidArgument(f"specs map up to {MAX_GROUP_MEMBERS} keys to (dtype, shape)")
    layouts = {}
    for key, spec in value.items():
        if isinstance(spec, Layout):
            spec = spec.dtype, spec.shape  # noqa: PLW2901
        is_pair = isinstance(spec, tuple | list) and len(spec) == 2
        dtype, shape = spec if is_pair else (spec, ())
        try:
            layouts[names.check_name(key)] = contiguous(dtypes.resolve(dtype), integers(shape))
        except InvalidArgument as error:
            raise InvalidArgument(f"{quote(key)}: {error}") from None
    return layouts


def specs_to_json(layouts: dict[str, Layout]) -> dict[str, Any]:
    return {key: [layout.dtype.name, layout.shape] for key, layout in layouts.items()}


def _identity(data: Any) -> object:
    if isinstance(data, np.ndarray):
        return (data.ctypes.data, data.shape, data.strides, data.dtype)
    if isinstance(data, Handle):
        return (data.storage.id, data.storage.start, data.layout)
    return data


def _text(example: str, **more: Any) -> dict[str, Any]:
    return {"type": "string", "examples": [example], **more}


def _number(example: float, **more: Any) -> dict[str, Any]:
    return {
        "type": "integer" if isinstance(example, int) else "number",
        "examples": [example],
        **more,
    }


_LIST = {"type": "array", "items": {"type": "integer"}, "maxItems": MAX_RANK}
_SCALAR = {
    "description": 'A number, a boolean, "nan", "inf", "-inf" or {"real": 1, "imag": 2}.',
    "type": ["number", "boolean", "string", "object"],
    "examples": [1.5],
}
_REF = {
    "description": 'A name or, in a batch, {"result": STEP}.',
    "type": ["string", "object"],
    "examples": ["x"],
}
_DATA = {"description": "Nested lists of numbers, or a tensor's name.", "examples": [[[1, 2, 3]]]}
_ATTRS = {"type": "object", "examples": [{"units": "m"}]}
_BYTES = {"type": ["integer", "string"], "examples": ["64 KiB"]}
_MEMBERS = {"type": "object", "additionalProperties": _DATA, "examples": [{"bias": [0.5]}]}
_SPECS = {
    "type": "object",
    "additionalProperties": {"type": ["array", "string"], "items": {}},
    "examples": [{"weight": ["float32", [2, 3]]}],
}
_FORMATS = get_args(memory_formats.MemoryFormat)

Integer: TypeAlias = Annotated[int, Kind(integer, _number(1))]
Dim: TypeAlias = Annotated[int, Kind(integer, _number(0))]
Sizes: TypeAlias = Annotated[Shape, Kind(integers, _LIST | {"examples": [[2, 3]]})]
Dims: TypeAlias = Annotated[Shape, Kind(integers, _LIST | {"examples": [[1, 0]]})]
Strides: TypeAlias = Annotated[Shape, Kind(integers, _LIST | {"examples": [[3, 1]]})]
Real: TypeAlias = Annotated[float, Kind(real, _number(0.5), scalars.to_json)]
Scalar: TypeAlias = Annotated[scalars.Scalar, Kind(scalars.parse, _SCALAR, scalars.to_json)]
Flag: TypeAlias = Annotated[bool, Kind(flag, {"type": "boolean", "examples": [True]})]
Seed: TypeAlias = Annotated[int, Kind(lambda value: integer(value) % 2**64, _number(7))]
Version: TypeAlias = Annotated[int, Kind(version, _number(0, minimum=0))]
Attrs: TypeAlias = Annotated[str, Kind(attributes.to_text, _ATTRS, attributes.from_text)]
Keep: TypeAlias = Annotated[int, Kind(_keep, _number(3, minimum=1, maximum=MAX_KEPT_VERSIONS))]
Specs: TypeAlias = Annotated[dict[str, Layout], Kind(specs, _SPECS, specs_to_json)]
ByteCount: TypeAlias = Annotated[int, Kind(_byte_count, _BYTES)]
Ttl: TypeAlias = Annotated[float, Kind(_ttl, _number(60.0, exclusiveMinimum=0))]
Name: TypeAlias = Annotated[str, Kind(names.check_name, _text("x", minLength=1))]
Prefix: TypeAlias = Annotated[str, Kind(names.check_prefix, _text("model/"))]
Key: TypeAlias = Annotated[str, Kind(key, _text("v2"))]
Index: TypeAlias = Annotated[indexing.Index, Kind(_index, _text("0:1,::2"), indexing.render)]
DType: TypeAlias = Annotated[dtypes.DType, Kind(dtypes.resolve, _text("float32"), str)]
Device: TypeAlias = Annotated[
    devices.Device,
    Kind(devices.resolve, _text("shm", enum=list(devices.DEVICES)), operator.attrgetter("name")),
]
Dynamism: TypeAlias = Annotated[
    resizing.Dynamism, Kind(_dynamism, _text("unbounded", enum=get_args(resizing.Dynamism)))
]
MemoryFormat: TypeAlias = Annotated[
    memory_formats.MemoryFormat,
    Kind(memory_formats.parse, _text("contiguous_format", enum=_FORMATS)),
]

Source: TypeAlias = Array | Stream | Handle | str | Earlier
Ref: TypeAlias = Annotated[Handle | str | Earlier, Kind(_ref, _REF, operand="ref")]
Template: TypeAlias = Annotated[
    Layout | Handle | str | Earlier, Kind(_template, _REF, operand="template")
]
Data: TypeAlias = Annotated[Source, Kind(_data, _DATA, operand="data")]
Members: TypeAlias = Annotated[dict[str, Source], Kind(_members, _MEMBERS, operand="members")]
