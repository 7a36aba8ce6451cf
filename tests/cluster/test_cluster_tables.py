"""A table is local to its node."""

import pytest
from nodes import Cluster, Etcd

import tensorwell as tw

pytestmark = pytest.mark.cluster


def test_a_node_has_tables_of_its_own_but_none_under_the_clusters_prefix(tmp_path):
    with Etcd() as etcd, Cluster(etcd) as cluster:
        cluster.grow_to(1)
        [node] = cluster.nodes
        for row_id, store in enumerate((node.mapped, node.remote)):
            assert store.table("local", {"x": "int8"}, 2).add({"x": 1}) == row_id
            assert [table.name for table in store.list_tables()] == ["local"]
            store.save("local", tmp_path / "t.npz")
            with pytest.raises(tw.InvalidArgument, match="table"):
                store.table("cluster/t", {"x": "int8"}, 2)
            with pytest.raises(tw.InvalidArgument, match="table"):
                store.table("cluster/t")
            with pytest.raises(tw.InvalidArgument, match="table"):
                store.load(tmp_path / "t.npz", "cluster/t")
