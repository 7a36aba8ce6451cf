"""A cluster of format 1 opens whole, and its older nodes can do no harm."""

import json
import shutil
from contextlib import closing

import format_1
import numpy as np
import pytest
from nodes import Cluster, Etcd, paused

import tensorwell as tw
from harness import eventually
from tensorwell_service.cluster import etcd as gateway
from tensorwell_service.cluster import identity
from tensorwell_service.settings import Settings

pytestmark = pytest.mark.cluster

VERSIONS = {
    entry["key"].partition("/")[2]: entry["revision"]
    for entry in json.loads((format_1.FIXTURE / "etcd.json").read_text())
    if entry["key"].startswith(("tensors/", "groups/"))
}


@pytest.fixture
def etcd():
    with Etcd() as etcd:
        yield etcd


def test_keys_and_stores_of_format_1(etcd, directory):
    shutil.copytree(format_1.FIXTURE, directory)
    with Cluster(etcd) as cluster:
        format_1.load_keys(etcd, cluster.name)
        first = cluster.add(directory=directory / "a")
        assert len(first.members("silent")) == 2  # so it would not accept a put alone
        assert first.replicas() == 4
        nodes = [first, *(cluster.add(directory=directory / name) for name in "bc")]
        cluster.wait_for_members(3)
        assert first.silent() == []
        assert first.mapped.read("local").tolist() == [1, 2]
        for store in (store for node in nodes for store in (node.mapped, node.remote)):
            listed = store.list("cluster/") + store.list_groups("cluster/")
            assert VERSIONS.items() <= {(entry.name, entry.version) for entry in listed}
            assert len(listed) == len(VERSIONS) + 3
            assert np.array_equal(store.read("cluster/matrix"), np.arange(12).reshape(3, 4))
            lasting = store["cluster/données"]
            assert (lasting.dtype.name, lasting.tolist()) == ("bfloat16", [1.5, 1.5])
            assert lasting.expires
            assert store["cluster/seeded"].seed == (1 << 64) - 1
            model = store.get_group("cluster/model")
            assert (model.key, model["step"].item()) == ("v1", 7)
            assert model["tied"].tolist() == model["weight"].tolist() == [*range(6)]

        old = VERSIONS["cluster/matrix"]
        assert nodes[1].remote.put("cluster/matrix", [1], if_version=old).version > old
        del lasting, model
        for name in ("cluster/matrix", "cluster/données", "cluster/seeded"):
            nodes[2].remote.delete(name)
        nodes[2].remote.delete_group("cluster/model")
        eventually(lambda: not any(node.replicas() + node.cached() for node in nodes))


def test_an_upgrade_that_is_cut_off_at_any_call_is_finished_by_the_next(etcd):
    class Killed(Exception):
        pass

    def attempt(name, calls):
        settings = Settings(etcd=etcd.urls, advertise="http://127.0.0.1:1", cluster_name=name)
        with closing(gateway.Etcd(settings)) as client:
            post, allowed = client._post, iter(range(calls))

            def post_until_killed(*arguments):
                if next(allowed, None) is None:
                    raise Killed
                return post(*arguments)

            client._post = post_until_killed
            try:
                return identity.establish(client)
            except Killed:
                return None

    def contents(name):
        keys = {entry["key"]: entry["value"] for entry in format_1.dump_keys(etcd, name)}
        assert int(keys.pop("floor")) >= max(VERSIONS.values())
        return keys

    def load(name):
        for entry in json.loads((format_1.FIXTURE / "etcd.json").read_text()):
            etcd.put(f"/{name}/{entry['key']}", entry["value"])

    load("whole")
    assert json.loads(attempt("whole", 100))["format"] == 2
    for calls in range(100):
        load(name := f"cut{calls}")
        finished = attempt(name, calls)
        attempt(name, 100)
        assert contents(name) == contents("whole")
        if finished:
            break
    assert calls > 4


def test_an_older_node_that_still_runs_corrupts_nothing(etcd, directory, tmp_path):
    if not (environment := format_1.unpack(tmp_path)):
        pytest.skip("needs this repository's history")
    one_byte = {"params": {"shape": "1", "dtype": "uint8"}, "content": b"o"}
    with (
        Cluster(etcd) as cluster,
        format_1.serve(directory, etcd, cluster.name, environment) as older,
        older.http() as old,
    ):
        old.put("/v1/data/cluster/old", **one_byte).raise_for_status()
        upgraded = cluster.add()
        with upgraded.http() as new:
            refusal = new.put("/v1/data/cluster/new", **one_byte)
            assert refusal.status_code == 503
            assert f"older Tensorwell runs this cluster at {older.url}" in refusal.text
            assert old.get("/v1/data/cluster/old").content == b"o"

            with paused(older):  # nobody can tell this from a node that was stopped
                eventually(lambda: new.get("/v1/tensors/cluster/new").status_code == 404, 30)
                [silent] = upgraded.members("silent")
                new.delete(f"/v1/nodes/{silent['id']}").raise_for_status()
                version = upgraded.remote.put("cluster/new", [7]).version
            for name in ("new", "other", "old"):
                assert old.put(f"/v1/data/cluster/{name}", **one_byte).status_code >= 500
            assert old.delete("/v1/tensors/cluster/new").status_code >= 500
        kept = upgraded.remote["cluster/new"]
        assert (kept.version, kept.tolist()) == (version, [7])
        with pytest.raises(tw.NotFound):
            upgraded.remote.get("cluster/other")

        older.stop()
        assert cluster.add(directory=directory).remote.read("cluster/old").tobytes() == b"o"
