"""What a clustered node adds to the metrics and the dashboard, and keeps without etcd."""

import numpy as np
import pytest
from browser import CHROMIUM, Browser, Tab
from watched import Metrics

from cluster.nodes import Cluster, Etcd
from harness import eventually

pytestmark = pytest.mark.cluster


@pytest.fixture
def cluster():
    with Etcd() as etcd, Cluster(etcd, "--replicas", 1) as cluster:
        first, second, _ = cluster.grow_to(3)
        second.remote.put("cluster/shared", np.arange(6).reshape(2, 3))
        for name in ("a", "z"):
            first.mapped.zeros(1, name=name)
        yield cluster


def names(http, **query):
    page = http.get(
        "/v1/dashboard/names", params={"kind": "tensor", "order": "name", **query}
    ).json()
    return [item["name"] for item in page["items"]]


def test_metrics_and_names_with_etcd_and_without(cluster):
    with cluster.nodes[0].http() as http:
        eventually(lambda: Metrics(http)("cluster_members") == 3)
        metrics = Metrics(http)
        assert metrics("cluster_connected") == 1
        assert [sample.value for sample in metrics.of("cluster_underreplicated")] == [0]
        urls = {sample.labels["url"] for sample in metrics.of("cluster_member")}
        assert urls == {node.url for node in cluster.nodes}
        assert names(http) == ["a", "cluster/shared", "z"]
        assert names(http, search="SHAR") == names(http, page=2, limit=1) == ["cluster/shared"]

        cluster.etcd.members[0].kill()
        eventually(lambda: Metrics(http)("cluster_connected") == 0, 30)
        assert http.get("/readyz").is_success
        assert names(http) == ["a", "z"]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_dashboard_shows_the_members_and_another_nodes_tensor(cluster):
    first, *others = cluster.nodes
    with Browser() as browser:
        tab = Tab(browser)
        tab.go(f"{first.url}/#name=cluster/shared")
        tab.type("#token", first.token, enter=True)
        tab.wait_for("#members td", f"{first.url} (this node)")
        for node in others:
            tab.wait_for("#members td", node.url)
        tab.wait_for("#counts", "3 tensors")
        tab.wait_for("#names tr", "cluster/\t1 tensor\t48 B in the cluster")
        tab.wait_for("#stats dd", "2.5")
        others[-1].kill()
        tab.wait_for("#members td", f"{others[-1].url} (silent)")
        assert tab.errors() == []


def test_the_tree_goes_into_a_group_of_the_cluster(cluster):
    cluster.nodes[1].remote.put_group("cluster/model", {"a": np.ones(8), "b": np.ones(16)})

    def rows(prefix):
        with cluster.nodes[0].http() as http:
            items = http.get("/v1/dashboard/names", params={"prefix": prefix}).json()["items"]
        return [(item["name"], item["tensors"]) for item in items]

    assert rows("cluster/") == [("cluster/model", 2), ("cluster/shared", 1)]
    assert rows("cluster/model/") == [("cluster/model/b", 1), ("cluster/model/a", 1)]


def test_zarr_serves_another_nodes_tensor(cluster):
    with cluster.nodes[0].http() as http:
        version = http.get("/v1/tensors/cluster/shared").json()["version"]
        below = http.get("/zarr/cluster/zarr.json").json()["consolidated_metadata"]["metadata"]
        assert below["shared"]["shape"] == [2, 3]
        chunk = f"/zarr-at/{version}/cluster/shared/c/0/0"
        assert http.get(chunk).content == np.arange(6).tobytes()
        cluster.nodes[1].remote.put("cluster/shared", np.zeros((2, 3), "int64"))
        assert http.get(chunk).status_code == 410


def test_a_token_of_a_prefix_lists_its_own_names_on_a_node(cluster):
    with cluster.nodes[0].http() as http:
        made = [http.post("/v1/tokens", json={"prefix": it}).json() for it in ("a", "cluster/s")]
        for token, name in zip(made, ("a", "cluster/shared"), strict=True):
            http.headers["authorization"] = f"Bearer {token['token']}"
            assert names(http) == names(http, kind="") == [name]
