"""Files and backups on a cluster's node."""

import json

import numpy as np
import pytest
from nodes import Cluster, Etcd

from tensorwell_service.cli import run

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def nodes():
    with Etcd() as etcd, Cluster(etcd) as cluster:
        yield cluster.grow_to(2)


def test_a_file_goes_in_through_one_node_and_out_through_another(nodes, tmp_path):
    table = np.array([("2024-01-05", "año")] * 6, [("day", "M8[D]"), ("name", "U3")]).reshape(2, 3)
    np.savez(tmp_path / "in.npz", table=table.T, days=table["day"])
    np.save(tmp_path / "in.npy", table.T)
    nodes[0].remote.load(tmp_path / "in.npz", "cluster/g", attrs={"step": 1})
    nodes[0].mapped.load(tmp_path / "in.npy", "cluster/x", attrs={"step": 2})
    for store in (nodes[1].mapped, nodes[1].remote):
        store.save("cluster/g", tmp_path / "out.safetensors")
        store.save("cluster/x", tmp_path / "out.npy")
        group, x = (
            store.load(tmp_path / "out.safetensors", "g"),
            store.load(tmp_path / "out.npy", "x"),
        )
        assert (group.attrs, x.attrs) == ({"step": 1}, {"step": 2})
        assert group["table"].tolist() == x.tolist() == table.T.tolist()


def test_a_backup_has_only_the_nodes_own_names(nodes, tmp_path, capsys):
    node = nodes[0]
    node.remote.put("cluster/shared", 1)
    node.remote.put("own", 2)
    for flags in (["--url", node.url, "--token", node.token], ["--dir", str(node.directory)]):
        assert run(["backup", str(tmp_path), "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["names"] == 1
        node.remote.delete("own")
        assert run(["restore", str(tmp_path), *flags]) == 0
        assert (node.remote.read("own"), node.remote.read("cluster/shared")) == (2, 1)
        capsys.readouterr()
