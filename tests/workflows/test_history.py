"""Kept versions, aliases and rollback, as a client has them."""

import asyncio
import pickle

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB, eventually


def put(store, step, name="m", **options):
    members = {"a": np.full(MiB, step, np.uint8)}
    return store.put_group(name, members, attrs={"step": step}, **options).version


def steps(store, name="m"):
    return [entry.attrs["step"] for entry in store.history(name)]


def settles_at(store, mebibytes):
    return eventually(lambda: store.usage().used // MiB == mebibytes)


def test_a_name_remembers_how_many_versions_it_keeps(store):
    versions = [put(store, 0, keep=3), *(put(store, step) for step in range(1, 5))]
    assert [entry.version for entry in store.history("m")] == versions[:1:-1]
    assert steps(store) == [4, 3, 2]
    old = store.get_group("m", version=versions[2])
    assert (old.version, old.attrs, old["a"][0].item()) == (versions[2], {"step": 2}, 2)
    assert pickle.loads(pickle.dumps(old)).numpy()["a"][0] == 2
    with pytest.raises(tw.NotFound, match=str(versions[1])):
        store.get_group("m", version=versions[1])
    put(store, 5, keep=1)
    assert steps(store) == [5]


def test_a_version_that_falls_out_is_freed_when_its_last_reader_leaves(store):
    reader = store.get_group("m", version=put(store, 0, keep=2))
    put(store, 1)
    put(store, 2)
    assert settles_at(store, 3)
    assert reader["a"][-1].item() == 0
    del reader
    assert settles_at(store, 2)
    store.delete_group("m")
    assert settles_at(store, 0)
    with pytest.raises(tw.NotFound):
        store.history("m")


def test_a_rollback_is_a_new_version_with_no_copy(store):
    first, second = put(store, 0, keep=3), put(store, 1)
    back = store.link("m", store.get_group("m", version=first))
    assert (type(back), back.prefix, back.version > second) == (tw.Group, "m", True)
    assert store.wait("m", second, timeout=10) == back.version
    assert (steps(store), store["m/a"][0].item()) == ([0, 1, 0], 0)
    assert settles_at(store, 2)
    with pytest.raises(tw.Conflict):
        store.link("m", store.get_group("m", version=second), if_version=second)


def test_an_alias_has_a_history_of_its_own_and_outlives_its_source(store):
    for step in range(3):
        put(store, step, "candidate")
        store.link("production", store.get_group("candidate"), keep=2)
    store.delete_group("candidate")
    assert (steps(store, "production"), store["production/a"][0].item()) == ([2, 1], 2)
    assert settles_at(store, 2)


def test_a_group_that_has_lost_its_name_can_be_given_one(store):
    group = store.put_group("m", {"a": 1}, attrs={"step": 1}, key="v1")
    store.put_group("m", {"b": 2})
    assert store.link("m", group).key == store.get_group("m").key == "v1"
    assert (store.get_state("m"), steps(store)) == ({"a": 1}, [1])


def test_state_has_versions_too(store):
    first = store.put_state("run", {"step": 1}, keep=2).version
    store.put_state("run", {"step": 2})
    assert (store.get_state("run", version=first), store.get_state("run")["step"]) == (
        {"step": 1},
        2,
    )


def test_mistakes_change_nothing(store, directory):
    version = put(store, 0, keep=2)
    tensor, group = store.put("x", 1), store.get_group("m")
    for keep in (0, -1, 1.5, True, 10**9):
        with pytest.raises(tw.InvalidArgument, match="keep"):
            put(store, 1, keep=keep)
    with pytest.raises(tw.InvalidArgument, match="takes no 'keep'"):
        store.link("y", tensor, keep=2)
    for name in ("x", "m/inner"):
        with pytest.raises(tw.Conflict):
            store.link(name, group)
    with tw.open(directory) as other, pytest.raises(tw.InvalidArgument, match="another store"):
        other.link("m", group)
    assert [entry.version for entry in store.history("m")] == [version]


def test_awaited(store):
    async def roll_back(awaited):
        first = await awaited.put_group("m", {"a": 1}, keep=2)
        await awaited.put_group("m", {"a": 2})
        assert (await awaited.history("m"))[1].version == first.version
        back = await awaited.link("m", await awaited.get_group("m", version=first.version))
        return type(back), await back["a"].item()

    assert asyncio.run(roll_back(tw.AsyncStore(store))) == (tw.AsyncGroup, 1)
