"""Names for NumPy's other dtypes: dates, durations, strings, structures and C's long double.

A name says all about its dtype, so any process can read it back. It is ASCII, for HTTP's headers:
`datetime64[ns]`, `<U5`, `|S3`, `|V16` or `[('x', '<f4'), ('y', '<i2', (3,))]`.
"""

import ast
import re
from typing import Any

import numpy as np
from numpy.lib import format as numpy_format

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_DTYPE_NAME_BYTES, MAX_ELEMENT_BYTES

# NumPy parses much more, and some of that is deprecated or, as "M8[s/0]" does, crashes it.
_TIME = r"(?:[mM]8|datetime64|timedelta64)(?:\[(?:[1-9]\d{0,8})?(?:[YMWDhms]|[munpfa]s)\])?"
_SIZED = r"[SUV]\d{1,9}"
_NAME = re.compile(rf"[<>|=]?(?:{_TIME}|{_SIZED})|float128|complex256", re.ASCII)
_FIELD = re.compile(rf"[<>|=]?(?:{_TIME}|{_SIZED}|[biufc]\d\d?|float128|complex256)", re.ASCII)


def name_of(numpy: np.dtype[Any]) -> str:
    """For a little-endian dtype. It refuses one that the name would not bring back."""
    if numpy.hasobject:
        raise _refusal(numpy, "its elements are Python objects; for text, use astype(str)")
    if numpy.subdtype or numpy.isbuiltin == 2 or numpy.kind not in "mMSUVfc":
        raise _refusal(numpy, "convert it with astype, or add it as a tensorwell.DType")
    if not 0 < numpy.itemsize <= MAX_ELEMENT_BYTES:
        raise _refusal(numpy, f"an element takes 1 to {MAX_ELEMENT_BYTES} bytes")
    if numpy.names is None:
        return numpy.name if numpy.kind in "mMfc" else numpy.str
    try:
        name = ascii(description_of(numpy))
    except ValueError:
        raise _refusal(
            numpy, "its fields overlap or are out of order; use recfunctions.repack_fields"
        ) from None
    if parse(name) != numpy:
        raise _refusal(numpy, "a field has a type that NumPy cannot name, such as bfloat16")
    return name


def parse(name: str) -> np.dtype[Any] | None:
    """None for text that does not have the form of such a name."""
    if not name.startswith("["):
        return from_description(name) if _NAME.fullmatch(name) else None
    if len(name) > MAX_DTYPE_NAME_BYTES:
        raise InvalidArgument(f"a dtype's fields take at most {MAX_DTYPE_NAME_BYTES} characters")
    try:
        fields = ast.literal_eval(name)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InvalidArgument(f"dtype {quote(name)} is not a list of fields") from None
    return from_description(fields)


def description_of(numpy: np.dtype[Any]) -> object:
    """As in the header of an `.npy` file."""
    plain = numpy_format.drop_metadata(numpy)
    return plain.str if plain.names is None else plain.descr


def from_description(description: object) -> np.dtype[Any]:
    try:
        return np.dtype(numpy_format.descr_to_dtype(_checked(description)))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise _refusal(description, str(error)[:200]) from None


def _checked(description: object) -> Any:
    if isinstance(description, list):
        return [_checked_field(field) for field in description]
    if description in ("|O", "O", "|O8", "|O4"):
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if not (isinstance(description, str) and _FIELD.fullmatch(description)):
        raise ValueError(f"{quote(description)} is not a fixed-width type such as '<f4'")
    return description


def _checked_field(field: object) -> tuple[object, ...]:
    if not isinstance(field, list | tuple) or len(field) not in (2, 3):
        raise ValueError("a field is a name, a type and perhaps a shape")
    name, description, *shape = field
    if not all(isinstance(sizes, list | tuple | int) for sizes in shape):
        raise ValueError("a field's shape is made of integers")
    return name, _checked(description), *shape


def _refusal(dtype: object, cause: str) -> InvalidArgument:
    return InvalidArgument(f"dtype {quote(str(dtype))} cannot be stored: {cause}")
