"""Handles as JSON: a tensor's metadata in REST, in pickles and in the disk directory."""

import json
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

from tensorwell_core import dtypes
from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import GroupHandle, Handle, Member, Storage
from tensorwell_core.layout import Layout, Shape, contiguous, strided

Document: TypeAlias = dict[str, Any]
Row: TypeAlias = list[Any]

_STORAGE = ("dynamism", "capacity", "allocated", "frozen", "start", "written", "seed", "file")
_NAME = ("name", "bound", "role", "expires", "attrs", "spec")
_of_storage, _of_name = attrgetter(*_STORAGE), attrgetter(*_NAME)


def of_handle(handle: Handle) -> Document:
    layout, storage = handle.layout, handle.storage
    return {
        "name": handle.name,
        "shape": layout.shape,
        "strides": layout.strides,
        "offset": layout.offset,
        "dtype": layout.dtype.name,
        "itemsize": layout.dtype.itemsize,
        "nbytes": layout.nbytes,
        "state": handle.state,
        "version": handle.version,
        "device": storage.device.name,
        "dynamism": storage.dynamism,
        "capacity": storage.capacity,
        "seed": storage.seed,
        "expires": handle.expires,
        "file": storage.file,
        "role": handle.role,
        "bound": handle.bound,
        "attrs": handle.attrs and json.loads(handle.attrs),
        "spec": handle.spec,
        "storage": {
            "id": storage.id,
            "start": storage.start,
            "allocated": storage.allocated,
            "frozen": storage.frozen,
            "written": storage.written,
        },
    }


def as_row(handle: Handle) -> Row:
    """The same facts without their names, which is quicker to write and to read."""
    layout, storage = handle.layout, handle.storage
    return [
        (layout.dtype.name, layout.dtype.itemsize, layout.shape, layout.strides, layout.offset),
        (storage.id, storage.device.name, *_of_storage(storage)),
        *_of_name(handle),
    ]


def to_handle(document: Document | Row) -> Handle:
    """From a document or a row of our own making. The result keeps nothing alive."""
    row = document if isinstance(document, list) else _row_of(document)
    (dtype, itemsize, shape, strides, offset), (storage_id, device, *facts), *named = row
    layout = _layout(dtype, itemsize, tuple(shape), tuple(strides), offset)
    name, bound, role, expires, attrs, spec = named
    storage = Storage(storage_id, DEVICES[device], *facts)
    return Handle(storage, layout, name, bound, role, expires, 0, attrs, spec)


def _row_of(document: Document) -> Row:
    facts, attrs = document | document["storage"], document.get("attrs")  # format 1 has none
    facts["attrs"] = None if attrs is None else json.dumps(attrs, separators=(",", ":"))
    return [
        [facts[key] for key in ("dtype", "itemsize", "shape", "strides", "offset")],
        [facts[key] for key in ("id", "device", *_STORAGE)],
        *map(facts.get, _NAME),
    ]


@lru_cache(maxsize=1024)
def _layout(dtype: str, itemsize: int, shape: Shape, strides: Shape, offset: int) -> Layout:
    return strided(dtypes.stored(dtype, itemsize), shape, strides, offset)


def of_group(group: GroupHandle) -> Document:
    members = {
        key: {
            "dtype": layout.dtype.name,
            "itemsize": layout.dtype.itemsize,
            "shape": layout.shape,
            "start": start,
        }
        for key, (layout, start) in group.members.items()
    }
    marks = {"key": group.key, "by_once": group.by_once, "keep": group.keep}
    return of_handle(group.whole) | marks | {"members": members}


def to_group(document: Document) -> GroupHandle:
    members = {
        key: Member(
            contiguous(dtypes.stored(member["dtype"], member["itemsize"]), tuple(member["shape"])),
            member["start"],
        )
        for key, member in document["members"].items()
    }
    key = document["key"]
    by_once = document.get("by_once", key is not None)  # in format 1, only its key can tell
    return GroupHandle(to_handle(document), members, key, by_once, document.get("keep", 1))
