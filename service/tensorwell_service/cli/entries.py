"""Finding what a name means, and describing it."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import numpy as np
import typer

import tensorwell as tw
from tensorwell_core import dtypes
from tensorwell_core.documents import Document
from tensorwell_core.handle import Handle
from tensorwell_core.operations.entries import Find

Name = Annotated[str, typer.Argument(metavar="NAME", help="After --, it may start with a dash.")]
IfVersion = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Fail unless the name has this version; 0 is none."),
]
Keep = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Keep the group's last N versions.")
]


def look_up(store: tw.Store, name: str) -> Handle:
    """Without getting it, which would copy a cluster's tensor to this node."""
    if (found := store._backend.run(Find(name=name))) is None:
        raise missing(name)
    return found


def find(store: tw.Store, name: str) -> tw.Tensor | tw.Group:
    with suppress(tw.NotFound):
        return store.get(name)
    with suppress(tw.NotFound):
        return store.get_group(name)
    with suppress(tw.NotFound):
        store.table(name)
        raise tw.InvalidArgument(f"{name!r} is a table: save it to a file")
    raise missing(name)


def missing(name: str) -> tw.NotFound:
    return tw.NotFound(f"no tensor or group is named {name!r}")


def of_tensor(tensor: tw.TensorInfo) -> Document:
    """With the keys of the REST metadata."""
    return {
        "name": tensor.name,
        "kind": "tensor",
        "shape": tensor.shape,
        "strides": tensor.stride(),
        "offset": tensor.storage_offset(),
        "dtype": dtype_name(tensor.dtype),
        "nbytes": tensor.nbytes,
        "capacity": tensor.capacity,
        "state": tensor.state,
        "dynamism": tensor.dynamism,
        "seed": tensor.seed,
        **_of_either(tensor),
    }


def of_group(group: tw.TensorInfo, members: int) -> Document:
    """A listing lacks the members of a group that has no replica, or was deleted meanwhile."""
    return {
        "name": group.name,
        "kind": "group",
        "members": None if group.nbytes and not members else members,
        "nbytes": group.nbytes,
        **_of_either(group),
    }


def of_new_group(group: tw.Group) -> Document:
    """For the commands that have just given it its name."""
    record = {"name": group.prefix, "kind": "group", "members": len(group)}
    return record | {"nbytes": group.nbytes, "version": group.version}


def of_table(table: tw.TableInfo) -> Document:
    return {
        "name": table.name,
        "kind": "table",
        "fields": table.fields,
        "rows": table.rows,
        "when_full": table.when_full,
        "nbytes": table.nbytes,
        "device": "shm",
        "version": table.version,
        "expires": table.expires,
        "attrs": table.attrs,
    }


def _of_either(entry: tw.TensorInfo) -> Document:
    return {
        "device": entry.device,
        "file": entry.file,
        "version": entry.version,
        "expires": entry.expires,
        "attrs": entry.attrs or None,
    }


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    try:
        return dtypes.of_numpy(dtype).name
    except tw.InvalidArgument:  # it comes from a package that this process lacks
        return dtype.name
