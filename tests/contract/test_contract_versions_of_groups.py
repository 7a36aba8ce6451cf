"""History, links, drafts and renames as operations, on every path."""

import gc
import random

import numpy as np
import pytest

import tensorwell as tw
from harness import eventually
from tensorwell._group import Group
from tensorwell._tensor import Tensor
from tensorwell_core.operations import entries, groups


def run(store, operation, **arguments):
    return store._backend.run(operation.of(**arguments))


def put(store, name, value, **options):
    members = {"w": np.full(3, value)}
    return run(store, groups.PutGroup, prefix=name, members=members, **options).whole.version


def value(store, name, version=None):
    group = Group(store._session, run(store, groups.GetGroup, prefix=name, version=version))
    return group["w"].tolist()[0]


def history(store, name):
    return [handle.version for handle in run(store, groups.History, prefix=name)]


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_name_keeps_its_last_versions_and_remembers_how_many(store, device):
    versions = [put(store, "g", 0, keep=3, device=device)]
    versions += [put(store, "g", number, device=device) for number in range(1, 5)]
    assert history(store, "g") == versions[:1:-1]
    assert [value(store, "g", version) for version in versions[2:]] == [2, 3, 4]
    with pytest.raises(tw.NotFound, match="does not keep"):
        value(store, "g", versions[1])
    assert (store.usage().tensors, store.usage().groups) == (1, 1)
    assert [put(store, "g", 5, keep=1)] == history(store, "g")


def test_a_link_onto_its_own_name_is_a_rollback(store):
    first, second = put(store, "g", 1, keep=2, key="one"), put(store, "g", 2)
    back = run(store, groups.LinkGroup, prefix="g", group="g", version=first)
    assert (value(store, "g"), back.key, back.keep) == (1, "one", 2)
    assert history(store, "g") == [back.whole.version, second]
    assert run(store, groups.LinkGroup, prefix="best", group=back.whole).key == "one"
    store.delete_group("g")
    assert store.read("best/w").tolist() == [1, 1, 1]


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_draft_is_seen_by_nobody_until_it_is_published(store, device):
    specs = {"w": ("int64", 3), "unwritten": "float32"}
    draft = run(store, groups.Draft, prefix="g", specs=specs, device=device)
    member = Tensor(store._session, draft.member("w")).fill_(7)
    member[1] = 8
    assert store.list() == []
    if store.shared_memory:
        array = member.numpy(writable=True)
        array[2] = 9
        with pytest.raises(tw.Conflict, match="writable array"):
            run(store, groups.Publish, prefix="g", draft=draft.whole)
        del array
    else:
        member[2] = 9
    extra = {"step": np.array(5)} if device == "shm" else None
    run(store, groups.Publish, prefix="g", draft=draft.whole, members=extra)
    assert store.read("g/w").tolist() == [7, 8, 9]
    assert np.isnan(store.read("g/unwritten"))
    assert not extra or store.get_group("g")["step"].item() == 5
    for late in (member.zero_, lambda: run(store, groups.Publish, prefix="h", draft=draft.whole)):
        with pytest.raises(tw.Conflict):
            late()
    if store.shared_memory:
        with pytest.raises(tw.Conflict):
            member.numpy(writable=True)


def test_an_abandoned_draft_is_freed(store):
    run(store, groups.Draft, prefix="g", specs={"w": ("uint8", 1 << 20)})
    gc.collect()
    eventually(lambda: not store.usage().used)


def test_rename_moves_every_kind_of_name_and_replaces_none(store):
    old = [put(store, "g", number, keep=2) for number in range(2)]
    store.put("x", [1], ttl=600)
    with pytest.raises(tw.AlreadyExists):
        run(store, entries.Rename, name="x", to="g")
    for name, to in (("x", "g/x"), ("g/w", "y")):
        with pytest.raises(tw.Conflict, match="lies in a group"):
            run(store, entries.Rename, name=name, to=to)
    run(store, entries.Rename, name="g", to="g/inner")
    assert run(store, entries.Rename, name="x", to="y").expires
    assert list(store) == ["g/inner/w", "y"]
    assert history(store, "g/inner")[1:] == old[:1]
    assert value(store, "g/inner", old[0]) == 0


def test_delete_prefix_counts_what_it_removes(store):
    for number in range(100):
        store.put(f"a/{number}", number)
    put(store, "a/g", 1, keep=2), put(store, "a/g", 2), store.put("ab", 1)
    with pytest.raises(tw.Conflict, match="lies in a group"):
        run(store, entries.DeletePrefix, prefix="a/g/")
    assert run(store, entries.DeletePrefix, prefix="a/") == 101
    assert list(store) == ["ab"]


def test_pages_put_members_among_other_names_in_order(store):
    rng, names = random.Random(1), ["g!", "g-1", "g.x/y", "g0", "f"]
    for name in names:
        store.put(name, 1)
    for group in ("g", "g-", "g.", "g-2/h"):
        keys = ["z", "a/b", "a", "-"]
        store.put_group(group, dict.fromkeys(keys, 1))
        names += [f"{group}/{key}" for key in keys]
    for _ in range(60):
        prefix, cursor = (rng.choice(names)[: rng.randrange(5)] for _ in range(2))
        page = run(store, entries.List, prefix=prefix, cursor=cursor, limit=5)
        expected = [name for name in sorted(names) if name.startswith(prefix) and name > cursor]
        assert [entry.name for entry in page.entries] == expected[:5]
