"""Limits under racing and dying writers, and their repair."""

import signal
import time

import pytest
from pages_of import LARGE, PAGE, insides_of, names, pages, used

import tensorwell as tw
from harness import eventually, python, run_python
from tensorwell_core.store import fsck

WRITER = """
directory, me, nbytes, count = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
store, stored = tw.open(directory), 0
print("ready", flush=True)
sys.stdin.readline()
for number in range(count):
    try:
        store.put(f"t/{me}-{number}", np.ones(nbytes, np.uint8))
        stored += 1
    except tw.OutOfMemory:
        pass
print(stored)
"""


def start_writers(directory, nbytes, count):
    writers = [python(WRITER, directory, me, nbytes, count) for me in "xyz"]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n"
    for writer in writers:
        print(file=writer.stdin, flush=True)
    return writers


@pytest.mark.parametrize(("unit", "count"), [(1, 300), (LARGE, 12)])
@pytest.mark.parametrize("evict", [False, True])
def test_racing_writers_never_pass_a_limit(directory, unit, count, evict):
    with tw.open(directory) as store:
        room = count // 2
        store.set_limit("t/", room * unit * PAGE, evict)
        writers = start_writers(directory, unit * PAGE, count)
        while any(writer.poll() is None for writer in writers):
            assert max(store.usage("t/").used, store.limits()[0].used) <= room * unit * PAGE
            time.sleep(0.002)
        stored = sum(int(writer.communicate()[0]) for writer in writers)
        assert (stored, used(store, "t/")) == (3 * count if evict else room, room * unit)
        assert store.limits()[0].evictions == stored - room


def test_the_account_is_right_after_writers_are_killed(directory):
    with tw.open(directory) as store:
        store.set_limit("t/", 20 * PAGE, evict=True)
        writers = start_writers(directory, PAGE, 10**9)
        eventually(lambda: store.limits()[0].evictions)
        for writer in writers:
            time.sleep(0.1)
            with writer:
                writer.send_signal(signal.SIGKILL)
        store.put("t/last", pages(1))
        assert used(store, "t/") == len(names(store)) == 20
        assert fsck.check(insides_of(store)).repaired == []


def test_a_use_and_a_new_limit_reach_other_processes(directory):
    with tw.open(directory) as store:
        store.put("c/a", pages(1))
        run_python(f"tw.open(sys.argv[1]).set_limit('c/', {3 * PAGE}, evict=True)", directory)
        for letter in "bcd":
            store.put(f"c/{letter}", pages(1))
        run_python("tw.open(sys.argv[1]).read('c/b')", directory)
        store.put("c/e", pages(1))
        assert names(store, "c/") == ["b", "d", "e"]


def test_check_repairs_the_accounts(directory):
    with tw.open(directory) as store:
        store.set_limit("a/", 4 * PAGE)
        store.put("a/x", pages(1))
        store.put("a/y", pages(2))
        insides = insides_of(store)
        insides.header.accounts[0] += PAGE
        [sentence] = fsck.check(insides).repaired
        assert f"'a/' from {4 * PAGE} to {3 * PAGE}" in sentence

        storage = insides.index.name("a/y").storage
        insides.writer.run(lambda: insides.index.update_storage(storage, charges=None))
        assert store.limits()[0].used == PAGE
        assert "1 storages under the limits" in fsck.check(insides).repaired[0]
        assert (used(store, "a/"), fsck.check(insides).repaired) == (3, [])


def test_limits_outlast_the_loss_of_the_header(directory):
    with tw.open(directory) as store:
        store.set_limit("c/", 2 * PAGE, evict=True)
        store.put("c/a", pages(2))
    for file in ("header", "recency"):
        next(directory.glob(f"store-*/{file}")).unlink()
    with tw.open(directory) as store:
        store.put("c/b", pages(1))
        assert (names(store), used(store, "c/")) == (["c/b"], 1)
