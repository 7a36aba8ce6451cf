"""What a name holds. A tensor's layout, figures and picture are all of one version."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorwell_core import arrays, attributes, documents
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, OutOfMemory, Timeout
from tensorwell_core.handle import Handle
from tensorwell_core.layout import strided
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.operations.records import OFFSETS, RECORDS, STATE, count_records
from tensorwell_core.store.engine import Engine
from tensorwell_core.table.operations import Status
from tensorwell_core.table.spec import Spec
from tensorwell_service.dashboard import figures, outline, slices

_WAIT_SECONDS = 2
_FIRST_ELEMENTS, _FIRST_LENGTH = 12, 200


def preview(engine: Engine, name: str, index: str, *, exact: bool) -> Document:
    """The kind and metadata of any name, and then its contents or a note on why not."""
    found = engine.find(name)
    if found and found.role == "group":
        return _group(engine, found)
    if found and found.role == "table":
        return _table(engine, engine.get(name, "table"))
    if not found and _find_member(engine, name + RECORDS):
        return _records(engine, engine.resolve(name + RECORDS), engine.resolve(name + OFFSETS))
    tensor = engine.resolve(name)
    with _describing(tensor, "tensor") as answer:
        tensor.check_readable()
        if tensor.layout.numel:
            answer.update(_look(engine, tensor, index, exact=exact))
    return answer


@contextmanager
def _describing(handle: Handle, kind: str) -> Iterator[Document]:
    answer: Document = {"kind": kind, "metadata": documents.of_handle(handle)}
    try:
        yield answer
    except (InvalidArgument, OutOfMemory, Timeout) as error:
        answer["note"] = str(error)


def _find_member(engine: Engine, name: str) -> Handle | None:
    found = engine.find(name) if len(name.encode()) <= MAX_NAME_BYTES else None
    return found if found and found.role == "member" else None


def _group(engine: Engine, whole: Handle) -> Document:
    name = str(whole.name)
    is_state = _find_member(engine, f"{name}/{STATE}")
    with _describing(whole, "state" if is_state else "group") as answer:
        answer["history"] = list(map(_version, engine.history(name)))
        if is_state and STATE in (group := engine.get_group(name)).members:
            answer["metadata"] = documents.of_handle(group.whole)
            answer["state"] = outline.of_state(engine, group)
    return answer


def _version(whole: Handle) -> Document:
    attrs = outline.line(attributes.from_text(whole.attrs)) if whole.attrs else ""
    return {"version": whole.version, "attrs": attrs, "size": whole.storage.capacity}


def _table(engine: Engine, table: Handle) -> Document:
    """Fields and readers are lists, since JavaScript reorders keys that look like numbers."""
    spec = Spec.of(table)
    with _describing(table, "table") as answer:
        answer["when_full"] = spec.when_full
        answer["fields"] = [(key, row.dtype.name, row.shape) for key, row in spec.fields.items()]
        status = engine.run(Status.of(table=table))
        answer["fill"] = {"length": status.length, "rows": spec.rows, "added": status.next_id}
        answer["readers"] = [
            (name, reader.ready, reader.taken, reader.lag)
            for name, reader in status.readers.items()
        ]
    return answer


def _records(engine: Engine, data: Handle, offsets: Handle) -> Document:
    with _describing(data, "records") as answer:
        if data.bound != offsets.bound:
            raise InvalidArgument("these records have just been replaced")
        answer["metadata"]["capacity"] += offsets.storage.capacity
        answer["length"] = count_records(data.layout, offsets.layout)
        answer["first"] = outline.of_records(engine, data, offsets)
    return answer


def _look(engine: Engine, tensor: Handle, index: str, *, exact: bool) -> Document:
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
