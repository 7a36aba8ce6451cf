"""Handles as JSON: a tensor's metadata in REST, in pickles and in the disk directory."""

import json
from functools import lru_cache
from typing import Any, TypeAlias

from tensorwell_core import dtypes
from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import GroupHandle, Handle, Member, Storage
from tensorwell_core.layout import Layout, Shape, contiguous, strided

Document: TypeAlias = dict[str, Any]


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


def to_handle(document: Document) -> Handle:
    """From a document of our own making. The result keeps nothing alive."""
    shape, strides = tuple(document["shape"]), tuple(document["strides"])
    layout = _layout(document["dtype"], document["itemsize"], shape, strides, document["offset"])
    facts = document["storage"]
    storage = Storage(
        facts["id"],
        DEVICES[document["device"]],
        document["dynamism"],
        document["capacity"],
        facts["allocated"],
        facts["frozen"],
        facts["start"],
        facts["written"],
        document["seed"],
        document["file"],
    )
    handle = Handle(
        storage, layout, document["name"], document["bound"], document["role"], document["expires"]
    )
    if (attrs := document.get("attrs")) is not None:  # stored documents of format 1 have none
        handle.attrs = json.dumps(attrs, separators=(",", ":"))
    handle.spec = document.get("spec")
    return handle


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
