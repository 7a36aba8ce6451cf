"""What a tensor looks like. Its layout, figures and picture are all of one version."""

from typing import Any

from tensorwell_core import arrays, documents
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, OutOfMemory
from tensorwell_core.handle import Handle
from tensorwell_core.layout import strided
from tensorwell_core.operations import entries
from tensorwell_core.store.engine import Engine
from tensorwell_service.dashboard import figures, slices

_WAIT_SECONDS = 2
_FIRST_ELEMENTS, _FIRST_LENGTH = 12, 200


def preview(engine: Engine, name: str, index: str, *, exact: bool) -> dict[str, Any]:
    """The metadata of any kind of name, and for a tensor its values or a note on why not."""
    found = engine.run(entries.Find.of(name=name))
    if found and found.role == "group":
        return {"metadata": documents.of_handle(found)}
    tensor = engine.resolve(name)
    answer: dict[str, Any] = {"metadata": documents.of_handle(tensor)}
    try:
        tensor.check_readable()
        if tensor.layout.numel:
            answer |= _look(engine, tensor, index, exact=exact)
    except (InvalidArgument, OutOfMemory) as error:
        answer["note"] = str(error)
    return answer


def _look(engine: Engine, tensor: Handle, index: str, *, exact: bool) -> dict[str, Any]:
    """The snapshot is of the storage's bytes, since strides can repeat them without limit."""
    layout, dtype = tensor.layout, tensor.layout.dtype
    span = strided(dtype, (layout.end // dtype.itemsize,), (1,))
    can_be_exact = layout.numel <= max(span.numel, figures.QUICK_ELEMENTS)
    with engine.snapshot(tensor.view(span), None, _WAIT_SECONDS) as snapshot:
        array: Array = arrays.view(arrays.as_bytes(snapshot.array), layout)
        if dtype.kind == "opaque":
            return {"first": _first(array)}
        is_quick = tensor.storage.file is None or layout.numel <= figures.SAMPLED_ABOVE
        is_quick = is_quick and layout.numel <= figures.QUICK_ELEMENTS
        values = figures.of(
            array,
            dtype,
            exact=is_quick or (exact and can_be_exact),
            has_white=dtype.name == "uint8" and slices.is_image(layout),
        )
        try:
            picture = slices.picture(array, layout, index)
        except InvalidArgument as error:
            picture = {"error": str(error)}
    return {"values": values | {"can_be_exact": can_be_exact}, "slice": picture}


def _first(array: Array) -> list[str]:
    """Times, strings and records have no statistics, but they can be read."""
    return [str(element)[:_FIRST_LENGTH] for element in array.flat[:_FIRST_ELEMENTS]]
