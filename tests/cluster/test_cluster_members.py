"""Which nodes count towards the replicas of a put."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import NODE_SECONDS, Cluster, Etcd, paused

from cli.command_line import invoke
from harness import eventually

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as etcd:
        yield etcd


def put(node, name):
    """One attempt, where the Python client would retry."""
    with node.http() as http:
        return http.put(f"/v1/data/{name}", params={"shape": "1", "dtype": "uint8"}, content=b"x")


def test_the_first_node_back_after_an_outage_is_not_the_whole_cluster(etcd):
    with Cluster(etcd) as cluster, ThreadPoolExecutor() as pool:
        first, *others = cluster.grow_to(3)
        with paused(others[0]), paused(others[1]):
            with paused(etcd.members[0]):
                time.sleep(NODE_SECONDS + 1)
            eventually(lambda: len(first.silent()) == 2 and len(first.members()) == 1, 30)
            putting = pool.submit(first.remote.put, "cluster/x", [1])
            with pytest.raises(TimeoutError):
                putting.result(1)
        putting.result(30)
        first.kill()
        assert [node.remote.read("cluster/x").tolist() for node in others] == [[1], [1]]


def test_an_operator_removes_a_node_that_is_gone_for_good(etcd):
    with Cluster(etcd, "--read-token", "only-to-read") as cluster:
        node, gone = cluster.grow_to(2)
        place = ("--url", node.url, "--token", node.token)
        [gone_id] = [member["id"] for member in node.members() if not member["is_self"]]
        assert "is running" in invoke("nodes", "--remove", gone_id, *place).refusal()
        assert put(node, "cluster/before").is_success
        gone.kill()

        refused = put(node, "cluster/x")
        assert refused.status_code == 503
        assert all(hint in refused.text for hint in (gone_id, gone.url, "nodes --remove"))
        assert "silent" in invoke("nodes", *place).text
        with node.http() as http:
            metrics = http.get("/metrics").text
            reader = {"authorization": "Bearer only-to-read"}
            assert http.delete(f"/v1/nodes/{gone_id}", headers=reader).status_code == 403
            assert http.delete("/v1/nodes/unknown").status_code == 404
        assert "cluster_silent 1" in metrics
        assert "cluster_underreplicated 1" in metrics

        left = json.loads(invoke("nodes", "--remove", gone_id, "--json", *place).text)
        assert [member["url"] for member in left] == [node.url]
        assert put(node, "cluster/x").is_success

        gone.start()  # it counts again
        eventually(lambda: gone.replicas() == 2, 30)


def test_a_node_that_shuts_down_stops_counting_unless_all_do(etcd):
    with Cluster(etcd) as cluster:
        first, second = cluster.grow_to(2)
        first.stop()
        second.stop()
        second.start()
        assert (put(second, "cluster/x").status_code, second.silent()) == (503, [first.url])

        first.start()
        cluster.wait_for_members(2)
        first.stop()
        assert put(second, "cluster/x").is_success
        assert second.silent() == []


def test_a_new_store_at_a_lost_nodes_address_takes_its_place(etcd, directory):
    with Cluster(etcd) as cluster:
        node, lost = cluster.grow_to(2)
        [lost_id] = [member["id"] for member in node.members() if not member["is_self"]]
        lost.kill()
        lost.directory = directory
        lost.start()

        def ids():
            return {member["id"] for member in node.members() + node.members("silent")}

        eventually(lambda: len(now := ids()) == 2 and lost_id not in now, 30)


def test_a_node_that_asks_for_fewer_replicas_undoes_none(etcd):
    with Cluster(etcd) as cluster:
        careful, careless = cluster.add(), cluster.add("--replicas", 1)
        cluster.wait_for_members(2)
        for number in range(8):
            assert put(careless, f"cluster/{number}").is_success
        time.sleep(1)  # several rounds of repair
        assert (careful.replicas(), careless.replicas()) == (8, 8)
