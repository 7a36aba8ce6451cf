import numpy as np
import pytest

import tensorwell as tw
from harness import MiB
from workflows.peers import Event, open_descriptors, storage_mappings


def publish_until(store, stop, sign):
    step = 0
    while not stop.is_set():
        step += 1
        # Sizes and keys change too, so that a mix of catalog rows would show.
        members = {f"w{n}": np.full(40_000 + step % 5, sign * step) for n in range(2 + step % 3)}
        store.put_group("model", members | {"step": sign * step})


def test_readers_get_one_version_while_two_publishers_race(store, peer):
    stop = Event()
    publishers = [peer(publish_until, stop, sign) for sign in (1, -1)]
    version, kept, signs = 0, [], set()
    while len(kept) < 25 or len(signs) < 2:
        store.wait("model", version, timeout=60)
        group = store.get_group("model")
        assert group.version > version
        version = group.version
        signs.add(group["step"].item() > 0)
        kept = [*kept[-30:], group]
    stop.set()
    for publisher in publishers:
        publisher.result()
    for group in kept:  # long replaced, and their files wanted for reuse
        step = group["step"].item()
        assert len(group) == 3 + abs(step) % 3
        for key in set(group) - {"step"}:
            np.testing.assert_array_equal(group[key], np.full(40_000 + abs(step) % 5, step))


def test_a_new_version_replaces_every_member(store):
    old = store.put_group("g", {"b": [1], "a": [2], "nested/c": [3]})
    assert list(store.get_group("g")) == ["b", "a", "nested/c"]
    new = store.put_group("g", {"a": [4.0]})
    assert (list(store), store["g/a"].tolist()) == (["g/a"], [4.0])
    assert old["b"].tolist() == [1]
    assert store["g/a"].version == new.version > old.version


def test_ties_are_stored_once_and_stay_tied(store):
    table = np.arange(MiB, dtype=np.uint8)
    store.put_group("g", {"in": table, "twin": table.copy(), "out": table[:]})
    store.put_group("again", store.get_group("g"))
    for prefix in ("g", "again"):
        group = store.get_group(prefix)
        arrays = group.numpy()
        assert group.nbytes == 2 * MiB
        assert arrays["in"] is arrays["out"]
        assert not np.shares_memory(arrays["in"], arrays["twin"])


def test_different_views_of_one_buffer_are_not_tied(store):
    square = np.arange(9, dtype=np.int32).reshape(3, 3)
    views = {"a": square, "t": square.T, "row": square[0], "bits": square.view(np.float32)}
    store.put_group("g", views)
    for key, array in store.get_group("g").numpy().items():
        np.testing.assert_array_equal(array, views[key], strict=True)


def test_a_mapping_that_makes_its_values_on_demand(store, tmp_path):
    np.savez(tmp_path / "a.npz", **{f"k{n}": np.full(4, n) for n in range(20)})
    with np.load(tmp_path / "a.npz") as lazy:
        group = store.put_group("g", lazy)
    assert [tensor[0].item() for tensor in group.values()] == list(range(20))


def test_a_torch_model_is_tied_and_unchanged(store):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Linear(16, 64))
    model[1].weight = model[0].weight
    state = model.state_dict(keep_vars=True)

    def facts():
        return [(k, id(t), t.data_ptr(), t.requires_grad, t._version) for k, t in state.items()]

    before = facts()
    store.put_group("g", state)
    store.put_group("detached", model.state_dict())
    assert facts() == before
    for prefix in ("g", "detached"):
        tensors = store.get_group(prefix).torch()
        assert tensors["0.weight"] is tensors["1.weight"]
        torch.testing.assert_close(tensors, dict(model.state_dict()), rtol=0, atol=0)


def test_the_callers_arrays_stay_theirs(store):
    array = np.arange(4, dtype=">i4")
    members = {"a": array, "list": [1, 2]}
    group = store.put_group("g", members)
    assert (members["a"] is array, members["list"], array.dtype.str) == (True, [1, 2], ">i4")
    array[:] = 9
    assert group["a"].tolist() == [0, 1, 2, 3]


def test_thousands_of_members_cost_one_mapping(open_store):
    open_store().put_group("g", {f"k{n}": np.full(8, n) for n in range(3000)})
    store = open_store()
    store.usage()
    mappings, descriptors = storage_mappings(), open_descriptors()
    group = store.get_group("g")
    arrays = [tensor.numpy() for tensor in group.values()]
    arrays += [np.from_dlpack(tensor) for tensor in group.values()]
    assert [array[7] for array in arrays] == 2 * list(range(3000))
    assert storage_mappings() - mappings <= 3  # the pin, the read-only and the copy-on-write one
    assert open_descriptors() - descriptors < 5


def test_a_write_to_a_state_dict_reaches_no_other_tensor(store):
    pytest.importorskip("torch")
    group = store.put_group("g", {"a": np.zeros(4)})
    group.torch()["a"].add_(1)
    member = group["a"].torch()
    assert member.tolist() == group.torch()["a"].tolist() == group["a"].tolist() == [0] * 4


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.put("g/a", [1]),
        lambda store: store.put("g/new", [1]),
        lambda store: store.delete("g/a"),
        lambda store: store["g/a"].fill_(1),
        lambda store: store["g/a"][:1].zero_(),
        lambda store: store["g/a"].append_(1),
        lambda store: store["g/a"].numpy(writable=True),
        lambda store: store.put_group("g/inner", {"a": [1]}),
        lambda store: store.put_group("g", {"a": [1]}, if_version=0),
    ],
)
def test_a_group_never_changes(store, change):
    version = store.put_group("g", {"a": [7, 7]}).version
    with pytest.raises(tw.Conflict):
        change(store)
    assert (store.get_group("g").version, store["g/a"].tolist()) == (version, [7, 7])


@pytest.mark.parametrize("bad", [None, "text", object(), np.array([None]), {"nested": [1]}])
def test_a_bad_member_is_named_and_the_old_version_stays(store, bad):
    store.put_group("g", {"a": [1]})
    with pytest.raises(tw.InvalidArgument, match="culprit"):
        store.put_group("g", {"a": [2], "culprit": bad})
    assert store["g/a"].tolist() == [1]


def test_empty_groups_and_members(store):
    assert store.put_group("none", {}).numpy() == store.get_group("none").numpy() == {}
    store.put_group("g", {"empty": np.zeros((0, 3)), "scalar": np.float16(2)})
    arrays = store.get_group("g").numpy()
    assert (arrays["empty"].shape, arrays["scalar"].shape, arrays["scalar"]) == ((0, 3), (), 2)
    with pytest.raises(KeyError, match="no member 'x'"):
        store.get_group("g")["x"]


def test_a_group_is_in_the_store(store):
    store.put_group("runs/g", {"a": 1})
    assert ("runs/g" in store, "runs/g/a" in store, "runs" in store) == (True, True, False)
