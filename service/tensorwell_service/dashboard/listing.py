"""What uses the memory: a prefix's children, or the names that match, each with its total."""

from collections import defaultdict
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from tensorwell_core.operations import entries, tree
from tensorwell_core.operations.tree import Branch, Tree
from tensorwell_core.store.engine import Engine

Order = Literal["size", "name"]


def count(engine: Engine, prefix: str) -> dict[str, int]:
    return {
        kind: sum(1 for _ in tree.listed(engine, prefix, groups=groups))
        for kind, groups in (("tensors", False), ("groups", True))
    }


def matches(engine: Engine, search: str, kind: str) -> Tree:
    """The names of one kind, or of any, that contain `search` in any letter case."""
    wanted = search.casefold()
    every = tree.leaves(engine, "")
    groups = {leaf.name for leaf in every if leaf.kind == "group" and kind != "group"}
    members = (leaf for name in groups for leaf in tree.listed(engine, f"{name}/", groups=False))
    found = defaultdict(list)
    for leaf in chain(every, members):
        if kind in ("", leaf.kind) and wanted in leaf.name.casefold():
            found[leaf.name].append(leaf)
    return tree.tree("", found)


def page(engine: Engine, found: Tree, order: Order, number: int, length: int) -> dict[str, Any]:
    """A page past the end is the last one, since names may have gone meanwhile."""
    items = found.items if order == "size" else sorted(found.items, key=attrgetter("name"))
    number = max(min(number, -(-len(items) // length)), 1)
    return {
        "items": [_item(engine, it) for it in items[(number - 1) * length : number * length]],
        "total": _total(found.total) | {"entries": len(items)},
        "page": number,
    }


def _item(engine: Engine, branch: Branch) -> dict[str, Any]:
    tensor = engine.run(entries.Find.of(name=branch.name)) if branch.kind == "tensor" else None
    layout = tensor and {"shape": tensor.layout.shape, "dtype": tensor.layout.dtype.name}
    return {"name": branch.name, "kind": branch.kind} | _total(branch) | (layout or {})


def _total(branch: Branch) -> dict[str, Any]:
    sizes = {"held": branch.memory, "disk": branch.disk, "cluster": branch.cluster}
    return {"tensors": branch.tensors, **sizes}
