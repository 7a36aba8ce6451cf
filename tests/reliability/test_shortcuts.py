"""What a process remembers, recycles or skips to be fast must never show in a result."""

import fcntl
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from processes import Child, at_step, held_files, storage_files

import tensorwell as tw
from harness import KiB, MiB, empty_out, eventually, python
from tensorwell_core.store.fsck import check
from tensorwell_core.store.header import SLOTS, slot_of

POOLED = 200 * KiB


@pytest.fixture
def store(directory):
    with tw.open(directory) as store:
        yield store
        empty_out(store)


@contextmanager
def another_process(directory, lock_timeout=0.02):
    """Yields a function that has it run one line, and says whether it had to give up waiting.

    A line that must succeed beside a janitor needs a long `lock_timeout`.
    """
    code = """
        import os
        os.environ["TENSORWELL_LOCK_TIMEOUT"] = sys.argv[2]
        store = tw.open(sys.argv[1])
        for line in sys.stdin:
            try:
                exec(line)
                print("done", flush=True)
            except tw.Timeout:
                print("timeout", flush=True)
    """
    with python(code, directory, lock_timeout) as process:

        def run(line):
            print(line, file=process.stdin, flush=True)
            answer = process.stdout.readline().strip()
            assert answer in ("done", "timeout")
            return answer == "done"

        yield run


def test_a_small_read_is_whole_wherever_its_file_changes_hands(store, directory):
    twos, nines = (f"np.full({POOLED}, {value}, 'uint8')" for value in (2, 9))
    recycle = f"store.put('x', {twos}); store.put('other', {nines})"
    seen = set()
    with another_process(directory) as run:
        for step in itertools.count(1):
            store.put("x", np.ones(POOLED, np.uint8))
            with at_step(step, lambda: run(recycle)) as steps:
                values = np.unique(store.read("x")).tolist()
            assert values in ([1], [2]), steps[-1]
            seen.update(values)
            if len(steps) < step:
                break
    assert seen == {1, 2}


def test_a_remembered_name_follows_another_process(store, directory):
    with another_process(directory, 30) as run:
        assert "x" not in store
        for line, expected in (
            ("store.put('x', [1])", [1]),
            ("store['x'].append_([2])", [1, 2]),
            ("store['x'].resize_(1)", [1]),
            ("store.delete('x'); store.link('x', store.tensor([3, 4])[1:])", [4]),
        ):
            assert run(line)
            assert store.read("x").tolist() == store["x"].tolist() == expected
        assert run("store.delete('x')")
        assert "x" not in store


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("store.put('x', [0])", tw.Conflict),
        ("store.delete('x')", tw.Conflict),
        ("store.link('alias', store['x'])", tw.InvalidArgument),
    ],
)
def test_a_repeated_append_notices_what_became_of_its_name(store, directory, line, error):
    x = store.put("x", [1])
    x.reserve_(KiB).append_([2]).append_([3])
    with another_process(directory, 30) as run:
        assert run(line)
    with pytest.raises(error):
        x.append_([4])
    assert x.tolist() == [1, 2, 3]


def test_repeated_calls_through_several_handles_of_one_storage(store):
    x = store.put("x", [1, 2])
    behind = store["x"]
    x.reserve_(KiB).append_([3])
    behind.fill_(0)
    x[:1].fill_(5)
    behind.append_([4])
    assert store.read("x").tolist() == [5, 0, 3, 4]
    with pytest.raises(tw.Conflict):
        x.resize_(1)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(("old", "new"), [(3 * MiB, 1600 * KiB + 1), (POOLED, POOLED + 5001)])
def test_a_put_into_a_recycled_file_grows_into_clean_memory(directory, deterministic, old, new):
    with tw.open(directory, deterministic=deterministic) as store:
        store.put("old", np.full(old, 9, np.uint8))
        inode = storage_files(directory)[0].stat().st_ino
        store.delete("old")
        x = store.put("x", np.ones(new, np.uint8))
        assert [file.stat().st_ino for file in storage_files(directory)] == [inode]
        grown = x.resize_(new + 1).resize_(5 * MiB).numpy()
        assert (grown[:new] == 1).all()
        assert (grown[new:] == (255 if deterministic else 0)).all()


@pytest.mark.parametrize("length", [1001, POOLED, 3 * MiB + 8])
def test_growing_past_a_huge_page_loses_no_write_through_a_mapping(store, length):
    for _ in range(10):
        x = store.put("x", np.zeros(length, np.uint8))
        live, tail = x.numpy(), x.numpy(writable=True)[-1000:]
        grower = threading.Thread(target=x.resize_, args=(6 * MiB,))
        grower.start()
        tail += 1
        rounds = 1
        while grower.is_alive():
            tail += 1
            rounds += 1
        assert x.shape == (6 * MiB,)
        assert (live[-1000:] == rounds % 256).all()
        assert np.array_equal(store.read("x")[:length], live)


def test_small_reads_do_not_starve_a_writer(directory, monkeypatch):
    def read_on():
        while True:
            store.read("x")

    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "20")
    with tw.open(directory) as store, ExitStack() as readers:
        x = store.put("x", np.zeros(2_000_000, np.uint8))
        for _ in range(8):
            readers.enter_context(Child(read_on))
        for value in range(20):
            time.sleep(0.01)
            x[0] = value


def test_small_puts_take_back_what_a_killed_process_held(directory):
    def hold():
        held = store.zeros(8 * MiB, dtype="uint8")
        os.kill(os.getpid(), signal.SIGKILL)
        return held

    with tw.open(directory) as store:
        store.put("x", 0)
        with Child(hold) as holder:
            assert holder.wait() == "killed"
        sizes = lambda: [file.stat().st_size for file in storage_files(directory)]  # noqa: E731
        eventually(lambda: store.put("x", 1).version and max(sizes()) < MiB)


def test_a_write_that_times_out_has_changed_nothing(directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "0.05")
    with tw.open(directory) as store:
        x, rows = store.zeros(2, name="x"), store.zeros(1, name="rows").reserve_(64)
        [header] = directory.glob("store-*/header")
        with header.open() as stopped_writer:
            fcntl.flock(stopped_writer, fcntl.LOCK_EX)
            for write in (lambda: x.fill_(1), lambda: rows.append_([5.0])):
                with pytest.raises(tw.Timeout, match=f"held by process {os.getpid()}"):
                    write()
        assert (store["x"].version, store.read("x").tolist()) == (x.version, [0, 0])
        assert rows.resize_(2).stats().unwritten == 1


def test_files_that_are_filled_again_and_again_stay_right_and_come_back(store, directory):
    with another_process(directory, 30) as run:
        for value in range(12):
            kept = store.put("x", np.full(MiB - 5, value, np.uint8)).numpy()
            if value % 5 == 4:  # this shortens or lengthens the file that is pooled
                assert run(f"store.put('y', np.ones({MiB + (value - 6) * 90_000}, 'uint8'))")
                assert run("store.delete('y')")
            assert (kept == value).all()
            assert (store.read("x") == value).all()
        del kept
    store.delete("x")
    eventually(lambda: not held_files(directory))


def test_a_refused_put_leaves_the_pool_as_it_was(store, directory):
    for _ in range(2):
        store.put("x", np.zeros(POOLED, np.uint8))
    with pytest.raises(tw.Conflict):
        store.put("x", np.zeros(POOLED, np.uint8), if_version=0)
    assert (store.usage().pooled, len(storage_files(directory))) == (POOLED, 2)


@contextmanager
def half_written(store, name, value):
    """Stops in the middle of a fill of four elements."""
    handle = store[name]._handle
    with store._backend.edit(handle) as edit:
        array = edit.array(handle.layout)
        array[:2] = value
        yield
        array[2:] = value
        edit.commit()


@pytest.mark.parametrize(
    "change",
    [
        lambda store, version: store.put("x", [5], if_version=version),
        lambda store, version: store.delete("x", if_version=version),
        lambda store, version: store.set_attrs("x", {"a": 1}, if_version=version),
    ],
)
def test_a_conditional_change_does_not_discard_a_write_in_progress(store, change):
    version = store.put("x", [0, 0, 0, 0]).version
    with half_written(store, "x", 1), pytest.raises(tw.Conflict):
        change(store, version)
    assert store.read("x").tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("appending", [False, True])
def test_a_conditional_write_notices_attributes_that_were_set_after_it_began(store, appending):
    def write():
        with store._backend.edit(x._handle, if_version=x.version, appending=appending) as edit:
            store.set_attrs("x", {"a": 1}, if_version=x.version)
            if appending:
                edit.set_layout(edit.current.layout)
            else:
                edit.array(edit.current.layout)[:] = 1
            edit.commit()

    x = store.put("x", [0])
    with pytest.raises(tw.Conflict):
        write()
    assert store.read("x") == 0


def test_attributes_wait_for_a_write_in_progress(store, directory):
    store.put("x", [0, 0, 0, 0])
    with another_process(directory) as run, ThreadPoolExecutor(1) as thread:
        with half_written(store, "x", 1):
            assert not run("store.set_attrs('x', {'a': 1})")
            assert not run("store.read('x')")
            waiting = thread.submit(store.set_attrs, "x", {"a": 2})
            time.sleep(0.02)
        assert waiting.result().version == store["x"].version
    assert store["x"].attrs == {"a": 2}


def test_attributes_do_not_hide_half_a_write(store):
    store.put("x", [0, 0, 0, 0])
    with pytest.raises(KeyboardInterrupt), half_written(store, "x", 1):
        raise KeyboardInterrupt
    store.set_attrs("x", {"a": 1})
    assert "may be half written" in check(store._backend.store).damaged[0]


@contextmanager
def half_appended(store, x):
    """Empties a tensor, and stops in the middle of an append over its former elements."""
    layout = x._handle.layout
    with store._backend.edit(x.resize_(0)._handle, appending=True) as edit:
        edit.array(layout)[:2] = 1
        yield


def test_a_longer_handle_reads_no_half_of_an_append_after_a_shrink(store, directory):
    store.put("x", [0, 0, 0, 0])
    with another_process(directory) as run:
        assert run("longer = store['x']")
        with half_appended(store, store["x"]):
            assert not run("longer.numpy(copy=True)")


def test_a_handle_has_the_newest_version_wherever_its_slot_changes_hands(store, directory):
    slot = slot_of(store.zeros(1, name="x")._handle.storage.id)
    store._backend.store.header.counter += SLOTS - 2
    assert slot_of(store.zeros(1, name="rival")._handle.storage.id) == slot
    with another_process(directory) as run:
        for step in itertools.count(1):
            version = store["x"].fill_(step).version
            with at_step(step, lambda: run("store['rival'].fill_(0)")) as steps:
                assert store["x"].version == version, steps[-1]
            if len(steps) < step:
                break


def test_a_longer_handle_reads_no_half_of_an_append_through_a_link(store, directory):
    alias = store.link("alias", store.put("x", [0, 0, 0, 0]))
    with another_process(directory) as run:
        assert run("longer = store['x']; store.delete('x')")
        with half_appended(store, alias):
            assert not run("longer.numpy(copy=True)")
        assert run("longer.numpy(copy=True)")


def test_a_link_that_is_made_during_an_append_reads_no_half_of_it(store, directory):
    store.put("x", [0, 0, 0, 0])
    with another_process(directory) as run:
        assert run("longer = store['x']")
        with half_appended(store, store["x"]):
            assert run("store.link('alias', longer)")
            assert not run("store.read('alias')")


def test_a_link_that_has_expired_does_not_stop_an_append(store):
    x = store.put("x", [1])
    store.link("alias", x, ttl=0.01)
    eventually(lambda: "alias" not in store)
    assert x.append_([2]).tolist() == [1, 2]
