"""What uses the memory: a prefix's children, or the names that match, each with its total."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from tensorwell_core.handle import GroupHandle
from tensorwell_core.names import CLUSTER_PREFIX, reaches_cluster
from tensorwell_core.operations import records, tree
from tensorwell_core.operations.tree import Branch, Leaf, Tree
from tensorwell_core.store.engine import Engine
from tensorwell_core.table.spec import Spec

Order = Literal["size", "name"]

_MOST_TABLES = 1_000_000


def children(engine: Engine, prefix: str) -> Tree:
    """A token of a prefix starts at that prefix."""
    prefix = engine.rights.narrowed(prefix)
    return tree.divided(prefix, list(_as_put(tree.below(engine, prefix))))


def matches(engine: Engine, search: str, kind: str) -> Tree:
    """The names of one kind, or of any, that contain `search` in any letter case."""
    wanted = search.casefold()
    every = tree.below(engine, engine.rights.prefix)
    groups = {leaf.name for leaf in every if leaf.kind == "group" and kind in ("", "tensor")}
    members = (leaf for name in groups for leaf in tree.listed(engine, f"{name}/", groups=False))
    found = defaultdict(list)
    for leaf in _as_put(chain(every, members)):
        if kind in ("", leaf.kind) and wanted in leaf.name.casefold():
            found[leaf.name].append(leaf)
    return tree.tree("", found)


def page(engine: Engine, found: Tree, order: Order, number: int, length: int) -> dict[str, Any]:
    """A page past the end is the last one, since names may have gone meanwhile."""
    items = found.items if order == "size" else sorted(found.items, key=attrgetter("name"))
    number = max(min(number, -(-len(items) // length)), 1)
    limits = {limit.prefix: limit.size for limit in engine.limits()}
    rows = []
    for item in items[(number - 1) * length : number * length]:
        limit = limits.get(f"{item.name}/" if item.kind == "group" else item.name)
        row = {"name": item.name, "kind": item.kind, "limit": limit}
        rows.append(row | _total(item) | _contents(engine, item))
    return {
        "prefix": found.total.name,
        "items": rows,
        "total": _total(found.total) | {"entries": len(items)},
        "page": number,
    }


def counts(engine: Engine) -> dict[str, int]:
    """Of the names that `usage` does not count: tables, and those of the cluster."""
    prefix = engine.rights.prefix
    found = {"tables": len(engine.page(prefix, "", _MOST_TABLES, "table"))}
    if engine.mounts and reaches_cluster(prefix):
        for kind, groups in (("tensors", False), ("groups", True)):
            found[kind] = sum(1 for _ in tree.listed(engine, CLUSTER_PREFIX, groups=groups))
    return found


def _as_put(leaves: Iterable[Leaf]) -> Iterator[Leaf]:
    """Records have one name, and a state's structure is shown with its group."""
    for leaf in leaves:
        encoded = None if leaf.start is None else records.encoded_by(leaf.name)
        if encoded is None:
            yield leaf
        elif encoded.kind == "records":
            yield leaf._replace(name=encoded.name, kind="records", tensors=0)


def _contents(engine: Engine, branch: Branch) -> dict[str, Any]:
    """It gets nothing: that would count as a use, and keep the name from being evicted."""
    name, kind = branch.name, branch.kind
    if kind == "prefix":
        return {}
    match engine.find(name + records.OFFSETS if kind == "records" else name):
        case None:
            return {}
        case offsets if kind == "records":
            return {"length": offsets.layout.numel - 1}
        case table if table.role == "table":
            return {"length": Spec.of(table).rows}
        case whole if whole.role == "group":
            group = engine.group_of(whole) if engine.is_local(name) else None
            return _members(group) if group else {}
        case tensor:
            return {"shape": tensor.layout.shape, "dtype": tensor.layout.dtype.name}


def _members(group: GroupHandle) -> dict[str, Any]:
    parts = [records.encoded_by(f"{group.whole.name}/{key}") for key in group.members]
    return {
        "tensors": parts.count(None),
        "records": len({part.name for part in parts if part and part.kind == "records"}),
        "is_state": records.STATE in group.members,
    }


def _total(branch: Branch) -> dict[str, Any]:
    sizes = {"held": branch.memory, "disk": branch.disk, "cluster": branch.cluster}
    return {"tensors": branch.tensors, **sizes}
