"""What is large: names as a tree, divided at their slashes, with the bytes below each branch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import PAGESIZE
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Handle
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, reaches_cluster
from tensorwell_core.operations import entries
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation
from tensorwell_core.operations.context import Context

Place = Literal["memory", "disk", "cluster"]


class Leaf(NamedTuple):
    """A name, or a version that it keeps, and its bytes. A member's are its part of its group's."""

    name: str
    kind: str
    tensors: int
    """One for a tensor, and for a group its members."""
    storage: int
    start: int | None
    """Of a member, in its group's storage."""
    size: int
    place: Place


@dataclass(frozen=True, slots=True)
class Branch:
    """What a name takes, with its history, or all the names under a prefix. In bytes."""

    name: str
    """A prefix ends in a slash."""
    kind: str
    """`tensor`, `group`, `table` or `prefix`."""
    tensors: int
    """How many, with the members of groups."""
    memory: int
    """In this store's shared memory."""
    disk: int
    """On the disk device."""
    cluster: int
    """Under the cluster's names, wherever their copies are."""

    @property
    def rank(self) -> tuple[int, int, str]:
        return -self.memory, -self.disk - self.cluster, self.name


@dataclass(frozen=True, slots=True)
class Tree:
    """A prefix and what lies one step below it. In each, a storage counts once."""

    total: Branch
    """Less than the sum of the items, if they share storages."""
    items: list[Branch]
    """The largest first."""


class Survey(Operation[Tree], op="du"):
    """What the names and the prefixes one step below a prefix take."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    prefix: f.Prefix = ""

    def run(self, engine: Context) -> Tree:
        engine.expect_work()
        prefix = engine.rights.narrowed(self.prefix)
        return divided(prefix, below(engine, prefix))

    def encode(self, result: Tree) -> Any:
        return msgspec.to_builtins(result)

    def decode(self, document: Any) -> Tree:
        return msgspec.convert(document, Tree)


def below(engine: Context, prefix: str) -> list[Leaf]:
    """The names under a prefix, or inside a group its members."""
    return _names(engine, prefix) or list(listed(engine, prefix, groups=False))


def divided(prefix: str, every: list[Leaf]) -> Tree:
    group_names = {leaf.name for leaf in every if leaf.kind == "group"}
    branches = defaultdict(list)
    for leaf in every:
        step, slash, _ = leaf.name.removeprefix(prefix).partition("/")
        name = prefix + step
        branches[name if name in group_names else name + slash].append(leaf)
    return tree(prefix, branches)


def tree(prefix: str, branches: dict[str, list[Leaf]]) -> Tree:
    items = [
        _branch(name, "prefix" if name.endswith("/") else leaves[0].kind, leaves)
        for name, leaves in branches.items()
    ]
    every = [leaf for leaves in branches.values() for leaf in leaves]
    return Tree(_branch(prefix, "prefix", every), sorted(items, key=lambda item: item.rank))


def _names(engine: Context, prefix: str) -> list[Leaf]:
    """This store's names and the cluster's, without the members of groups."""
    found = []
    for name, kind, storage, size, members, on_disk in engine.scan(prefix):
        tensors = 1 if kind == "tensor" else members
        found.append(
            Leaf(name, kind, tensors, storage, None, size, "disk" if on_disk else "memory")
        )
        if kind == "group":
            with suppress(NotFound):  # it was deleted meanwhile
                found += map(_older, engine.history(name)[1:])
    if reaches_cluster(prefix) and not engine.is_local(CLUSTER_PREFIX):
        found += _of_cluster(engine, max(prefix, CLUSTER_PREFIX, key=len))
    return found


def listed(engine: Context, prefix: str, *, groups: bool) -> Iterator[Leaf]:
    """Slower than a scan, but it reaches members and the cluster."""
    return map(_leaf, entries.listing(lambda page: page.run(engine), prefix=prefix, groups=groups))


def _branch(name: str, kind: str, leaves: Sequence[Leaf]) -> Branch:
    return Branch(name, kind, sum(leaf.tensors for leaf in leaves), **_sizes(leaves))


def _sizes(leaves: Iterable[Leaf]) -> dict[str, int]:
    """Each storage counts once, however many views, links or members show it."""
    distinct = {(leaf.storage, leaf.start): leaf for leaf in leaves}
    sizes = {"memory": 0, "disk": 0, "cluster": 0}
    for (storage, start), leaf in distinct.items():
        if start is None or (storage, None) not in distinct:
            sizes[leaf.place] += leaf.size
    return sizes


def _of_cluster(engine: Context, prefix: str) -> Iterator[Leaf]:
    members: Counter[int] = Counter()
    for tensor in listed(engine, prefix, groups=False):
        if tensor.start is None:
            yield tensor
        else:
            members[tensor.storage] += 1
    for group in listed(engine, prefix, groups=True):
        yield group._replace(tensors=members[group.storage])


def _leaf(handle: Handle) -> Leaf:
    storage, is_group = handle.storage, handle.role == "group"
    return Leaf(
        str(handle.name),
        "group" if is_group else "tensor",
        int(not is_group),
        storage.id,
        storage.start if handle.role == "member" else None,
        storage.capacity,
        "cluster" if storage.id >= FIRST_BLOB_ID else "disk" if storage.file else "memory",
    )


def _older(version: Handle) -> Leaf:
    end = version.storage.end
    return _leaf(version)._replace(size=end if version.storage.file else end + -end % PAGESIZE)
