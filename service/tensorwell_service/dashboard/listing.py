"""What uses the memory: a prefix's children, or the names that match, each with its total."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, reaches_cluster
from tensorwell_core.operations import entries
from tensorwell_core.store.engine import Engine

Order = Literal["size", "name"]
Place = Literal["held", "disk", "cluster"]


class Entry(NamedTuple):
    """A name, and the bytes that it keeps. A member's are its part of its group's."""

    name: str
    kind: str
    tensors: int
    """One for a tensor, and for a group its members."""
    storage: int
    start: int | None
    """Of a member, in its group's storage."""
    size: int
    place: Place


Rows = dict[str, list[Entry]]
"""What each row of a listing stands for. A row whose name ends in a slash is a prefix."""


def count(engine: Engine, prefix: str) -> dict[str, int]:
    kinds = {"tensors": False, "groups": True}
    return {kind: sum(1 for _ in _listed(engine, prefix, groups=it)) for kind, it in kinds.items()}


def children(engine: Engine, prefix: str) -> tuple[Rows, list[Entry]]:
    """The rows one step below `prefix`, and all that they stand for."""
    every = _entries(engine, prefix) or list(_listed(engine, prefix, groups=False))  # in a group
    group_names = {entry.name for entry in every if entry.kind == "group"}
    rows: Rows = defaultdict(list)
    for entry in every:
        step, slash, _ = entry.name.removeprefix(prefix).partition("/")
        name = prefix + step
        rows[name if name in group_names else name + slash].append(entry)
    return rows, every


def matches(engine: Engine, search: str, kind: str) -> tuple[Rows, list[Entry]]:
    """The names of one kind, or of any, that contain `search` in any letter case."""
    wanted = search.casefold()
    every = _entries(engine, "")
    groups = [entry for entry in every if entry.kind == "group" and kind != "group"]
    members = (each for group in groups for each in _listed(engine, f"{group.name}/", groups=False))
    candidates = (entry for entry in chain(every, members) if kind in ("", entry.kind))
    found = [entry for entry in candidates if wanted in entry.name.casefold()]
    return {entry.name: [entry] for entry in found}, found


def page(
    engine: Engine, rows: Rows, every: Sequence[Entry], order: Order, number: int, length: int
) -> dict[str, Any]:
    """A page past the end is the last one, since names may have gone meanwhile."""
    number = max(min(number, -(-len(rows) // length)), 1)

    def largest_first(name: str) -> tuple[int, int, str]:
        sizes = _sizes(rows[name])
        return -sizes["held"], -sizes["disk"] - sizes["cluster"], name

    first = heapq.nsmallest(number * length, rows, largest_first if order == "size" else str)
    return {
        "items": [_item(engine, name, rows[name]) for name in first[(number - 1) * length :]],
        "total": _total(every) | {"entries": len(rows)},
        "page": number,
    }


def _item(engine: Engine, name: str, below: list[Entry]) -> dict[str, Any]:
    item = {"name": name, "kind": "prefix" if name.endswith("/") else below[0].kind}
    tensor = engine.run(entries.Find.of(name=name)) if item["kind"] == "tensor" else None
    layout = tensor and {"shape": tensor.layout.shape, "dtype": tensor.layout.dtype.name}
    return item | _total(below) | (layout or {})


def _total(found: Sequence[Entry]) -> dict[str, Any]:
    return {"tensors": sum(entry.tensors for entry in found), **_sizes(found)}


def _sizes(found: Iterable[Entry]) -> dict[str, int]:
    """Each storage counts once, however many views, links or members show it."""
    distinct = {(entry.storage, entry.start): entry for entry in found}
    sizes = {"held": 0, "disk": 0, "cluster": 0}
    for (storage, start), entry in distinct.items():
        if start is None or (storage, None) not in distinct:
            sizes[entry.place] += entry.size
    return sizes


def _entries(engine: Engine, prefix: str) -> list[Entry]:
    """This store's names and the cluster's, without the members of groups."""
    found = []
    for name, kind, storage, size, members, on_disk in engine.scan(prefix):
        tensors = 1 if kind == "tensor" else members
        found.append(Entry(name, kind, tensors, storage, None, size, "disk" if on_disk else "held"))
    if engine.mounts and reaches_cluster(prefix):
        found += _of_cluster(engine, max(prefix, CLUSTER_PREFIX, key=len))
    return found


def _of_cluster(engine: Engine, prefix: str) -> Iterator[Entry]:
    members: Counter[int] = Counter()
    for tensor in _listed(engine, prefix, groups=False):
        if tensor.start is None:
            yield tensor
        else:
            members[tensor.storage] += 1
    for group in _listed(engine, prefix, groups=True):
        yield group._replace(tensors=members[group.storage])


def _listed(engine: Engine, prefix: str, *, groups: bool) -> Iterator[Entry]:
    """Slower than a scan, but it reaches members and the cluster."""
    cursor: str | None = ""
    while cursor is not None:
        asked = entries.List.of(prefix=prefix, cursor=cursor, limit=MAX_PAGE_LENGTH, groups=groups)
        found, cursor = engine.run(asked)
        for handle in found:
            storage, is_far = handle.storage, handle.storage.id >= FIRST_BLOB_ID
            yield Entry(
                str(handle.name),
                "group" if groups else "tensor",
                int(not groups),
                storage.id,
                storage.start if handle.role == "member" else None,
                storage.capacity,
                "cluster" if is_far else "disk" if storage.file else "held",
            )
