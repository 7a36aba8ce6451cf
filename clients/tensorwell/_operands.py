"""From a caller's arguments to an operation."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from tensorwell import _interop
from tensorwell_core.backend import Backend
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.fields import Earlier, Operand, is_literal
from tensorwell_core.stream import Stream

Op = TypeVar("Op", bound=Operation[Any])


class Reference:
    """A tensor of some store, or a step of a batch."""

    __slots__ = ()

    def _locate(self) -> tuple[Backend, Handle | Earlier]:
        raise NotImplementedError


def build(
    backend: Backend, operation: type[Op], arguments: dict[str, Any], *, copy: bool = False
) -> Op:
    """With `copy`, the operation keeps none of the caller's arrays."""
    for name, kind in operation.operands.items():
        if (value := arguments.get(name)) is not None:
            value = _convert(backend, value, kind)
            arguments[name] = value.copy() if copy and isinstance(value, np.ndarray) else value
    return operation.parse(arguments)


def _convert(backend: Backend, value: Any, kind: Operand) -> Any:
    if kind == "members":
        return _members(backend, value) if isinstance(value, Mapping) else value
    if isinstance(value, Reference):
        home, ref = value._locate()
        if home is backend or home.store_id == backend.store_id:
            return ref
        if kind == "ref" or isinstance(ref, Earlier):
            raise InvalidArgument("this tensor belongs to another store; put it here first")
        return ref.layout if kind == "template" else home.read(ref, None, None)
    if kind == "ref":
        return value
    if kind == "template":
        return _interop.layout_of(value)
    if type(value) in (np.ndarray, Stream):
        return value
    if is_literal(value):
        return _interop.without_torch(value)
    return _interop.to_array(value)


def _members(backend: Backend, members: Mapping[Any, Any]) -> dict[Any, Any]:
    values = dict(members)  # this keeps them alive, so that no identity is used twice
    converted: dict[object, Any] = {}
    result = {}
    for key, value in values.items():
        identity = _identity(value)
        if identity not in converted:
            try:
                converted[identity] = _convert(backend, value, "data")
            except InvalidArgument as error:
                raise InvalidArgument(f"{quote(key)}: {error}") from None
        result[key] = converted[identity]
    return result


def _identity(value: Any) -> object:
    """Equal for tied members, also where each is converted to a copy of its own."""
    if isinstance(value, Reference):
        home, ref = value._locate()
        if isinstance(ref, Handle):
            return home.store_id, ref.storage.id, ref.storage.start, ref.layout
    return _interop.identity(value)
