"""Nodes that fill up, die, stop and come back, and an etcd that does the same."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from cli.command_line import invoke
from harness import MiB, Server, eventually, suspend

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as etcd:
        yield etcd


def block(value, nbytes=4 * MiB):
    return np.full(nbytes // 8, value, "int64")


def replicas(nodes):
    return sum(node.replicas() for node in nodes)


def test_the_cluster_holds_more_than_any_node(etcd):
    with Cluster(etcd, "--capacity", "22MiB") as cluster:
        nodes = cluster.grow_to(3)
        first = nodes[0]

        def knows_the_room():
            free = {node.url: node.mapped.usage().free for node in nodes}
            return {member["url"]: member["free"] for member in first.members()} == free

        for number in range(6):
            first.mapped.put(f"cluster/{number}", block(number))
            eventually(knows_the_room)
        first.remote.put_group("cluster/g", {"a": block(6, 2 * MiB), "b": block(7, MiB)})
        assert replicas(nodes) == 14
        with pytest.raises(tw.OutOfMemory, match="nodes needed"):
            first.remote.put("cluster/0", block(-1, 8 * MiB))
        eventually(lambda: replicas(nodes) == 14)
        for store in (first.mapped, first.remote, nodes[1].mapped):
            for number in range(6):
                assert np.array_equal(store.read(f"cluster/{number}"), block(number))
                assert store[f"cluster/{number}"][3:5].tolist() == [number] * 2
                assert store.read(f"cluster/{number}", [1, 0]).tolist() == [number] * 2
            assert np.array_equal(store.get_group("cluster/g").numpy()["b"], block(7, MiB))
        for number in range(6):
            nodes[2].remote.delete(f"cluster/{number}")
        first.remote.put("cluster/large", block(1, 16 * MiB))


def test_cached_copies_give_way_and_replicas_do_not(etcd):
    with Cluster(etcd, "--capacity", "20MiB", "--replicas", 1) as cluster:
        writer, reader = cluster.grow_to(2)
        reader.remote.put("cluster/own", block(9))
        for number in range(4):
            writer.remote.put(f"cluster/{number}", block(number))
            reader.mapped.read(f"cluster/{number}")
        assert (reader.replicas(), reader.cached()) == (1, 4)
        eventually(lambda: reader.mapped.usage().held == 20 * MiB)
        with pytest.raises(tw.OutOfMemory):
            reader.mapped.zeros(17 * MiB, dtype="uint8")
        assert reader.cached() == 4  # they could not have made room
        local = eventually(lambda: try_to(reader.mapped.zeros, 8 * MiB, dtype="uint8") is not None)
        assert (local, reader.cached()) == (True, 2)
        in_use = reader.mapped["cluster/3"]
        with pytest.raises(tw.OutOfMemory):
            reader.mapped.zeros(13 * MiB, dtype="uint8")
        assert (reader.replicas(), reader.cached(), in_use[0].item()) == (1, 2, 3)
        assert np.array_equal(writer.remote.read("cluster/own"), block(9))


def try_to(call, *args, **options):
    with suppress(tw.OutOfMemory, tw.Unavailable):
        return call(*args, **options)


def test_a_lost_node_is_made_up_for_and_rejoins_with_its_memory(etcd):
    with Cluster(etcd) as cluster:
        victim, *others = nodes = cluster.grow_to(3)
        for number in range(6):
            victim.remote.put(f"cluster/{number}", block(number, MiB))
        victim.kill()
        assert np.array_equal(others[0].remote.read("cluster/0"), block(0, MiB))
        others[1].remote.put("cluster/1", block(-1, MiB))
        others[1].remote.delete("cluster/2")
        eventually(lambda: replicas(others) == 10, 30)

        victim.start()
        eventually(lambda: victim.replicas() + victim.cached() == 4 and replicas(nodes) == 10, 30)
        assert victim.remote.read("cluster/1", 0) == -1
        assert "cluster/2" not in victim.remote
        for node in others:
            node.kill()
        assert np.array_equal(victim.remote.read("cluster/5"), block(5, MiB))
        eventually(lambda: victim.replicas() == 5, 30)


def test_with_no_replica_left_reads_fail_until_one_returns(etcd):
    with Cluster(etcd, "--replicas", 1) as cluster:
        holder, reader = cluster.grow_to(2)
        holder.remote.put("cluster/x", [1])
        holder.remote.put_group("cluster/g", {"a": [1]})
        wide = {os.urandom(32).hex(): [1] for _ in range(600)}  # too many names for etcd
        holder.remote.put_group("cluster/wide", wide)
        holder.kill()
        with pytest.raises(tw.Unavailable, match="no replica|no node"):
            reader.remote.read("cluster/x")
        cluster.wait_for_members(1)
        with pytest.raises(tw.Unavailable, match="no node"):
            reader.mapped.get("cluster/x")
        place = ("--url", reader.url, "--token", reader.token)
        assert "cluster/g/a" in invoke("info", "cluster/g", *place).text
        assert "members of 'cluster/wide': no node" in invoke("ls", *place).refusal()
        assert reader.remote.put("local", [2]).tolist() == [2]
        holder.start()
        cluster.wait_for_members(2)
        assert reader.remote.read("cluster/x").tolist() == [1]
        assert len(reader.remote.list("cluster/wide/")) == len(wide)


def test_a_damaged_copy_is_never_passed_on(etcd):
    with Cluster(etcd) as cluster:
        damaged, sound = cluster.grow_to(2)
        damaged.remote.put("cluster/x", block(1))
        reader = cluster.add()
        [file] = damaged.directory.glob("store-*/storages/*")
        with file.open("r+b") as storage:
            storage.write(b"\2")
        sound.kill()
        with pytest.raises(tw.Unavailable, match="digest|no node"):
            reader.remote.read("cluster/x")
        sound.start()
        cluster.wait_for_members(3)
        assert np.array_equal(reader.remote.read("cluster/x"), block(1))
        assert np.array_equal(damaged.remote.read("cluster/x"), block(1))


def test_a_node_keeps_its_replicas_from_the_wrong_cluster(etcd):
    with Cluster(etcd) as cluster:
        [node] = cluster.grow_to(1)
        node.remote.put("cluster/x", [1])
        node.stop()
        node.flags += ["--cluster-name", "typo"]
        node.start()
        with pytest.raises(tw.Unavailable, match="another cluster"):
            node.remote.put("cluster/y", [1])
        node.stop()
        del node.flags[-2:]
        node.start()
        assert node.remote.read("cluster/x").tolist() == [1]


class Race:
    """Writers add one to a group through every node, by compare-and-swap, while readers check."""

    def __init__(self, nodes):
        self.acknowledged = 0
        self.values = []
        self._nodes = nodes
        self._done = threading.Event()
        nodes[0].remote.put_group("cluster/count", self._members(0))

    def progress(self):
        seen = self.acknowledged
        eventually(lambda: self.acknowledged >= seen + 3, 60)

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(2 * len(self._nodes)) as pool:
            tasks = [
                pool.submit(self._loop, node, writes) for node in self._nodes for writes in (0, 1)
            ]
            try:
                yield
            finally:
                self._done.set()
                for task in tasks:
                    task.result()
        assert len(set(self.values)) == len(self.values), "two writers won one version"

    def _members(self, value):
        return {"a": block(value, MiB), "b": block(value, 256)}

    def _loop(self, node, writes):
        with node.connect(shared_memory=bool(writes), timeout=5) as store:
            while not self._done.wait(0.01):
                with suppress(tw.Unavailable, tw.Timeout, tw.Conflict):
                    self._step(store, writes)

    def _step(self, store, writes):
        floor = self.acknowledged
        group = store.get_group("cluster/count")
        [value] = np.unique(np.concatenate(list(group.numpy().values())))
        assert value >= floor, "a stale read, or a lost put"
        if writes:
            store.put_group("cluster/count", self._members(value + 1), if_version=group.version)
            self.values.append(value + 1)
            self.acknowledged = max(self.values)


@pytest.mark.timeout(300)
def test_racing_writers_through_kills_a_stopped_node_and_the_loss_of_etcd():
    with Etcd(3) as etcd, Cluster(etcd) as cluster:
        nodes = cluster.grow_to(3)
        race = Race(nodes)
        with race.running():
            race.progress()
            for node in nodes[:2]:
                node.kill()
                race.progress()
                node.start()
                cluster.wait_for_members(3, via=node)

            suspend(nodes[2].process)
            try:
                cluster.wait_for_members(2, via=nodes[0])
                race.progress()
            finally:
                nodes[2].process.send_signal(signal.SIGCONT)
            cluster.wait_for_members(3)

            etcd.members[0].kill()
            race.progress()
            etcd.members[1].kill()
            for node in nodes:
                started = time.monotonic()
                with pytest.raises(tw.Unavailable, match="quorum"):
                    node.remote.read("cluster/count/b")
                assert time.monotonic() - started < 20
                assert node.remote.put("local", [1]).tolist() == [1]
            with pytest.raises(tw.Unavailable):
                nodes[0].remote.wait("cluster/never")
            for member in etcd.members[:2]:
                member.start()
            race.progress()
        for node in nodes:
            assert (
                eventually(lambda n=node: try_to(n.remote.read, "cluster/count/b", 0))
                >= race.acknowledged
            )
        eventually(lambda: replicas(nodes) == 2, 30)


def test_a_store_is_a_node_until_it_leaves(etcd):
    with Cluster(etcd) as cluster:
        [node] = cluster.grow_to(1)
        node.remote.put("cluster/x", [1])
        node.remote.put("local", [2])
        with Server(node.directory) as second, second.connect() as store:
            with pytest.raises(tw.InvalidArgument, match="--etcd"):
                store.put("cluster/x", [3])
            assert store.read("local").tolist() == [2]
        with node.connect(shared_memory=True) as store:
            assert store.read("cluster/x").tolist() == [1]

        assert "stop it first" in invoke("leave", "--dir", node.directory).refusal()
        node.stop()
        assert "dropped 1 version" in invoke("leave", "--dir", node.directory).text
        with tw.open(node.directory) as store:
            assert (store.usage().held, store.read("local").tolist()) == (0, [2])
            assert store.put("cluster/x", [4]).tolist() == [4]
        assert "no node" in invoke("leave", "--dir", node.directory).refusal()
