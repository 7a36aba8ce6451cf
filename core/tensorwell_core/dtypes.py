"""The table of element types. A package adds a row through a `tensorwell.dtypes` entry point."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import ml_dtypes
import numpy as np

from tensorwell_core import numpy_names
from tensorwell_core.errors import InvalidArgument, quote

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "opaque"]


def is_little_endian(numpy: np.dtype[Any]) -> bool:
    """`isnative`, which also looks into a structure's fields that are arrays."""
    return numpy.isnative and (numpy.names is None or numpy == numpy.newbyteorder("="))


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DType:
    """An element type. `fill` is one element as deterministic `empty` leaves it, little-endian."""

    name: str
    numpy: np.dtype[Any]
    fill: bytes
    kind: Kind = "opaque"
    safetensors: str | None = None
    itemsize: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "numpy", np.dtype(self.numpy))
        object.__setattr__(self, "itemsize", self.numpy.itemsize)
        if not (isinstance(self, _Described) or re.fullmatch(r"[a-z][a-z0-9_]*", self.name)):
            raise InvalidArgument(f"a dtype's name is made of a-z, 0-9 and _: {quote(self.name)}")
        if self.kind not in get_args(Kind):
            raise InvalidArgument(f"a dtype's kind is one of {get_args(Kind)}: {quote(self.kind)}")
        if self.numpy.hasobject or self.numpy.subdtype or not is_little_endian(self.numpy):
            raise InvalidArgument(f"dtype {self.name} needs plain little-endian elements")
        if not 0 < len(self.fill) == self.itemsize:
            raise InvalidArgument(f"dtype {self.name} needs a fill of {self.itemsize} bytes")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.name,)


class _Described(DType):
    """A row that is made from its name when it is needed: there is no end to such dtypes."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Described) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


def _row(name: str, kind: Kind, fill: int, safetensors: str | None) -> DType:
    numpy = np.dtype(getattr(ml_dtypes, name, name))
    return DType(name, numpy, fill.to_bytes(numpy.itemsize, "little"), kind, safetensors)


BUILT_IN = (
    _row("bool", "bool", 1, "BOOL"),
    _row("int8", "int", 0x7F, "I8"),
    _row("int16", "int", 0x7FFF, "I16"),
    _row("int32", "int", 0x7FFF_FFFF, "I32"),
    _row("int64", "int", 0x7FFF_FFFF_FFFF_FFFF, "I64"),
    _row("uint8", "uint", 0xFF, "U8"),
    _row("uint16", "uint", 0xFFFF, "U16"),
    _row("uint32", "uint", 0xFFFF_FFFF, "U32"),
    _row("uint64", "uint", 0xFFFF_FFFF_FFFF_FFFF, "U64"),
    _row("float16", "float", 0x7E00, "F16"),
    _row("bfloat16", "float", 0x7FC0, "BF16"),
    _row("float32", "float", 0x7FC0_0000, "F32"),
    _row("float64", "float", 0x7FF8_0000_0000_0000, "F64"),
    _row("float8_e4m3fn", "float", 0x7F, "F8_E4M3"),
    _row("float8_e5m2", "float", 0x7F, "F8_E5M2"),
    _row("float8_e4m3fnuz", "float", 0x80, "F8_E4M3FNUZ"),
    _row("float8_e5m2fnuz", "float", 0x80, "F8_E5M2FNUZ"),
    _row("float8_e8m0fnu", "float", 0xFF, "F8_E8M0"),
    _row("complex32", "complex", 0x7E00, None),
    _row("complex64", "complex", 0x7FC0_0000, "C64"),
    _row("complex128", "complex", 0x7FF8_0000_0000_0000, None),
)


def _packed(name: str, nbytes: int, safetensors: str) -> DType:
    """NumPy has no such type, so an element is a structure whose one field has the dtype's name."""
    field = (name, "u1") if nbytes == 1 else (name, "u1", nbytes)
    return DType(name, np.dtype([field]), bytes(nbytes), "opaque", safetensors)


# Floats of less than a byte, and how many of them make one element.
PACKED = {
    _packed("float4_e2m1fn_x2", 1, "F4"): 2,
    _packed("float6_e2m3fn_x4", 3, "F6_E2M3"): 4,
    _packed("float6_e3m2fn_x4", 3, "F6_E3M2"): 4,
}

_ALIASES = {
    "int16": "short i16",
    "int32": "int i32",
    "int64": "long i64",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float16": "half fp16",
    "bfloat16": "bf16",
    "float32": "float fp32 f32",
    "float64": "double fp64 f64",
    "complex32": "chalf",
    "complex64": "cfloat",
    "complex128": "cdouble",
}
_AMBIGUOUS = {
    "i8": "int64 to NumPy and int8 to safetensors",
    "u8": "uint64 to NumPy and uint8 to safetensors; for text, write '<U8'",
    "f8": "float64 to NumPy and an 8-bit float to safetensors",
    "f16": "float128 to NumPy and float16 to safetensors",
}

_by_name = {row.name: row for row in (*BUILT_IN, *PACKED)}
_by_name |= {alias: _by_name[name] for name, names in _ALIASES.items() for alias in names.split()}
_by_numpy = {row.numpy: row for row in (*BUILT_IN, *PACKED)}

BOOL, UINT8, INT64 = _by_name["bool"], _by_name["uint8"], _by_name["int64"]
FLOAT32, FLOAT64, COMPLEX64 = _by_name["float32"], _by_name["float64"], _by_name["complex64"]

# As in PyTorch, where Python's own types stand for the widest dtypes.
_PYTHON_TYPES = {bool: BOOL, int: INT64, float: FLOAT64, complex: _by_name["complex128"]}


def resolve(spec: object) -> DType:
    """The row for a name, a NumPy dtype or scalar type, or a torch dtype."""
    if isinstance(spec, DType):  # by its name, which is all that other processes get
        spec = spec.name
    if isinstance(spec, str):
        return _by_name.get(spec) or _named(spec)
    if isinstance(spec, np.dtype):
        return of_numpy(spec)
    if isinstance(spec, type) and issubclass(spec, np.generic):
        with suppress(TypeError):  # an abstract one, such as numpy.floating
            return of_numpy(np.dtype(spec))
    if isinstance(spec, type) and spec in _PYTHON_TYPES:
        return _PYTHON_TYPES[spec]
    if type(spec).__module__ == "torch":
        return _named(str(spec))
    raise InvalidArgument(f"dtype must be a name, a NumPy or a torch dtype, not {quote(spec)}")


def of_numpy(numpy: np.dtype[Any]) -> DType:
    """The row for a NumPy dtype of either byte order."""
    if row := _by_numpy.get(numpy):
        return row
    native = numpy if numpy.hasobject else numpy.newbyteorder("=")
    for row in (*_by_numpy.values(), *_plugins().rows.values()):
        if row.numpy == native:
            return row
    return _described(native)


def stored(name: str, itemsize: int) -> DType:
    """The row for a stored tensor, or a stand-in, so that listing never needs a plugin."""
    row = _by_name.get(name) or _from_numpy_name(name) or _plugins().rows.get(name)
    if row and row.itemsize == itemsize:
        return row
    return DType(name, np.dtype((np.void, itemsize)), bytes(itemsize))


def differ_in_unit(source: DType, target: DType) -> bool:
    """Both are dates, or both durations."""
    kind = target.numpy.kind
    return kind in "mM" and source.numpy.kind == kind and source.numpy != target.numpy


def check_cast(source: DType, target: DType) -> None:
    if "opaque" in (source.kind, target.kind) and source.numpy != target.numpy:
        is_string = source.numpy.kind in "SU" and source.numpy.kind == target.numpy.kind
        if is_string and source.itemsize < target.itemsize:
            return
        raise InvalidArgument(
            f"{source} cannot be converted to {target}: an opaque dtype holds no numbers; "
            "convert an array with astype, or read the same bytes as another dtype with view"
        )


def _named(spec: str) -> DType:
    name = spec.strip().lower()
    for module in ("torch.", "numpy.", "np."):
        name = name.removeprefix(module)
    if name in _AMBIGUOUS:
        raise InvalidArgument(f"dtype {spec!r} is ambiguous: it means {_AMBIGUOUS[name]}")
    if row := _by_name.get(name) or _from_numpy_name(spec.strip()) or _plugins().rows.get(name):
        return row
    examples = ("datetime64[ns]", "timedelta64[s]", "<U5", "|S5", "[('x', '<f4')]")
    known = ", ".join([*(row.name for row in _by_numpy.values()), *examples, *_plugins().rows])
    raise InvalidArgument(
        f"unknown dtype {quote(spec)}; if a package provides it (a tensorwell.dtypes entry "
        f"point), install that package for this process. Known: {known}{_plugins().failures}"
    )


@lru_cache(64)
def _from_numpy_name(name: str) -> DType | None:
    numpy = numpy_names.parse(name)
    return None if numpy is None else _by_numpy.get(numpy) or _described(numpy.newbyteorder("="))


@lru_cache(64)
def _described(numpy: np.dtype[Any]) -> DType:
    name = numpy_names.name_of(numpy)
    element = np.zeros((), numpy_names.parse(name))
    _mark_unwritten(element)
    return _Described(name, element.dtype, element.tobytes())


def _mark_unwritten(array: Array) -> None:
    """Numbers get their own fill and times NaT. Strings stay empty."""
    if array.dtype.names is not None:
        for name in array.dtype.names:
            _mark_unwritten(array[name])
    elif array.dtype.kind in "mM":
        array[...] = "NaT"
    elif row := _by_numpy.get(array.dtype):
        array[...] = np.frombuffer(row.fill, row.numpy)[0]


class _Plugins(NamedTuple):
    rows: dict[str, DType]
    failures: str
    """Sentences for an error message. One broken package must not take the others with it."""


@cache
def _plugins() -> _Plugins:
    from importlib.metadata import entry_points  # slow, and only unknown dtypes need it

    rows: dict[str, DType] = {}
    failures = ""
    for point in entry_points(group="tensorwell.dtypes"):
        try:
            row = point.load()
            if not isinstance(row, DType):
                raise TypeError(f"it is a {type(row).__name__}, not a tensorwell.DType")
            if row.name in _by_name or rows.setdefault(row.name, row) is not row:
                raise ValueError(f"the name {row.name} is taken")
        except Exception as error:
            failures += f". The entry point {point.value} failed to load: {error!r}"
    return _Plugins(rows, failures)
