"""Who keeps memory, and what is large."""

import asyncio
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
from pages_of import PAGE, pages, token_of

import tensorwell as tw
from harness import python

HOLDER = """
store = tw.open(sys.argv[1])
mapped, only_opened = store.get("x").numpy(), store.get("y")
print(flush=True)
sys.stdin.read()
"""


def summary(holders):
    return [(it.kind, it.pid, it.storages, it.nbytes / PAGE, it.unnamed / PAGE) for it in holders]


def test_a_process_is_named_with_what_it_keeps(directory):
    with tw.open(directory) as store:
        for name, count in (("x", 3), ("y", 2), ("z", 1)):
            store.put(name, pages(count))
        assert store.holders() == []
        with python(HOLDER, directory) as child:
            child.stdout.readline()
            mine = store.get("y")
            assert summary(store.holders("x")) == [("process", child.pid, 1, 3, 0)]
            assert store.holders("z") == []
            store.delete("x")
            assert summary(store.holders()) == [
                ("process", child.pid, 2, 5, 3),
                ("process", os.getpid(), 1, mine.nbytes / PAGE, 0),
            ]
            assert store.holders()[0].command.startswith("python")
            with pytest.raises(tw.NotFound, match="leave the name out"):
                store.holders("x")
        assert [holder.pid for holder in store.holders()] == [os.getpid()]


def test_a_file_that_is_merely_open_has_no_holder(directory):
    with tw.open(directory) as store:
        store.put("x", pages(1))
        with next(directory.glob("store-*/storages/*")).open():
            assert store.holders() == []


def test_it_says_when_a_holder_is_out_of_sight(directory):
    alone = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*alone, "true"], check=False).returncode:
        pytest.skip("no user namespaces")
    with tw.open(directory) as store:
        kept = store.zeros(2 * PAGE, dtype="uint8")
        command = [sys.executable, "-m", "tensorwell_service", "holders", "--dir", directory]
        shown = subprocess.run([*alone, *command], capture_output=True, text=True, check=True)
        assert f"{kept.nbytes >> 10} KiB" in shown.stdout
        assert "others, out of sight" in shown.stdout
        assert "another user's or container's" in shown.stderr


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_groups_name_covers_its_members_and_history(store, path, device):
    old = store.put_group("g", {"w": pages(1)}, keep=2, device=device)["w"]
    store.put_group("g", {"w": pages(1)}, device=device)
    store.put("unheld", pages(1))
    [holder] = [it for it in store.holders("g") if path != "http" or it.kind == "lease"]
    assert holder.storages == 1
    assert holder.nbytes >= old.nbytes
    assert f":{os.getpid()}:" in holder.lease if path == "http" else holder.pid == os.getpid()
    assert store.holders("g/w") == store.holders("unheld") == []


def test_a_pickled_temporary_is_in_transit(store):
    sent = ForkingPickler.dumps(store.zeros(PAGE, dtype="uint8"))
    assert ("transit", None, 1, 1, 1) in summary(store.holders())
    pickle.loads(sent)


@pytest.mark.parametrize("path", ["http"])
def test_a_team_sees_its_own_leases_and_nothing_of_the_others(server, store):
    with server.connect(token=token_of(server, "a/")) as team, server.connect() as local:
        kept = [team.put("a/x", pages(1)), store.get("a/x"), local.get("a/x"), store.zeros(9)]
        lease, others = team.holders()
        assert (lease.kind, lease.prefix, lease.nbytes) == ("lease", "a/", kept[0].nbytes)
        assert others == tw.Holder("unseen", storages=1, nbytes=PAGE)
        assert lease in store.holders("a/x")


def test_du_totals_each_branch_with_its_history_and_counts_a_storage_once(store):
    for _ in range(3):
        store.put_group("run/model", {"w": pages(2), "b": pages(1)}, keep=2)
    store.link("run/b/view", store.put("run/a/x", pages(4))[:1])
    store.put("run/saved", pages(1), device="disk")
    store.put("runner", pages(1))

    def rows(prefix):
        tree = store.du(prefix)
        return [
            (it.name, it.kind, it.tensors, it.memory / PAGE) for it in (*tree.items, tree.total)
        ]

    assert rows("run/") == [
        ("run/model", "group", 2, 6),
        ("run/a/", "prefix", 1, 4),
        ("run/b/", "prefix", 1, 4),
        ("run/saved", "tensor", 1, 0),
        ("run/", "prefix", 5, 10),
    ]
    assert [row[0] for row in rows("")] == ["run/", "runner", ""]
    assert rows("run/model/")[0] == ("run/model/w", "tensor", 1, 2)
    assert rows("absent") == [("absent", "prefix", 0, 0)]
    whole = store.usage()
    assert (store.du().total.memory, store.du().total.disk) == (whole.named, whole.disk)


@pytest.mark.parametrize("path", ["shared_memory", "http"])
@pytest.mark.usefixtures("store")
def test_all_of_it_can_be_awaited(server, path):
    async def calls():
        options = {"shared_memory": path == "shared_memory"}
        async with await tw.aconnect(server.url, server.token, **options) as store:
            await store.set_limit("c/", PAGE, evict=True)
            kept = [await store.put(f"c/{letter}", pages(1)) for letter in "ab"]
            await store.rename("c/b", "c/c")
            assert (await store.limits())[0].evictions == 1
            assert (await store.usage("c/")).used == (await store.du("c/")).total.memory == PAGE
            assert (await store.holders())[0].storages == len(kept)
            assert await store.delete_prefix("c/") == 1

    asyncio.run(calls())
