"""Operations and their results as JSON, followed by the raw bytes of their arrays.

An operand is a name, nested lists, or an object with one key:

    {"result": 0}                                       an earlier step of the batch
    {"handle": METADATA}                                a tensor that need not have a name
    {"layout": {"dtype", "shape", "strides"}}           a template
    {"attached": {"dtype", "shape", "start"}}           row-major bytes after the JSON
"""

import codecs
import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from tensorwell_core import documents, dtypes
from tensorwell_core.devices import SHM
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats.reading import json_object
from tensorwell_core.handle import GroupHandle, Handle, Role, Storage
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, Shape, contiguous, strided
from tensorwell_core.limits import (
    MAX_INT64,
    MAX_JSON_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
    KiB,
    MiB,
)
from tensorwell_core.names import check_name
from tensorwell_core.operations import OPERATIONS, Operation
from tensorwell_core.operations.base import map_operand
from tensorwell_core.operations.entries import Page
from tensorwell_core.operations.fields import Earlier, flag, integer, integers, version
from tensorwell_core.rules import scalars
from tensorwell_core.stream import Chunk, Stream

_JOINED_ARRAY_BYTES = 128 * KiB
_JOINED_BYTES = 4 * MiB
_QUOTED_CHARACTERS = 200
_decoder: Callable[[type], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)
_ROLES: dict[str, Role] = {"tensor": "tensor", "member": "member"}

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INT64)]


class _Place(msgspec.Struct):
    dtype: str
    shape: Shape
    start: int


class _Window(msgspec.Struct):
    id: Count
    start: Count


class _Reference(msgspec.Struct):
    """What the service takes from a handle's metadata."""

    name: str | None
    shape: Shape
    strides: Shape
    offset: int
    dtype: str
    capacity: Count
    role: str
    bound: Count
    storage: _Window
    number: int | None = None
    """The same for each use of one handle in a message."""


class _ReferenceRow(_Reference, array_like=True):
    """The same without the names, as `Encoder` writes it."""


class Encoder:
    """Encodes one message, and collects the arrays that follow it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._attached: list[Array | Stream] = []
        # One object stays one: a handle in the whole message, and an array in one operation.
        self._numbers: dict[int, int] = {}
        self._arrays: dict[int, Document] = {}

    def operation(self, operation: Operation[Any]) -> Document:
        document: Document = {"op": operation.op}
        if operation.is_discarded:
            document["discard"] = True
        self._arrays = {}
        given, kinds = vars(operation), operation.kinds
        # Arrays go in the order of the fields, which is the order of their use.
        for name in kinds if len(operation.operands) > 1 else given:
            if (value := given.get(name)) is None or (kind := kinds.get(name)) is None:
                continue
            if not kind.operand:
                document[name] = kind.to_json(value)
            elif kind.operand != "members":
                document[name] = self.operand(value)
            else:  # streams from one pipe can go only in its order
                for member in sorted(value.values(), key=lambda m: getattr(m, "position", 0)):
                    self.operand(member)
                document[name] = map_operand(self.operand, value)
        return document

    def operand(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            if isinstance(value, Handle):
                return self._handle(value)
            if isinstance(value, str):
                return value
            if isinstance(value, Earlier):
                return {"result": value.step}
            if isinstance(value, Layout):
                dtype, shape, strides = value.dtype.name, value.shape, value.strides
                return {"layout": {"dtype": dtype, "shape": shape, "strides": strides}}
        if (document := self._arrays.get(id(value))) is None:
            document = self._arrays[id(value)] = self._attach(value)
        return document

    @staticmethod
    def result(result: object, compact: bool = False) -> Any:
        """Its arrays are left in it, for `json`."""
        if isinstance(result, Handle):
            return documents.as_row(result) if compact else documents.of_handle(result)
        match result:
            case GroupHandle():
                return documents.of_group(result)
            case Page(entries, cursor):
                return {
                    "items": [documents.of_handle(entry) for entry in entries],
                    "cursor": cursor,
                }
            case str():
                return {"digest": result}
            case None | np.ndarray() | dict() | list() | tuple() | int() | float():
                return result
        numbers = dataclasses.asdict(result)  # type: ignore[call-overload]
        return {name: None if n is None else scalars.to_json(n) for name, n in numbers.items()}

    def json(self, document: object) -> bytes:
        """Arrays that are still in it get attached, in their order."""
        return msgspec.json.encode(document, enc_hook=self._plain)

    def chunks(self) -> Iterator[Chunk]:
        for data in self._attached:
            yield from data.chunks() if isinstance(data, Stream) else copying.chunks(data)

    @property
    def is_small(self) -> bool:
        """Whether copying its arrays together costs less than sending each by itself."""
        return self.nbytes <= min(len(self._attached) * _JOINED_ARRAY_BYTES, _JOINED_BYTES)

    def joined(self, text: bytes) -> bytes:
        """The whole message, for one that is small."""
        pieces = [text]
        for data in self._attached:
            if isinstance(data, Stream):
                pieces += map(bytes, data.chunks())
            elif data.dtype.isnative:
                pieces.append(data.tobytes())
            else:
                pieces += map(bytes, copying.chunks(data))
        return b"".join(pieces)

    def _plain(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            return self._attach(value)
        if isinstance(value, str):  # a subclass, such as NumPy's
            return str.__str__(value)
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")

    def _handle(self, handle: Handle) -> Document:
        layout, storage = handle.layout, handle.storage
        reference = _ReferenceRow(
            handle.name,
            layout.shape,
            layout.strides,
            layout.offset,
            layout.dtype.name,
            storage.capacity,
            handle.role,
            handle.bound,
            _Window(storage.id, storage.start),
            self._numbers.setdefault(id(handle), len(self._numbers)),
        )
        return {"handle": reference}

    def _attach(self, value: Array | Stream) -> Document:
        if isinstance(value, Stream):
            dtype, shape, numel = value.layout.dtype, value.layout.shape, value.layout.numel
        else:
            dtype, shape, numel = dtypes.of_numpy(value.dtype), value.shape, value.size
        place = {"dtype": dtype.name, "shape": shape, "start": self.nbytes}
        self._attached.append(value)
        self.nbytes += numel * dtype.itemsize
        return {"attached": place}


class Decoder:
    """Decodes one message, trusting none of it."""

    def __init__(
        self,
        attach: Callable[[Handle], Handle],
        attached: Callable[[Layout, int], Array | Stream] | None = None,
        json_bytes: int = 0,
    ) -> None:
        """`attached(layout, position)` gives an array of the message, which follows the JSON."""
        self._json_bytes = json_bytes
        self._attach = attach
        self._attached = attached
        self._seen: dict[object, Any] = {}

    def step(self, arguments: object) -> Operation[Any]:
        """It uses the document up."""
        if not isinstance(arguments, dict):
            raise InvalidArgument(f"an operation is a JSON object, not {quote(arguments)}")
        name = arguments.pop("op", None)
        if not isinstance(name, str) or name not in OPERATIONS:
            raise InvalidArgument(f"unknown op {quote(name)}; known: {', '.join(OPERATIONS)}")
        discard = arguments.pop("discard", None)
        operation = self.operation(OPERATIONS[name], arguments)
        if discard is not None:
            operation.is_discarded = flag(discard)
        return operation

    def operation(self, operation: type[Operation[Any]], arguments: Document) -> Operation[Any]:
        for name, operand in operation.operands.items():
            if isinstance(value := arguments.get(name), dict):
                is_group = operand == "members"
                arguments[name] = (
                    map_operand(self.operand, value) if is_group else self.operand(value)
                )
        return operation.parse(arguments)

    def operand(self, value: Any) -> Any:
        if type(value) is not dict:
            return value
        if "attached" in value:  # these two come first, since matching a mapping is slow
            return self._data(*_place(value["attached"]))
        if type(value.get("handle")) in (dict, list):
            return self._handle(value["handle"])
        match value:
            case {"result": step}:
                return Earlier(integer(step))
            case {"layout": {"dtype": dtype, "shape": shape, "strides": strides}}:
                return strided(dtypes.resolve(dtype), integers(shape), integers(strides))
            case {"real": _, "imag": _}:
                return scalars.parse(value)
        raise InvalidArgument(f"{quote(value)} does not describe a tensor")

    def _data(self, layout: Layout, start: int) -> Any:
        if self._attached is None:
            raise InvalidArgument("this request has no attached data")
        place = (start, layout.shape, layout.dtype.name)
        if place not in self._seen:
            self._seen[place] = self._attached(layout, self._json_bytes + start)
        return self._seen[place]

    def _handle(self, document: object) -> Any:
        kind = _ReferenceRow if type(document) is list else _Reference
        given = _checked(document, kind, "a handle must be a tensor's whole metadata")
        if given.number in self._seen:
            return self._seen[given.number]
        storage = Storage(
            given.storage.id, SHM, "static", given.capacity, start=given.storage.start
        )
        layout = _layout(given.dtype, given.shape, given.strides, given.offset)
        name = None if given.name is None else check_name(given.name)
        role = _ROLES.get(given.role, "view")
        handle = self._attach(Handle(storage, layout, name, given.bound, role))
        if given.number is not None:
            self._seen[given.number] = handle
        return handle


def check_json_length(nbytes: int) -> None:
    if nbytes > MAX_JSON_BYTES:
        raise InvalidArgument(f"JSON is limited to {MAX_JSON_BYTES} bytes; send arrays as data")


def parse(text: bytes, kind: type[T]) -> T:
    """A request's JSON, of which there may be none: a dict, or a structure that omits defaults."""
    containers = text.count(b"[") + text.count(b"{")
    is_slight = containers <= MAX_JSON_DEPTH and len(text) <= MAX_JSON_VALUES
    if is_slight and (parsed := _quickly(text, kind)) is not None:
        return parsed
    check_json_length(len(text))
    # The parser holds the GIL, so this limit also bounds how long other requests must wait.
    if containers + text.count(b",") > MAX_JSON_VALUES:
        raise InvalidArgument(f"JSON is limited to {MAX_JSON_VALUES} values; send arrays as data")
    if (document := _quickly(text, dict)) is None:
        document = json_object(text.removeprefix(codecs.BOM_UTF8).strip() or b"{}", "the body")
    if containers > MAX_JSON_DEPTH:
        _check_depth(document)
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`", "'")[:_QUOTED_CHARACTERS]
        raise InvalidArgument(f"the body is wrong: {cause}") from None


def _quickly(text: bytes, kind: type[T]) -> T | None:
    """None unless it is plainly right. The slow parser takes `NaN`, and names what is wrong."""
    try:
        parsed: T = _decoder(kind).decode(text)
        again = msgspec.json.encode(parsed)
    except (ValueError, RecursionError):
        return None
    # msgspec passes over a repeated key, and then a colon is missing, unless one is escaped.
    is_whole = again == text or (again.count(b":") == text.count(b":") and b"\\u003" not in text)
    return parsed if is_whole else None


def with_arrays(document: Any, receive: Callable[[Layout], Array]) -> Any:
    """A result of the service's, with each array that it describes received in turn."""
    if type(document) is list:
        return [with_arrays(value, receive) for value in document]
    if type(document) is not dict:
        return document
    if place := document.get("attached"):
        return receive(_layout(place["dtype"], tuple(place["shape"])))
    return {key: with_arrays(value, receive) for key, value in document.items()}


def attached_bytes(steps: Iterable[Any]) -> int:
    """How many bytes must follow the JSON of these operations. Each place is left in it, parsed."""
    end = 0
    for step in steps:
        if type(step) is not dict or type(name := step.get("op")) is not str:
            continue
        operands = OPERATIONS[name].operands if name in OPERATIONS else dict.fromkeys(step)
        for field, kind in operands.items():
            if type(given := step.get(field)) is dict:
                for value in given.values() if kind == "members" else (given,):
                    if type(value) is dict and "attached" in value:
                        layout, start = value["attached"] = _place(value["attached"])
                        end = max(end, start + layout.nbytes)
    return end


def _place(document: object) -> tuple[Layout, int]:
    if isinstance(document, tuple):  # which JSON never is
        return document
    place = _checked(document, _Place, "attached data has a dtype, a shape and a start")
    return _layout(place.dtype, place.shape), version(place.start)


def _checked(document: object, kind: type[T], rule: str) -> T:
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidArgument(f"{rule}: {quote(str(error))}") from None


@lru_cache(maxsize=1024)
def _layout(dtype: str, shape: Shape, strides: Shape | None = None, offset: int = 0) -> Layout:
    if strides is None:
        return contiguous(dtypes.resolve(dtype), shape)
    return strided(dtypes.resolve(dtype), shape, strides, offset)


def _check_depth(document: Document) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        level = gc.get_referents(*level)  # the values of its lists and dicts, with no Python loop
    if any(type(value) in (list, dict) for value in level):
        raise InvalidArgument(f"the body is nested too deeply: past {MAX_JSON_DEPTH} levels")
