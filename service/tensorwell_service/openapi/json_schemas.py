"""JSON Schemas for what operations take and give, derived from their annotations."""

from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from tensorwell import protocol
from tensorwell_core import dtypes
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.entries import Page
from tensorwell_core.operations.fields import Kind
from tensorwell_core.rules import scalars

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def record(description: str, **properties: Schema) -> Schema:
    return {
        "type": "object",
        "description": description,
        "required": list(properties),
        "properties": properties,
    }


def _said(description: str, schema: Schema) -> Schema:
    return {**schema, "description": description}


_INTEGER = {"type": "integer"}
_SIZES = {"type": "array", "items": _INTEGER}
_RESULT_LIST = {"type": "array", "items": ref("Result")}

SHARED: dict[str, Schema] = {
    "DType": {
        "description": "An element type.",
        "anyOf": [
            {"type": "string", "enum": [row.name for row in dtypes.BUILT_IN]},
            {"type": "string", "description": "An alias, one of NumPy's others, or a plugin's."},
        ],
    },
    "Real": {
        "description": "JSON has no numbers that are not finite, so those are strings.",
        "anyOf": [{"type": "number"}, {"type": "string", "enum": ["nan", "inf", "-inf"]}],
    },
    "Scalar": {
        "description": "One element.",
        "anyOf": [
            ref("Real"),
            {"type": "boolean"},
            record(
                "A complex number.",
                real=_said("Its real part.", ref("Real")),
                imag=_said("Its imaginary part.", ref("Real")),
            ),
        ],
    },
    "Elements": {
        "description": "Lists of elements, nested as deeply as the tensor has dimensions.",
        "anyOf": [ref("Scalar"), {"type": "array", "items": {}}],
    },
    "Attached": record(
        "An array whose row-major little-endian bytes follow the JSON.",
        attached=record(
            "Its layout and place.",
            dtype=ref("DType"),
            shape=_SIZES,
            start=_said("How many bytes after the JSON it begins.", _INTEGER),
        ),
    ),
    "Reference": {
        "description": "A tensor of the store.",
        "anyOf": [
            {"type": "string", "description": "Its name."},
            record("In a batch.", result=_said("The step that gave it, from 0.", _INTEGER)),
            record("With or without a name.", handle=_said("As it was given.", ref("Metadata"))),
        ],
    },
    "Data": {
        "description": "Values: written out, in a tensor of the store, or attached.",
        "anyOf": [ref("Elements"), ref("Reference"), ref("Attached")],
    },
    "Problem": {
        "type": "object",
        "description": "Why a request failed (RFC 9457).",
        "required": ["type", "title", "status", "detail"],
        "properties": {
            "type": {
                "type": "string",
                "description": "The kind of failure, for programs.",
                "enum": [protocol.problem_type(kind) for kind in protocol.STATUSES],
            },
            "title": {"type": "string", "description": "The name of Python's exception."},
            "status": {"type": "integer", "description": "The HTTP status."},
            "detail": {"type": "string", "description": "The cause, for people."},
            "requested": {"type": ["integer", "null"], "description": "Bytes, with status 507."},
            "free": {"type": ["integer", "null"], "description": "Bytes, with status 507."},
            "results": _said("In a batch, those of the steps before.", _RESULT_LIST),
        },
    },
    "Results": record("What a batch gave.", results=_said("One for each step.", _RESULT_LIST)),
    "Digest": record("A tensor's hash.", digest=_said("SHA-256, in hex.", {"type": "string"})),
}

_OPERANDS = {
    "ref": ref("Reference"),
    "template": ref("Reference"),
    "data": ref("Data"),
    "members": {"type": "object", "additionalProperties": ref("Data")},
}
# As `wire.Encoder` writes them.
_RESULTS: dict[object, Schema] = {
    Handle: ref("Metadata"),
    GroupHandle: ref("Group"),
    Page: ref("Listing"),
    np.ndarray: ref("Attached"),
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: _INTEGER,
    float: ref("Real"),
    str: {"type": "string"},
}


def of_kind(kind: Kind) -> Schema:
    examples = {"examples": kind.schema.get("examples", [])}
    if kind.operand in _OPERANDS:
        return _OPERANDS[kind.operand] | examples
    return ref("Scalar") | examples if kind.parse is scalars.parse else dict(kind.schema)


def result_type(operation: type[Operation[Any]]) -> Any:
    """The `T` of `Operation[T]`, unless its `encode` is declared to return some other record."""
    encoded = get_type_hints(operation.encode)["return"]
    if is_record(encoded):
        return encoded
    bases = (base for kind in operation.__mro__ for base in vars(kind).get("__orig_bases__", ()))
    given = (argument for base in bases for argument in get_args(base))
    return next((hint for hint in given if hint is not Any and not isinstance(hint, TypeVar)), Any)


def of_result(operation: type[Operation[Any]], records: dict[str, type]) -> Schema:
    result = result_type(operation)
    return ref("Digest") if result is str else _of_type(result, records)


def of_record(kind: type, records: dict[str, type]) -> Schema:
    fields = {name: _of_type(hint, records) for name, hint in get_type_hints(kind).items()}
    return record((kind.__doc__ or kind.__name__).strip().split("\n\n")[0], **fields)


def is_record(kind: object) -> bool:
    """A dataclass, a `TypedDict`, a `NamedTuple` or one of msgspec's structs."""
    marks = ("__dataclass_fields__", "__required_keys__", "_fields", "__struct_fields__")
    return any(hasattr(kind, mark) for mark in marks)


def _of_type(hint: Any, records: dict[str, type]) -> Schema:
    """The records that it refers to are added to `records`."""
    origin, arguments = get_origin(hint) or hint or NoneType, get_args(hint)
    if origin in _RESULTS:
        return dict(_RESULTS[origin])
    if origin in (Union, UnionType):
        return {"anyOf": [_of_type(argument, records) for argument in arguments]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (list, tuple):
        return {"type": "array", "items": _of_type(arguments[0], records)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of_type(arguments[1], records)}
    if is_record(origin):
        records[origin.__name__] = origin
        return ref(origin.__name__)
    return {}
