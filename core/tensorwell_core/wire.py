"""Operations and their results as JSON, followed by the raw bytes of their arrays.

An operand is a name, nested lists, or an object with one key:

    {"result": 0}                                       an earlier step of the batch
    {"handle": METADATA}                                a tensor that need not have a name
    {"layout": {"dtype", "shape", "strides"}}           a template
    {"attached": {"dtype", "shape", "start"}}           row-major bytes after the JSON
"""

import codecs
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tensorwell_core import arrays, documents, dtypes
from tensorwell_core.devices import SHM
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats.reading import json_object
from tensorwell_core.handle import GroupHandle, Handle, Storage
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous, strided
from tensorwell_core.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES
from tensorwell_core.names import check_name
from tensorwell_core.operations import OPERATIONS, Operation
from tensorwell_core.operations.base import map_operand
from tensorwell_core.operations.entries import Page
from tensorwell_core.operations.fields import Earlier, integer, integers, version
from tensorwell_core.rules import scalars
from tensorwell_core.stream import Chunk, Stream


class Encoder:
    """Encodes one message, and collects the arrays that follow it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._attached: list[Array | Stream] = []
        # One object stays one: a handle in the whole message, and an array in one operation.
        self._handles: dict[int, Document] = {}
        self._arrays: dict[int, Document] = {}

    def operation(self, operation: Operation[Any]) -> Document:
        document: Document = {"op": operation.op}
        self._arrays = {}
        for name, kind in operation.kinds.items():
            if (value := getattr(operation, name)) is not None:
                if kind.operand == "members":  # streams from one pipe can go only in its order
                    for member in sorted(value.values(), key=lambda m: getattr(m, "position", 0)):
                        self.operand(member)
                document[name] = (
                    map_operand(self.operand, value) if kind.operand else kind.to_json(value)
                )
        return document

    def operand(self, value: Any) -> Any:
        if isinstance(value, str):
            return value
        if isinstance(value, Earlier):
            return {"result": value.step}
        if isinstance(value, Layout):
            return {
                "layout": {
                    "dtype": value.dtype.name,
                    "shape": value.shape,
                    "strides": value.strides,
                }
            }
        seen = self._handles if isinstance(value, Handle) else self._arrays
        if id(value) not in seen:
            seen[id(value)] = self._first_sight(value)
        return seen[id(value)]

    def result(self, result: object) -> Any:
        match result:
            case Handle():
                return documents.of_handle(result)
            case GroupHandle():
                return documents.of_group(result)
            case Page(entries, cursor):
                return {
                    "items": [documents.of_handle(entry) for entry in entries],
                    "cursor": cursor,
                }
            case np.ndarray():
                return self.operand(result)
            case str():
                return {"digest": result}
            case None:
                return None
        numbers = dataclasses.asdict(result)  # type: ignore[call-overload]
        return {name: None if n is None else scalars.to_json(n) for name, n in numbers.items()}

    def chunks(self) -> Iterator[Chunk]:
        for data in self._attached:
            yield from data.chunks() if isinstance(data, Stream) else copying.chunks(data)

    def _first_sight(self, value: Handle | Array | Stream) -> Document:
        if isinstance(value, Handle):
            return {"handle": documents.of_handle(value) | {"number": len(self._handles)}}
        layout = value.layout if isinstance(value, Stream) else arrays.layout_of(value)
        place = {"dtype": layout.dtype.name, "shape": layout.shape, "start": self.nbytes}
        self._attached.append(value)
        self.nbytes += layout.nbytes
        return {"attached": place}


class Decoder:
    """Decodes one message, trusting none of it."""

    def __init__(
        self,
        attach: Callable[[Handle], Handle],
        attached: Callable[[Layout, int], Stream] | None = None,
    ) -> None:
        """`attached(layout, start)` gives an array that follows the JSON."""
        self._attach = attach
        self._attached = attached
        self._seen: dict[object, Handle | Stream] = {}

    def step(self, document: object) -> Operation[Any]:
        if not isinstance(document, dict):
            raise InvalidArgument(f"an operation is a JSON object, not {quote(document)}")
        arguments = dict(document)
        name = arguments.pop("op", None)
        if not isinstance(name, str) or name not in OPERATIONS:
            raise InvalidArgument(f"unknown op {quote(name)}; known: {', '.join(OPERATIONS)}")
        return self.operation(OPERATIONS[name], arguments)

    def operation(self, operation: type[Operation[Any]], arguments: Document) -> Operation[Any]:
        for name, operand in operation.operands.items():
            if isinstance(value := arguments.get(name), dict):
                is_group = operand == "members"
                arguments[name] = (
                    map_operand(self.operand, value) if is_group else self.operand(value)
                )
        return operation.of(**arguments)

    def operand(self, value: Any) -> Any:
        match value:
            case {"result": step}:
                return Earlier(integer(step))
            case {"layout": {"dtype": dtype, "shape": shape, "strides": strides}}:
                return strided(dtypes.resolve(dtype), integers(shape), integers(strides))
            case {"attached": place}:
                return self._stream(*_place(place))
            case {"real": _, "imag": _}:
                return scalars.parse(value)
            case {"handle": dict(document)}:
                return self._handle(document)
            case dict():
                raise InvalidArgument(f"{quote(value)} does not describe a tensor")
        return value

    def _stream(self, layout: Layout, start: int) -> Handle | Stream:
        if self._attached is None:
            raise InvalidArgument("this request has no attached data")
        return self._seen.setdefault((start, layout), self._attached(layout, start))

    def _handle(self, document: Document) -> Handle | Stream:
        try:
            number = integer(document["number"]) if "number" in document else object()
            if number in self._seen:
                return self._seen[number]
            shape, strides = integers(document["shape"]), integers(document["strides"])
            layout = strided(
                dtypes.resolve(document["dtype"]), shape, strides, integer(document["offset"])
            )
            storage = Storage(
                version(document["storage"]["id"]), SHM, "static", version(document["capacity"])
            )
            storage.start = version(document["storage"]["start"])
            name = None if document["name"] is None else check_name(document["name"])
            handle = Handle(storage, layout, name, version(document["bound"]))
            if document["role"] != "tensor":
                handle.role = "member" if document["role"] == "member" else "view"
        except (KeyError, TypeError) as error:
            raise InvalidArgument("a handle must be a tensor's whole metadata") from error
        return self._seen.setdefault(number, self._attach(handle))


def check_json_length(nbytes: int) -> None:
    if nbytes > MAX_JSON_BYTES:
        raise InvalidArgument(f"JSON is limited to {MAX_JSON_BYTES} bytes; send arrays as data")


def parse(text: bytes) -> Document:
    """A request's JSON, of which there may be none."""
    check_json_length(len(text))
    # The parser holds the GIL, so this limit also bounds how long other requests must wait.
    containers = text.count(b"[") + text.count(b"{")
    if containers + text.count(b",") > MAX_JSON_VALUES:
        raise InvalidArgument(f"JSON is limited to {MAX_JSON_VALUES} values; send arrays as data")
    document = json_object(text.removeprefix(codecs.BOM_UTF8).strip() or b"{}", "the body")
    if containers > MAX_JSON_DEPTH:
        _check_depth(document)
    return document


def attached_bytes(steps: Iterable[Any]) -> int:
    """How many bytes must follow the JSON of these operations."""
    end = 0
    for step in steps:
        if isinstance(step, dict):
            members = step.get("members")
            for value in (*step.values(), *(members.values() if isinstance(members, dict) else ())):
                if isinstance(value, dict) and "attached" in value and value is not members:
                    layout, start = _place(value["attached"])
                    end = max(end, start + layout.nbytes)
    return end


def _place(document: object) -> tuple[Layout, int]:
    match document:
        case {"dtype": dtype, "shape": shape, "start": start}:
            return contiguous(dtypes.resolve(dtype), integers(shape)), version(start)
    raise InvalidArgument(f"attached data has a dtype, a shape and a start, not {quote(document)}")


def _check_depth(document: Document) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            value
            for container in level
            for value in (container.values() if isinstance(container, dict) else container)
            if type(value) in (list, dict)
        ]
    if level:
        raise InvalidArgument(f"the body is nested too deeply: past {MAX_JSON_DEPTH} levels")
