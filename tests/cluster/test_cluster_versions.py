"""Versions and lifetimes, when etcd goes back in time or the nodes' clocks are wrong."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from harness import eventually

pytestmark = pytest.mark.cluster

SERVE_WITH_A_WRONG_CLOCK = """
import time
right = time.time
time.time = lambda: right() + {seconds}
from tensorwell_service.cli import main
main()
"""


def is_serving(node):
    with node.http() as http:
        return "cluster_connected 1" in http.get("/metrics").text


@pytest.mark.parametrize("restart", [False, True], ids=["nodes run on", "nodes restart"])
def test_no_version_repeats_after_etcd_is_restored(restart):
    with Etcd() as etcd, Cluster(etcd) as cluster, ThreadPoolExecutor() as pool:
        writer, follower = nodes = cluster.grow_to(2)
        writer.remote.put("cluster/kept", [0])
        restore = etcd.snapshot()
        lost = [writer.remote.put("cluster/x", [step]).version for step in range(20)]
        for node in nodes * restart:
            node.stop()
        restore()
        for node in nodes * restart:
            node.start()
        eventually(lambda: all(map(is_serving, nodes)), 30)

        waiting = pool.submit(follower.remote.wait, "cluster/x", lost[-1], 20)
        time.sleep(0.3)
        version = writer.remote.put("cluster/x", [-1]).version
        assert version > max(lost)
        assert waiting.result() == version
        assert follower.remote.read("cluster/kept").tolist() == [0]
        with pytest.raises(tw.Conflict):
            follower.remote.put("cluster/x", [-2], if_version=lost[0])


def test_an_emptied_etcd_is_not_taken_for_an_empty_cluster():
    with Etcd() as etcd, Cluster(etcd) as cluster:
        [node] = cluster.grow_to(1)
        node.remote.put("cluster/x", [1])
        etcd.call("kv/deleterange", key="AA==", range_end="AA==")
        with node.http() as http:
            assert http.get("/v1/data/cluster/x").status_code == 503
            eventually(lambda: "another cluster" in http.get("/v1/data/cluster/x").text)
        assert node.replicas() == 1


def test_a_wrong_clock_neither_ends_a_name_early_nor_lowers_a_version():
    with Etcd() as etcd, Cluster(etcd) as cluster:
        for seconds in (3600, -3600):
            code = SERVE_WITH_A_WRONG_CLOCK.format(seconds=seconds)
            cluster.add(command=[sys.executable, "-c", code])
        ahead, behind = (node.remote for node in cluster.grow_to(2))
        behind.put("cluster/lasting", [1], ttl=600)
        ahead.put("cluster/brief", [1], ttl=0.5)
        eventually(lambda: "cluster/brief" not in behind)
        assert ahead.read("cluster/lasting").tolist() == [1]

        versions = []
        for store in (ahead, behind) * 4:
            with suppress(tw.NotFound):
                store.delete("cluster/x")
            versions.append(store.put("cluster/x", [1]).version)
        assert versions == sorted(set(versions))
