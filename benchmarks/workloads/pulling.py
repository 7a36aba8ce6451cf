"""A cluster tensor's first use on a node that lacks it, and the plain download that it rivals."""

from collections.abc import Iterator

from benchmarks.payloads import expect_same, payload, stamp
from benchmarks.systems.cluster import Nodes
from benchmarks.trials import Timed, Trial


def pull(nodes: Nodes, nbytes: int) -> Iterator[Trial]:
    """Before each `get`, a new version is put on the other node."""
    array = payload(nbytes)
    with (
        nodes.holder.connect(shared_memory=True) as holder,
        nodes.other.connect(shared_memory=True) as other,
    ):

        def prepare() -> None:
            stamp(array)
            holder.put("cluster/x", array)

        yield Timed(
            lambda: other.get("cluster/x").numpy(), lambda got: expect_same(got, array), prepare
        )
        holder.delete("cluster/x")


def read_directly(nodes: Nodes, nbytes: int) -> Iterator[Trial]:
    array = payload(nbytes)
    with nodes.holder.connect(shared_memory=False) as holder:
        holder.put("x", array)
        yield Timed(lambda: holder.read("x"), lambda got: expect_same(got, array))
        holder.delete("x")
