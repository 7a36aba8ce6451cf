"""One store, shared by threads, forks and signal handlers at any moment."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from processes import Child, at_step, held_files, in_child, insides_of
from soak_slots import ABSENT, slots_of

import tensorwell as tw
from harness import empty_out, eventually, run_python
from tensorwell_core.store.fsck import check


@pytest.fixture
def store(directory):
    with tw.open(directory, disk_dir=directory.parent / "disk") as store:
        yield store
        with insides_of(directory) as insides:
            assert check(insides).damaged == []
        empty_out(store)


@contextmanager
def meanwhile(*tasks):
    """Repeat each task on a thread of its own, and switch between them often."""
    over, interval = threading.Event(), sys.getswitchinterval()

    def repeat(task):
        while not over.is_set():
            task()

    sys.setswitchinterval(2e-4)
    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(repeat, task) for task in tasks]
        try:
            yield
        finally:
            over.set()
            sys.setswitchinterval(interval)
    for future in futures:
        future.result()


def writer(store, number):
    slots, rng = slots_of(number, 0), random.Random(number)
    states, serials = dict.fromkeys(slots, ABSENT), iter(range(1, 1 << 30))

    def write():
        slot = rng.choice(slots)
        _, states[slot], call = slot.step(store, states[slot], next(serials), rng)
        call()
        assert slot.observe(store, mapped=rng.random() < 0.5)[0] == states[slot]

    return write


def test_forks_among_busy_threads_lose_nothing(store):
    def child_works(number):
        for slot in slots_of(0, 0):
            slot.observe(store)
        store["log"].append_(np.array([number]))
        store.put(f"child{number}", np.full(20_000, number))

    store.put("log", np.zeros(0, np.int64))
    with meanwhile(writer(store, 0), writer(store, 1), lambda: store.read("log")):
        for number in range(20):
            in_child(child_works, number)
    assert store.read("log").tolist() == list(range(20))
    assert all((store.read(f"child{number}") == number).all() for number in range(20))


def test_a_child_that_lives_on_keeps_none_of_its_parents_locks(directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "5")
    reader, writer = os.pipe()

    def fork_and_die():
        x = store["x"]
        with meanwhile(lambda: x.fill_(1), lambda: store.put("y", np.ones(20_000)), x.tobytes):
            for _ in range(15):
                Child(lambda: (os.close(writer), os.read(reader, 1)))
            os.kill(os.getpid(), signal.SIGKILL)

    with tw.open(directory) as store:
        store.zeros(1000, name="x")
        try:
            with Child(fork_and_die) as parent:
                assert parent.wait() == "killed"
            store["x"].fill_(2)
            store.put("y", np.ones(20_000))
        finally:
            os.close(writer)
            os.close(reader)


def test_an_inherited_array_outlives_its_name_and_its_parents_handle(store):
    arrays = [store.put("x", np.full(50_000, 7)).numpy()]

    def look_later():
        os.kill(os.getpid(), signal.SIGSTOP)
        return set(arrays[0].tolist())

    with Child(look_later) as child:
        assert child.wait() == "stopped"
        arrays.clear()
        for value in range(4):
            store.put("x", np.full(50_000, value))
        assert store.usage().held
        child.send(signal.SIGCONT)
        assert child.result() == {7}
    assert not store.usage().held


def test_processes_that_make_a_store_at_once_get_the_same_one(directory):
    def join(number):
        os.kill(os.getpid(), signal.SIGSTOP)
        with tw.open(directory, disk_dir=directory.parent / "disk") as store:
            store.put(str(number), number, device="disk")

    with ExitStack() as stack:
        children = [stack.enter_context(Child(join, number)) for number in range(8)]
        assert {child.wait() for child in children} == {"stopped"}
        for child in children:
            child.send(signal.SIGCONT)
        for child in children:
            child.result()
    with tw.open(directory) as store:
        assert [store[name].item() for name in store] == [*range(8)]


def test_starting_programs_among_busy_threads(store):
    with meanwhile(writer(store, 0), writer(store, 1)):
        for _ in range(20):
            subprocess.run(["true"], check=True)


def test_copying_reads_see_one_version_of_in_place_writes(store):
    x, values = store.zeros(300_000, name="x"), iter(range(1 << 30))
    y = store.zeros(300_000, name="y")
    with meanwhile(lambda: x.fill_(next(values)), lambda: x.copy_(y), lambda: y.copy_(x)):
        for _ in range(100):
            seen = store.read("x")
            assert seen.min() == seen.max()


def test_appends_from_threads_and_processes_all_arrive_in_order(store):
    def append(who):
        for number in range(100):
            store["log"].append_(np.array([who, number]))

    store.put("log", np.zeros((0, 2), np.int64))
    with Child(append, 0) as one, Child(append, 1) as two, ThreadPoolExecutor(2) as pool:
        list(pool.map(append, (2, 3)))
        one.result(), two.result()
    log = store.read("log")
    assert all(log[log[:, 0] == who, 1].tolist() == list(range(100)) for who in range(4))


def test_a_commit_wakes_a_waiter_in_another_process(store):
    def echo():
        version = 0
        for _ in range(30):
            version = store.wait("ping", version, 30)
            store.put("pong", 0)

    started, version = time.monotonic(), 0
    with Child(echo) as child:
        for _ in range(30):
            store.put("ping", 0)
            version = store.wait("pong", version, 30)
        child.result()
    assert time.monotonic() - started < 20, "they woke only by their once-a-second look"


def test_real_interrupts_at_random_moments(store, directory):
    rang = []

    def interrupt(number, frame):
        rang.append(True)  # Python drops an interrupt that lands in a callback of its collector
        raise KeyboardInterrupt

    def work():
        rng, x, kept = random.Random(0), store["x"], []
        sys.unraisablehook = sys.__unraisablehook__  # pytest's keeps a dropped one's frames
        signal.signal(signal.SIGALRM, interrupt)
        warnings.simplefilter("ignore", ResourceWarning)
        for _ in range(400):
            rang.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                while not rang:
                    x.append_(np.ones(3))
                    store.put("y", np.ones(rng.choice([5, 20_000]))).numpy()
                    store.read("x")
            except KeyboardInterrupt as error:
                kept[:] = [error]
        del x, kept
        eventually(lambda: not held_files(directory))

    store.put("x", np.ones((0, 3)))
    in_child(work)
    assert (store.read("x") == 1).all()


def test_a_signal_handler_may_use_the_store_or_is_told_why_not(store, directory):
    refusals = []

    def handler():
        assert store.read("kept").tolist() == [1]
        tw.open(directory).close()
        try:
            store.put("from the handler", 1)
        except tw.Conflict as error:
            refusals.append(str(error))

    store.put("kept", [1])
    for step in range(1, 200, 3):
        with at_step(step, handler):
            store.put("x", [step])
        assert store.read("x").tolist() == [step]
    assert refusals
    assert all("signal handler" in refusal for refusal in refusals)


def test_closing_from_a_signal_handler_does_not_hang(directory):
    for step in range(1, 130):
        store = tw.open(directory)
        with suppress(tw.TensorwellError), at_step(step, store.close):
            store.put("x", [step])
        store.close()
    with insides_of(directory) as insides:
        assert check(insides).tensors == 1


def test_closing_waits_for_the_tidying_that_is_in_progress(directory, monkeypatch):
    def tidy():
        if threading.current_thread().name == "tensorwell-janitor":
            begun.set()
            time.sleep(0.1)
            over.set()

    begun, over = threading.Event(), threading.Event()
    monkeypatch.setattr("tensorwell_core.store.janitor._PERIOD_SECONDS", 0.01)
    with tw.open(directory) as store:
        monkeypatch.setattr(store._backend.store, "tidy", tidy)
        store.ones(1)
        assert begun.wait(30)
    assert over.is_set()


@pytest.mark.parametrize(
    "array",
    ["draft['a'].numpy(writable=True)", "second_array(store[name])"],
    ids=["a draft's mapping", "the page map"],
)
def test_no_thread_takes_up_what_another_is_closing(directory, array):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor

        def second_array(x):
            x.numpy()
            return x.numpy()

        def look(name):
            store.zeros(4, name=name)
            return sum({array}[0] == 0 for _ in range(3000))

        store = tw.open(sys.argv[1])
        draft = store.draft("draft", {{"a": ("float32", (4,))}}, deterministic=False)
        with ThreadPoolExecutor(4) as pool:
            print(sum(pool.map(look, "abcd")))
    """
    assert run_python(code, directory) == "12000"
