"""A process is killed, stopped or interrupted at one step after another of every kind of call."""

import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from processes import Child, at_step, held_files, in_child, insides_of, storage_files

import tensorwell as tw
from harness import ROOT, empty_out, eventually, shared_folder
from tensorwell_core.memory import locks
from tensorwell_core.store.fsck import check

SMALL, LARGE = np.arange(100.0), np.arange(40_000.0)


def put(data, **options):
    return lambda store: store.put("x", data, **options)


def publish(data, **options):
    return lambda store: store.put_group("x", {"a": data, "b": data + 1}, **options)


def fill_the_pool(store):
    for _ in range(2):
        store.put("x", LARGE)


# How to prepare for each call, and the call.
CALLS = {
    "small put": (put(SMALL), put(-SMALL)),
    "recycling put": (fill_the_pool, put(-LARGE[:30_000])),
    "publish": (publish(LARGE), publish(-LARGE)),
    "resize": (put(SMALL), lambda store: store["x"].resize_(300_000)),
    "append": (put(SMALL), lambda store: store["x"].append_(LARGE)),
    "append within capacity": (
        lambda store: store.put("x", SMALL).reserve_(8000).append_(SMALL),
        lambda store: store["x"].append_(-SMALL),
    ),
    "delete": (put(LARGE), lambda store: store.delete("x")),
    "read": (put(LARGE), lambda store: (store.read("x"), store.read("x", slice(1, None)))),
    "temporary": (fill_the_pool, lambda store: store.zeros(80_000).fill_(1).numpy()),
    "disk put": (put(SMALL, device="disk"), put(-SMALL, device="disk")),
    "disk publish": (publish(SMALL, device="disk"), publish(-SMALL, device="disk")),
    "disk delete": (put(SMALL, device="disk"), lambda store: store.delete("x")),
}


def strides(usual):
    return pytest.mark.parametrize("stride", [usual, pytest.param(1, marks=pytest.mark.slow)])


def contents(store):
    return {name: store.read(name).tobytes() for name in store}


class Trial:
    """One kind of call on a store of its own, with the two outcomes that are allowed."""

    def __init__(self, directory, disk, call):
        self.directory, self.disk = directory, disk
        self.store = tw.open(directory, disk_dir=disk)
        self.prepare, self.call = CALLS[call]
        self.prepare(self.store)
        self.outcomes = [contents(self.store)]
        self.call(self.store)
        self.outcomes.append(contents(self.store))

    def steps(self, stride):
        for number in itertools.count(1, stride):
            self.prepare(self.store)
            yield number

    def call_and_signal(self, step, number):
        with at_step(step, lambda: os.kill(os.getpid(), number)):
            self.call(self.store)

    def after_a_reboot(self):
        with shared_folder() as folder:
            # With both locks, the janitor changes no file while they are copied.
            insides = self.store._backend.store
            with insides.key_lock() as lock:
                locks.poll(lambda: lock.try_acquire("disk"), 30, "the disk")
                with insides.database.mutex:
                    shutil.copytree(self.disk, folder / "disk")
            with tw.open(folder / "store", disk_dir=folder / "disk") as store:
                return contents(store)

    def verify(self):
        """The call happened wholly or not at all, and nothing is left over."""
        outcome = contents(self.store)
        assert outcome in self.outcomes
        with insides_of(self.directory) as insides:
            report = check(insides)
        assert not report.damaged
        assert all(repair.startswith("Removed") for repair in report.repaired), report
        files = [*storage_files(self.directory), *self.disk.glob("*.safetensors")]
        assert len(files) == report.storages == bool(outcome)
        return outcome


@pytest.fixture(params=CALLS)
def trial(request, directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "10")
    trial = Trial(directory, directory.parent / "disk", request.param)
    with trial.store:
        yield trial
        empty_out(trial.store)


@strides(29)
@pytest.mark.timeout(600)
def test_a_killed_call_happens_wholly_or_not_at_all(trial, stride):
    uses_disk = any(trial.disk.glob("*.safetensors")) or not trial.outcomes[1]
    for step in trial.steps(stride):
        with Child(trial.call_and_signal, step, signal.SIGKILL) as child:
            if child.wait() == "done":
                child.result()
                break
        if uses_disk:
            assert trial.after_a_reboot() in trial.outcomes
        outcome = trial.verify()
        if uses_disk and any(entry.device == "disk" for entry in trial.store.list()):
            assert trial.after_a_reboot() == outcome
    assert step > 50


@strides(43)
@pytest.mark.timeout(600)
def test_a_kill_while_a_store_is_made_and_adopts_its_disk(stride):
    def open_store(folder):
        return tw.open(folder / "store", disk_dir=folder / "disk", capacity="8MiB")

    def open_and_die(folder, step):
        with at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            open_store(folder)

    for step in itertools.count(1, stride):
        with shared_folder() as folder:
            shutil.copytree(ROOT / "tests/fixtures/disk-format-1", folder / "disk")
            with Child(open_and_die, folder, step) as child:
                fate = child.wait()
            with open_store(folder) as store:
                assert len(contents(store)) == 6
                store.put("x", SMALL, device="disk")
                assert store.put("y", LARGE).tobytes() == LARGE.tobytes()
        if fate == "done":
            break
    assert step > 50


def interrupt():
    raise KeyboardInterrupt


@strides(7)
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupted_call_leaves_no_lock_and_no_memory(trial, stride):
    kept = []  # as a notebook keeps the last traceback
    for step in trial.steps(stride):
        try:
            with at_step(step, interrupt) as steps:
                trial.call(trial.store)
        except KeyboardInterrupt as error:
            kept.append(error)
        else:
            assert len(steps) < step, f"the interrupt at {steps[-1]} was swallowed"
            break
        with ThreadPoolExecutor(1) as other:
            other.submit(write_in_place, trial.store).result()
        kept.clear()
        eventually(lambda: holds_nothing(trial.directory.parent))
        trial.verify()
    assert step > 50


def holds_nothing(folder):
    if held := held_files(folder):
        gc.collect()
    return not held


def write_in_place(store):
    store.put("other", 1)
    store.delete("other")
    with suppress(tw.NotFound):
        store["x"].touch_()


@pytest.mark.parametrize("call", ["small put", "recycling put", "append", "disk put"])
@strides(37)
@pytest.mark.timeout(900)
def test_a_stopped_process_makes_others_time_out(directory, monkeypatch, call, stride):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "0.05")
    monkeypatch.setattr("tensorwell_core.store.janitor._PERIOD_SECONDS", 1000)
    trial = Trial(directory, directory.parent / "disk", call)
    timeouts = 0
    with trial.store as store:
        for step in trial.steps(stride):
            with Child(trial.call_and_signal, step, signal.SIGSTOP) as child:
                if child.wait() == "done":
                    break
                assert [entry.name for entry in store.list()] == ["x"]
                for attempt in (contents, write_in_place, tw.Store.usage):
                    try:
                        attempt(store)
                    except tw.Timeout:
                        timeouts += 1
                child.send(signal.SIGCONT)
                child.result()
            with suppress(tw.NotFound):
                store.delete("other")
            assert trial.verify() == trial.outcomes[1]
    assert timeouts


def test_a_stopped_writer_holds_up_no_reader_no_fork_and_no_queue_of_threads(
    directory, monkeypatch
):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "1")
    with tw.open(directory) as store, insides_of(directory) as insides:
        store.put("x", SMALL)
        stop = lambda: os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
        with Child(insides.writer.run, stop) as holder, ThreadPoolExecutor(40) as pool:
            assert holder.wait() == "stopped"
            started = time.monotonic()
            writes = [pool.submit(store.put, "y", 1) for _ in range(40)]
            assert in_child(lambda: store.read("x").tolist()) == SMALL.tolist()
            for write in writes:
                assert "TENSORWELL_LOCK_TIMEOUT" in str(write.exception())
            assert time.monotonic() - started < 20, "they waited one after another"
        store.put("y", 1)


def test_a_killed_holder_gives_its_memory_to_the_next_allocation(directory):
    def hold():
        held = [store.zeros(1 << 20, dtype="uint8") for _ in range(30)], store["named"]
        os.kill(os.getpid(), signal.SIGSTOP)
        return held

    with tw.open(directory, capacity="32MiB") as store:
        store.zeros(1 << 20, dtype="uint8", name="named")
        with Child(hold) as holder:
            assert holder.wait() == "stopped"
            store.delete("named")
            with pytest.raises(tw.OutOfMemory):
                store.zeros(2 << 20, dtype="uint8")
        assert store.zeros(32 << 20, dtype="uint8").nbytes == 32 << 20


def test_a_dropped_temporary_is_recycled_at_once(directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "5")
    with tw.open(directory) as store:
        for _ in range(5):
            store.ones(100_000)
        assert len(storage_files(directory)) == 1
        assert np.isnan(store.empty(90_000).numpy()).all()


def test_a_staged_source_is_recycled_at_once(directory):
    with tw.open(directory) as store:
        x = store.ones(400, 400)
        for _ in range(5):
            x.copy_(x.t())
        assert len(storage_files(directory)) == 2


def test_a_few_dozen_kills_at_random_moments():
    command = [sys.executable, ROOT / "tests/reliability/soak.py", "--kills", "36", "--seed", "6"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("36 kills")
