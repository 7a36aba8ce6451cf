"""What uses the memory: a prefix's children, or the names that match, each with its total."""

import heapq
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import FIRST_BLOB_ID
from tensorwell_core.operations import entries
from tensorwell_core.store.engine import Engine

Order = Literal["size", "name"]
Place = Literal["held", "disk", "cluster"]


class Entry(NamedTuple):
    """A name, and the bytes that it keeps. A member's are its part of its group's."""

    name: str
    kind: str
    is_member: bool
    storage: int
    start: int
    size: int
    place: Place


Rows = dict[str, list[Entry]]
"""What each row of a listing stands for. A row whose name ends in a slash is a prefix."""


def scan(engine: Engine, prefix: str, *, groups: bool) -> Iterator[Entry]:
    cursor: str | None = ""
    while cursor is not None:
        listing = entries.List.of(
            prefix=prefix, cursor=cursor, limit=MAX_PAGE_LENGTH, groups=groups
        )
        found, cursor = engine.run(listing)
        yield from map(_entry, found)


def count(engine: Engine, prefix: str) -> dict[str, int]:
    kinds = {"tensors": False, "groups": True}
    return {kind: sum(1 for _ in scan(engine, prefix, groups=flag)) for kind, flag in kinds.items()}


def children(engine: Engine, prefix: str) -> tuple[Rows, list[Entry]]:
    """The rows one step below `prefix`, and all that they stand for. A group has its members."""
    groups = list(scan(engine, prefix, groups=True))
    every = [*groups, *scan(engine, prefix, groups=False)]
    group_names = {group.name for group in groups}
    rows: Rows = defaultdict(list)
    for entry in every:
        step, slash, _ = entry.name.removeprefix(prefix).partition("/")
        name = prefix + step
        rows[name if name in group_names else name + slash].append(entry)
    return rows, every


def matches(engine: Engine, search: str, kind: str) -> tuple[Rows, list[Entry]]:
    """The names of one kind, or of any, that contain `search` in any letter case."""
    wanted = search.casefold()
    groups = [] if kind == "tensor" else list(scan(engine, "", groups=True))
    found = [group for group in groups if wanted in group.name.casefold()]
    rows = {group.name: [group] for group in found}
    by_storage = {group.storage: rows[group.name] for group in found}
    for entry in scan(engine, "", groups=False):
        if entry.is_member and entry.storage in by_storage:
            by_storage[entry.storage].append(entry)
        if kind in ("", entry.kind) and wanted in entry.name.casefold():
            rows[entry.name] = [entry]
            found.append(entry)
    return rows, found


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
    return {"tensors": sum(entry.kind == "tensor" for entry in found), **_sizes(found)}


def _sizes(found: Iterable[Entry]) -> dict[str, int]:
    """Each storage counts once, however many views, links or members show it."""
    wholes: dict[int, Entry] = {}
    parts: dict[tuple[int, int], Entry] = {}
    for entry in found:
        if entry.is_member:
            parts[entry.storage, entry.start] = entry
        else:
            wholes[entry.storage] = entry
    sizes = {"held": 0, "disk": 0, "cluster": 0}
    for entry in (*wholes.values(), *(p for p in parts.values() if p.storage not in wholes)):
        sizes[entry.place] += entry.size
    return sizes


def _entry(handle: Handle) -> Entry:
    storage, is_member = handle.storage, handle.role == "member"
    size = storage.capacity if storage.end else 0
    place: Place = "cluster" if storage.id >= FIRST_BLOB_ID else "disk" if storage.file else "held"
    if place == "held" and not is_member:
        size += -size % mmap.PAGESIZE
    kind = "tensor" if handle.role in ("view", "member") else handle.role
    return Entry(str(handle.name), kind, is_member, storage.id, storage.start, size, place)
