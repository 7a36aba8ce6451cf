"""Cluster names through three healthy nodes."""

import asyncio
import io
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from harness import MiB, empty_out, eventually, run_python

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster():
    with Etcd() as etcd, Cluster(etcd) as cluster:
        cluster.add("--workers", 2)
        cluster.grow_to(3)
        yield cluster


@pytest.fixture
def nodes(request, cluster):
    failures = request.session.testsfailed
    yield cluster.nodes
    for node in cluster.nodes:
        empty_out(node.mapped, check=request.session.testsfailed == failures)


@pytest.fixture(params=["mapped", "remote"])
def stores(request, nodes):
    return [getattr(node, request.param) for node in nodes]


def test_a_put_through_one_node_is_read_through_all(stores):
    data = np.arange(3 * MiB // 4, dtype="float32").reshape(-1, 3)
    put = stores[0].put("cluster/x", data)
    for store in stores:
        tensor = store["cluster/x"]
        assert (tensor.name, tensor.version, tensor.shape) == (put.name, put.version, data.shape)
        assert np.array_equal(tensor.numpy(), data)
        assert np.array_equal(tensor.t()[1].numpy(), data[:, 1])
        assert np.array_equal(store.read("cluster/x", ([5, 2], slice(1))), data[[5, 2], :1])
        assert tensor.digest() == put.digest()
        assert "cluster/x" in store


@pytest.mark.parametrize("data", [np.float64(2), np.empty((0, 3), "int8"), np.eye(3)[::-1].T])
def test_odd_arrays(stores, data):
    stores[1].put("cluster/odd", data)
    np.testing.assert_array_equal(stores[2].read("cluster/odd"), data, strict=True)


def test_other_names_stay_local(stores):
    stores[0].put("x", [1])
    stores[0].put("cluster", [2])
    assert "x" not in stores[1]
    assert "cluster" not in stores[1]
    with pytest.raises(tw.InvalidArgument, match="belong to the cluster"):
        stores[1].put_group("cluster", {"x": [1]})


def test_no_node_gives_an_old_version_after_a_put_or_delete(stores):
    for step in range(12):
        stores[step % 3].put("cluster/x", [step])
        assert [store.read("cluster/x").item() for store in stores] == [step] * 3
    stores[0].delete("cluster/x")
    for store in stores:
        assert "cluster/x" not in store
        with pytest.raises(tw.NotFound):
            store.read("cluster/x")
    with pytest.raises(tw.NotFound):
        stores[1].delete("cluster/x")


def test_a_handle_outlives_its_version(stores, nodes):
    stores[0].put("cluster/x", [1, 2])
    old = stores[2]["cluster/x"]
    stores[1].delete("cluster/x")
    eventually(lambda: not nodes[2].replicas() + nodes[2].cached())
    assert old.tolist() == [1, 2]
    assert pickle.loads(pickle.dumps(old)).tolist() == [1, 2]


def test_cluster_tensors_never_change_in_place(stores, nodes):
    tensor = stores[0].put("cluster/x", [1.0])
    for change in (tensor.zero_, tensor.touch_, lambda: tensor.numpy(writable=True)):
        with pytest.raises(tw.Conflict):
            change()
    with nodes[1].http() as http:
        assert http.post("/v1/tensors/cluster/x:fill", json={"value": 0}).status_code == 409
    assert stores[1].read("cluster/x").tolist() == [1.0]


def test_if_version_and_taken_names(stores):
    first = stores[0].put("cluster/x", [1], if_version=0)
    with pytest.raises(tw.Conflict, match=f"has version {first.version}"):
        stores[1].put("cluster/x", [2], if_version=0)
    second = stores[1].put("cluster/x", [2], if_version=first.version)
    assert second.version > first.version
    with pytest.raises(tw.Conflict):
        stores[2].delete("cluster/x", if_version=first.version)
    with pytest.raises(tw.AlreadyExists):
        stores[2].zeros(1, name="cluster/x")
    assert stores[0].read("cluster/x").tolist() == [2]


def test_factories_links_and_copies_cross_the_border(stores):
    made = stores[0].randn(2, 3, seed=1, name="cluster/random")
    stores[0].link("cluster/linked", stores[0].arange(6).view(2, 3).t())
    assert stores[1]["cluster/random"].digest() == made.digest()
    assert [made.seed, *(store["cluster/random"].seed for store in stores)] == [1] * (
        len(stores) + 1
    )
    assert stores[1].read("cluster/linked").tolist() == [[0, 3], [1, 4], [2, 5]]
    stores[2]["cluster/linked"].clone(name="mine").zero_()
    assert stores[2].read("mine").tolist() == [[0, 0]] * 3
    with pytest.raises(tw.InvalidArgument, match="meta device"):
        stores[0].empty(1, name="cluster/meta", device="meta")


def test_groups(stores):
    tied = np.arange(5, dtype="int8")
    members = {"b": np.ones((2, 2)), "a": tied, "deep/tie": tied, "none": np.empty(0)}
    put = stores[0].put_group("cluster/g", members, key="v1")
    for store in stores:
        group = store.get_group("cluster/g")
        assert (list(group), group.version, group.key) == (list(members), put.version, "v1")
        assert group.nbytes == 128
        for key, array in group.numpy().items():
            np.testing.assert_array_equal(array, members[key], strict=True)
        assert store.read("cluster/g/deep/tie").tolist() == tied.tolist()
        assert "cluster/g/missing" not in store
    stores[1].put("cluster/t/x", [1])
    for conflict in (
        lambda: stores[1].put("cluster/g/a", [1]),
        lambda: stores[1].put("cluster/g", [1]),
        lambda: stores[1].delete("cluster/g/a"),
        lambda: stores[1].put_group("cluster/g/inner", {"x": [1]}),
        lambda: stores[1].put_group("cluster/t", {"y": [1]}),
    ):
        with pytest.raises(tw.Conflict):
            conflict()
    stores[2].delete_group("cluster/g")
    assert "cluster/g/a" not in stores[0]


def test_listing_merges_local_names_tensors_and_members(nodes):
    nodes[0].remote.put_group("cluster/g", {"b": [1], "a": [2]})
    nodes[0].remote.put_group("cluster/g-2", {"z": [1]})
    for name in ("cluster/a", "cluster/h", "a", "z"):
        nodes[2].remote.put(name, [1])
    shared = ["cluster/a", "cluster/g-2/z", "cluster/g/a", "cluster/g/b", "cluster/h"]
    assert list(nodes[1].mapped) == shared
    assert [entry.name for entry in nodes[1].mapped.list("cluster/g/")] == shared[2:4]
    assert [entry.name for entry in nodes[1].mapped.list_groups()] == ["cluster/g", "cluster/g-2"]
    paged, cursor = [], ""
    with nodes[2].http() as http:
        while cursor is not None:
            page = http.get("/v1/tensors", params={"limit": 2, "cursor": cursor}).json()
            paged, cursor = paged + [item["name"] for item in page["items"]], page["cursor"]
    assert paged == ["a", *shared, "z"]


@pytest.mark.parametrize("limit", [1, 3])
def test_pages_follow_the_order_of_names_whatever_that_of_their_groups(nodes, limit):
    groups = [f"cluster/{name}" for name in ("g", "g-", "g-2", "g 2/x", "g.", "g0", "f/g", "g-2!")]
    for group in groups:
        nodes[0].remote.put_group(group, {"b": [1], "a/a": [1]})
    everything = sorted(f"{group}/{key}" for group in groups for key in ("b", "a/a"))
    with nodes[1].http() as http:
        for prefix in ("", "cluster/g", "cluster/g-", "cluster/g/", "cluster/g/a", "cluster/g/b"):
            paged, query = [], {"limit": limit, "prefix": prefix, "cursor": ""}
            while query["cursor"] is not None:
                page = http.get("/v1/tensors", params=query).json()
                paged += [item["name"] for item in page["items"]]
                query["cursor"] = page["cursor"]
            assert paged == [name for name in everything if name.startswith(prefix)]


def test_wait_wakes_on_another_node(stores):
    with pytest.raises(tw.Timeout):
        stores[1].wait("cluster/w", timeout=0.05)
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(store.wait, "cluster/w", timeout=30) for store in stores]
        time.sleep(0.2)
        version = stores[0].put_group("cluster/w", {"x": [1]}).version
        assert [waiter.result() for waiter in waiters] == [version] * 3


def test_ttl_ends_the_name_and_frees_every_copy(nodes):
    nodes[0].remote.put("cluster/brief", [1], ttl=5)
    assert nodes[2].remote.read("cluster/brief").tolist() == [1]
    eventually(lambda: not any(node.replicas() + node.cached() for node in nodes))
    assert "cluster/brief" not in nodes[1].remote


def test_once_loads_on_one_node_only(stores):
    loads = []

    def loader():
        loads.append(None)
        time.sleep(0.3)
        return {"w": [1, 2]}

    with ThreadPoolExecutor(6) as pool:
        groups = list(pool.map(lambda store: store.once("cluster/m", loader), stores * 2))
    assert len(loads) == 1
    assert len({group.version for group in groups}) == 1


def test_a_put_returns_with_two_replicas_and_a_pull_happens_once(nodes):
    nodes[1].mapped.put("cluster/x", np.ones(16 * MiB, "uint8"))
    assert (sum(node.replicas() for node in nodes), nodes[1].replicas()) == (2, 1)
    [without] = [node for node in nodes if not node.replicas()]
    with ThreadPoolExecutor(8) as pool:
        tensors = list(pool.map(without.mapped.get, ["cluster/x"] * 8))
    assert len({tensor._handle.storage.id for tensor in tensors}) == 1
    assert (without.cached(), without.mapped.usage().used) == (1, 16 * MiB)


def test_files_batches_and_async(nodes, tmp_path):
    nodes[0].mapped.put_group("cluster/g", {"w": np.arange(4.0)})
    nodes[1].mapped.save("cluster/g", tmp_path / "g.safetensors")
    nodes[2].mapped.load(tmp_path / "g.safetensors", "cluster/again")
    with nodes[0].mapped.batch() as batch:
        batch.put("cluster/b", batch.get("cluster/again/w")[1:])
        read = batch.read("cluster/b")
    assert read.result().tolist() == [1, 2, 3]

    async def use():
        async with await tw.aconnect(nodes[1].url, nodes[1].token) as store:
            await store.wait("cluster/b")
            return await (await store.get("cluster/b")).tolist()

    assert asyncio.run(use()) == [1, 2, 3]


def test_rest_and_a_retried_put(nodes):
    with nodes[0].http() as first, nodes[1].http() as second:
        put = {"params": {"shape": "2", "dtype": "uint8"}, "headers": {"idempotency-key": "k"}}
        version = first.put("/v1/data/cluster/x", content=b"ab", **put).json()["version"]
        newer = second.put("/v1/data/cluster/x", content=b"cd", params=put["params"]).json()
        assert first.put("/v1/data/cluster/x", content=b"ab", **put).json()["version"] == version
        assert first.get("/v1/tensors/cluster/x").json()["version"] == newer["version"]
        loaded = np.load(io.BytesIO(first.get("/v1/data/cluster/x?format=npy").content))
        assert loaded.tobytes() == b"cd"
        short = first.put("/v1/data/cluster/x", content=iter([b"e"]), params=put["params"])
        assert (short.status_code, second.get("/v1/data/cluster/x").content) == (400, b"cd")


def test_a_retried_clone_needs_its_source_no_more(nodes):
    nodes[0].remote.put("cluster/source", [1])
    clone = {"json": {"name": "cluster/copy"}, "headers": {"idempotency-key": "clone"}}
    with nodes[0].http() as http:
        first = http.post("/v1/tensors/cluster/source:clone", **clone)
        nodes[1].remote.delete("cluster/source")
        again = http.post("/v1/tensors/cluster/source:clone", **clone)
        assert (again.status_code, again.json()["version"]) == (201, first.json()["version"])
        assert http.post("/v1/tensors/cluster/source:clone", json=clone["json"]).status_code == 404


def test_an_embedded_store_is_told_to_connect(nodes):
    with tw.open(nodes[0].directory) as store:
        for call in (lambda: store.put("cluster/x", [1]), lambda: store.get("cluster/x")):
            with pytest.raises(tw.InvalidArgument, match="connect"):
                call()


def test_nodes_accept_only_the_clusters_token(nodes):
    [own] = [member for member in nodes[0].members() if member["is_self"]]
    for headers in ({}, {"authorization": f"Bearer {nodes[0].token}"}):
        with nodes[0].http(headers=headers) as http:
            assert http.get(f"/v1/peer/{own['id']}/blobs/1").status_code == 401
            assert http.put(f"/v1/peer/{own['id']}/blobs/1", content=b"x").status_code == 401


def test_the_command_line_and_metrics_show_the_members(nodes):
    node, urls = nodes[1], sorted(node.url for node in nodes)
    main = "from tensorwell_service.cli import main; main()"
    listed = json.loads(
        run_python(main, "nodes", "--json", "--url", node.url, "--token", node.token)
    )
    assert [member["url"] for member in listed] == urls
    with node.http() as http:
        metrics = http.get("/metrics").text
    assert "tensorwell_cluster_members 3" in metrics
    assert all(url in metrics for url in urls)
