"""What must end, or go on, although something else is busy or broken."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from harness import eventually, suspend
from tensorwell_service.cluster import etcd as gateway
from tensorwell_service.settings import Settings

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(scope="module")
def nodes(etcd):
    with Cluster(etcd, "--replicas", 1, "--cluster-token", "between-nodes") as cluster:
        yield cluster.grow_to(2)


def test_a_listing_ends_while_a_group_is_replaced_again_and_again(nodes):
    writer, reader = (node.remote for node in nodes)
    for number in range(70):  # more than a node remembers the members of
        writer.put_group(f"cluster/many/{number}", {"a": [1]})
    writer.put_group("cluster/many/z", {"a": [1]})
    done = threading.Event()

    def replace():
        while not done.wait(0.01):
            writer.put_group("cluster/many/z", {"a": [1]})

    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(replace)
        try:
            assert len(pool.submit(reader.list, "cluster/many/").result(20)) == 71
        finally:
            done.set()
        replacing.result()


def test_a_retried_batch_does_not_read_what_its_later_steps_did(nodes):
    def twice(key, *steps):
        request = {"json": {"operations": steps}, "headers": {"idempotency-key": key}}
        with nodes[0].http() as http:
            return [http.post("/v1/batch", **request).status_code for _ in range(2)]

    for name in "xyz":
        nodes[0].remote.put(f"cluster/{name}", [1])
    get = {"op": "get", "name": "cluster/x"}
    assert twice("other", get, {"op": "delete", "name": "cluster/y"}) == [200, 200]
    assert twice("earlier", {"op": "delete", "name": "cluster/z"}, get) == [200, 200]
    assert twice("same", get, {"op": "delete", "name": "cluster/x"}) == [200, 503]


def test_a_repair_that_fails_rests_and_lets_the_others_go_on(etcd):
    with Cluster(etcd) as cluster:
        [holder] = cluster.grow_to(1)
        holder.remote.put("cluster/damaged", [1])
        [file] = holder.directory.glob("store-*/storages/*")
        with file.open("r+b") as storage:
            storage.write(b"\2")
        holder.remote.put("cluster/sound", [1])
        holder.remote.zeros(1 << 20, name="cluster/too large")
        newcomer = cluster.add("--capacity", "1MiB")

        def refusals():
            with newcomer.http() as http:
                lines = http.get("/metrics").text.splitlines()
            failed = (line for line in lines if line.startswith("tensorwell_errors_total{"))
            return sum(float(line.split()[-1]) for line in failed)

        eventually(lambda: (holder.replicas(), newcomer.replicas()) == (2, 1) and refusals(), 30)
        started, before = time.monotonic(), refusals()
        eventually(lambda: refusals() >= before + 3, 30)
        assert time.monotonic() - started > 2


def test_only_one_thread_waits_for_an_etcd_that_is_known_to_be_silent(etcd, monkeypatch):
    monkeypatch.setattr(gateway, "_PATIENCE_SECONDS", 0)
    client = gateway.Etcd(Settings(etcd=etcd.urls, advertise="http://127.0.0.1:1"))
    sent, post = [], client._post
    monkeypatch.setattr(client, "_post", lambda *args: sent.append(args) or post(*args))

    def fail(_=None):
        with pytest.raises(tw.Unavailable, match="unreachable"):
            client.read(client.get("identity"))

    suspend(etcd.members[0].process)
    try:
        fail()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fail, range(8)))
    finally:
        etcd.members[0].process.send_signal(signal.SIGCONT)
    assert len(sent) == 2
    assert client.read(client.get("identity")) == [[]]
    client.close()


def test_a_full_etcd_is_not_taken_for_a_lost_one():
    with Etcd(flags=("--quota-backend-bytes", "100000")) as etcd:
        client = gateway.Etcd(Settings(etcd=etcd.urls, advertise="http://127.0.0.1:1"))
        with pytest.raises(tw.Unavailable, match="refused.*space exceeded"):
            client.transact([client.put("large", "x" * 200_000)])
        assert client.read(client.get("large")) == [[]]
        client.close()


def test_nodes_answer_each_other_while_all_their_threads_are_busy(etcd):
    with Cluster(etcd, "--node-seconds", 20) as cluster, ThreadPoolExecutor(160) as pool:
        nodes = cluster.grow_to(2)
        list(pool.map(lambda n: nodes[n % 2].remote.put(f"cluster/{n}", [n]), range(160)))
        assert [node.replicas() for node in nodes] == [160, 160]


def test_the_clusters_token_reads_no_local_tensor(nodes):
    node = nodes[0]
    node.remote.put("private", [5])
    node.remote.put("cluster/held", [1])
    with node.http() as http:
        blob = http.get("/v1/tensors/cluster/held").json()["storage"]["id"]
    [own] = [member["id"] for member in node.members() if member["is_self"]]
    with node.http(headers={"authorization": "Bearer between-nodes"}) as http:
        path = f"/v1/peer/{own}/blobs/{blob}"
        assert http.get(path).content == (1).to_bytes(8, "little")
        assert http.post(f"{path}/read", json={"tensor": "private"}).status_code == 403


def test_an_etcd_with_its_gateway_off_is_not_called_unreachable(monkeypatch):
    monkeypatch.setattr(gateway, "_PATIENCE_SECONDS", 0)
    with Etcd(flags=["--enable-grpc-gateway=false"]) as etcd:
        client = gateway.Etcd(Settings(etcd=etcd.urls, advertise="http://127.0.0.1:1"))
        with pytest.raises(tw.Unavailable, match="no JSON gateway.*--enable-grpc-gateway"):
            client.read(client.get("identity"))
        client.close()
