"""What is built on groups, under `cluster/`; and what the cluster refuses."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from cli.command_line import invoke
from harness import KiB, MiB, empty_out

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster():
    with Etcd() as etcd, Cluster(etcd, "--replicas", 1) as cluster:
        cluster.grow_to(2)
        cluster.add("--capacity", "1MiB")  # no room for what these tests put
        cluster.wait_for_members(3)
        yield cluster


@pytest.fixture(params=["mapped", "remote"])
def stores(request, cluster):
    """A writer, a reader on another node, and one on a node with no room for a copy."""
    failures = request.session.testsfailed
    yield [getattr(node, request.param) for node in cluster.nodes]
    for node in cluster.nodes:
        empty_out(node.mapped, check=request.session.testsfailed == failures)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_attributes(stores, tmp_path):
    writer, *readers = stores
    attrs = {"step": 7, "tags": ["é", None]}
    assert writer.put("cluster/x", np.zeros(MiB), attrs=attrs).attrs == attrs
    assert writer.put_group("cluster/g", {"a": np.zeros(MiB)}, attrs=attrs).attrs == attrs
    writer.zeros(2, name="cluster/made", attrs=attrs)
    for reader in readers:
        assert reader["cluster/x"].attrs == reader["cluster/made"].attrs == attrs
        assert reader.get_group("cluster/g").attrs == attrs
        assert reader.list("cluster/x")[0].attrs == reader.list_groups()[0].attrs == attrs
    readers[0].save("cluster/g", tmp_path / "g.safetensors")
    assert readers[1].load(tmp_path / "g.safetensors", "cluster/again").attrs == attrs
    assert readers[0].put("cluster/x", [1]).attrs == writer["cluster/x"].attrs == {}


def test_attributes_up_to_their_limit(stores):
    largest = {"a": '"' * (128 * KiB - 4)}
    stores[0].put("cluster/x", [1], attrs=largest)
    with pytest.raises(tw.InvalidArgument, match="at most 262144 bytes"):
        stores[0].put("cluster/x", [2], attrs=largest | {"b": 1})
    assert stores[1]["cluster/x"].attrs == largest


def test_a_full_node_passes_a_tensor_from_one_name_to_another(stores):
    writer, reader, full = stores
    writer.put("cluster/x", np.arange(MiB))
    full.put("cluster/copy", full["cluster/x"][::2])
    full.link("cluster/link", full["cluster/x"][1::2])
    assert np.array_equal(reader.read("cluster/copy") + 1, reader.read("cluster/link"))
    assert full["cluster/x"].view(-1, 4)[1:3].t().clone()[0].tolist() == [4, 8]


def test_a_teams_token_reaches_only_its_cluster_names(stores, cluster):
    stores[0].put("cluster/theirs/x", [1])
    stores[0].put_group("cluster/ours/g", {"a": [2]})
    node = cluster.nodes[1]
    place = ("--url", node.url, "--token", node.token)
    token = invoke("token", "create", "--prefix", "cluster/ours/", *place).text.split()[-1]
    with node.connect(token=token) as store:
        assert store.zeros(2, name="cluster/ours/x")[1:].tolist() == [0]
        assert store.get_group("cluster/ours/g")["a"].tolist() == [2]
        assert list(store) == ["cluster/ours/g/a", "cluster/ours/x"]
        for refused in (store.get, store.read, store.delete, store.wait):
            with pytest.raises(tw.Unauthorized):
                refused("cluster/theirs/x")


def test_state_and_records(stores):
    writer, *readers = stores
    state = OrderedDict(step=2**70, rate=1e-3, betas=(0.9, 0.99), weights={0: np.arange(MiB)})
    texts = [f"text {number}" * 200 for number in range(2000)]
    writer.put_state("cluster/state", state)
    writer.put_group("cluster/data", {"texts": tw.records(texts)})
    for reader in readers:
        back = reader.get_state("cluster/state")
        assert np.array_equal(back.pop("weights")[0], state["weights"][0])
        assert back == OrderedDict(list(state.items())[:3])
        records = reader.get_group("cluster/data")["texts"]
        assert (len(records), records[-1]) == (2000, texts[-1])
        assert records.__getitems__([9, 3, 9]) == [texts[9], texts[3], texts[9]]
        assert pickle.loads(pickle.dumps(records))[5] == texts[5]


def test_once_replaces_only_what_it_made(stores):
    first, second, _ = stores
    made = first.once("cluster/m", lambda: {"w": [1]})
    assert second.once("cluster/m", pytest.fail).version == made.version
    assert second.once("cluster/m", lambda: {"w": [2]}, key="v2")["w"].tolist() == [2]
    first.put_group("cluster/m", {"w": [3]})
    with pytest.raises(tw.Conflict):
        second.once("cluster/m", lambda: {"w": [4]}, key="v3")


def test_modules_are_shared_and_followed(stores, torch):
    def build(value):
        module = torch.nn.Linear(1024, 512)
        torch.nn.init.constant_(module.weight, value)
        torch.nn.init.zeros_(module.bias)
        return module

    def output(module):
        return module(torch.ones(1024))[0].item()

    def current(live):
        with live.current() as module:
            return output(module)

    trainer, worker, full = stores
    for store in stores[:2]:
        assert output(store.share_module("cluster/shared", lambda: build(1))) == 1024
    assert len(full.list_groups()) == 1

    trainer.publish_module("cluster/live", build(1), attrs={"step": 1})
    followers = [store.follow_module("cluster/live", lambda: build(0)) for store in (worker, full)]
    assert list(map(current, followers)) == [1024, 1024]
    trainer.publish_module("cluster/live", build(2))
    assert list(map(current, followers)) == [2048, 2048]


def test_what_the_cluster_refuses_changes_nothing(stores):
    store = stores[0]
    store.put("cluster/x", [1])
    store.put("local", [2])
    group = store.put_group("cluster/g", {"a": [3]})
    for refused in (
        lambda: store.put_group("cluster/g", {"a": [4]}, keep=2),
        lambda: store.put_state("cluster/s", {"a": 4}, keep=2),
        lambda: store.link("cluster/other", group, keep=2),
        lambda: store.draft("cluster/d", {"a": "int8"}),
        lambda: store.table("cluster/t", {"a": "int8"}, rows=4),
        lambda: store.set_limit("cluster/", "1MiB"),
        lambda: store.rename("cluster/x", "cluster/y"),
        lambda: store.rename("cluster/x", "y"),
        lambda: store.rename("local", "cluster/y"),
        lambda: store.set_attrs("cluster/x", {"a": 1}),
    ):
        with pytest.raises(tw.InvalidArgument, match="cluster"):
            refused()
    assert list(store) == ["cluster/g/a", "cluster/x", "local"]
    assert store.get_group("cluster/g").version == group.version


def test_a_link_to_a_group_crosses_the_border_as_a_copy(stores):
    first, second, _ = stores
    tied = np.arange(4)
    local = first.put_group("local", {"a": tied, "b": tied}, key="v1", attrs={"step": 1})
    first.link("cluster/g", local)
    second.link("cluster/again", second.get_group("cluster/g"))
    second.link("mine", second.get_group("cluster/again"))
    for name in ("cluster/g", "cluster/again", "mine"):
        group = second.get_group(name)
        assert (group.key, group.attrs, group.nbytes) == ("v1", {"step": 1}, local.nbytes)
        assert group["a"].tolist() == group["b"].tolist() == [0, 1, 2, 3]
    assert [entry.version for entry in first.history("cluster/g")] == [first.wait("cluster/g")]


def test_delete_prefix(stores):
    first, second, _ = stores
    for name in ("cluster/run/x", "cluster/runs", "cluster/other", "club"):
        first.put(name, [1])
    first.put_group("cluster/run/g", {"a": [1], "b": [2]})
    with pytest.raises(tw.Conflict):
        second.delete_prefix("cluster/run/g/")
    assert second.delete_prefix("cluster/run/") == 2
    assert list(first) == ["club", "cluster/other", "cluster/runs"]
    assert (first.delete_prefix("clu"), list(first), list(second)) == (3, [], [])
