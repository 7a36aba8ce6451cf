"""Kill writers, readers and server workers at random moments, and see that the promises hold.

Writers note each call in a ledger before they make it and after it returns. Whoever follows a
killed writer must find, under every name, what was acknowledged last or what was begun last.
"""

import argparse
import gc
import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import numpy as np
from processes import held_files, insides_of, storage_files
from soak_slots import ABSENT, UNWRITTEN, slots_of

import tensorwell as tw
from harness import Server, eventually, shared_folder
from tensorwell_core.store.fsck import check

# Whether each works through shared memory. The last reader is a witness, and is never killed.
WRITERS = (True, True, False)
READERS = (True, False, True)
ACTORS = len(WRITERS) + len(READERS)
WITNESS = ACTORS - 1
CALLS = (
    "put",
    "put on disk",
    "publish",
    "publish on disk",
    "append",
    "resize",
    "add rows",
    "delete",
)
DOINGS = ("between calls", "read", "temporary", *CALLS)
HANG_SECONDS = 60


class Ledger:
    """In memory that all forks share."""

    def __init__(self):
        slots = len(slots_of(0, 0))
        self.begun, self.acknowledged = self._numbers(2, len(WRITERS), slots)
        self.calls, self.doing, self.generation, self.serial = self._numbers(4, ACTORS)
        self.is_over = self._numbers(1)

    @staticmethod
    def _numbers(*shape):
        return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)

    def perform(self, actor, doing, call):
        self.doing[actor] = DOINGS.index(doing)
        result = call()
        self.doing[actor] = 0
        self.calls[actor] += 1
        return result

    def slots(self, writer):
        return slots_of(writer, self.generation[writer] // 2)

    def verify(self, store, writer, device=None):
        for index, slot in enumerate(self.slots(writer)):
            if device in (None, slot.device):
                state, _ = slot.observe(store)
                allowed = (self.acknowledged[writer, index], self.begun[writer, index])
                assert state in allowed, f"{slot.name} is at {state}, not one of {allowed}"
                yield index, state


def write(store, ledger, writer, rng):
    if ledger.generation[writer] % 2 == 0:
        for index, state in ledger.verify(store, writer):
            if store.shared_memory:
                ledger.acknowledged[writer, index] = ledger.begun[writer, index] = state
    if not store.shared_memory:
        move_on(store, ledger, writer)
    slots = ledger.slots(writer)
    while True:
        [index] = rng.choices(range(len(slots)), [slot.weight for slot in slots])
        ledger.serial[writer] += 1
        state, serial = int(ledger.acknowledged[writer, index]), int(ledger.serial[writer])
        doing, outcome, call = slots[index].step(store, state, serial, rng)
        ledger.begun[writer, index] = outcome
        ledger.perform(writer, doing, call)
        ledger.acknowledged[writer, index] = outcome
        if rng.random() < 0.3:
            assert slots[index].observe(store)[0] == outcome, f"{slots[index].name} lost a write"


def move_on(store, ledger, writer):
    """A dead client's last request may still arrive, so its successor takes new names."""
    ledger.generation[writer] |= 1  # odd while the ledger says nothing of the old names
    for slot in ledger.slots(writer):
        with suppress(tw.NotFound):
            slot.delete(store)
    ledger.begun[writer] = ledger.acknowledged[writer] = ABSENT
    ledger.generation[writer] += 1


def read(store, ledger, actor, rng):
    """Also keeps arrays for a while, which must stay as they are whatever happens to their name."""
    kept = deque(maxlen=6)
    while not ledger.is_over[0]:
        writer = rng.randrange(len(WRITERS))
        generation = ledger.generation[writer]
        index, slot = rng.choice(list(enumerate(ledger.slots(writer))))
        least, mapped = ledger.acknowledged[writer, index], rng.random() < 0.6
        state, arrays = ledger.perform(actor, "read", lambda: slot.observe(store, mapped=mapped))  # noqa: B023
        if state != ABSENT:
            if slot.counts_up and generation == ledger.generation[writer]:
                assert state >= least, f"{slot.name} went back from {least} to {state}"
            kept.append((slot, state, arrays))
            slot, state, arrays = kept[0]
            assert slot.state_of(arrays) == state, f"an array of {slot.name} changed"
        if rng.random() < 0.2:
            ledger.perform(actor, "temporary", lambda: check_new_memory(store, rng))
        if actor == WITNESS and rng.random() < 0.02:
            check_store(store._session.address.directory)


def check_new_memory(store, rng):
    deterministic, length = rng.random() < 0.5, rng.randrange(17_000, 400_000)
    new = store.empty(length, dtype="int64", deterministic=deterministic)
    new.resize_(length + rng.randrange(5000), deterministic=deterministic)
    assert (new.numpy() == (UNWRITTEN if deterministic else 0)).all(), "new memory shows old bytes"


def check_store(directory):
    """A kill may leave a file without a row, and nothing else."""
    with insides_of(directory) as insides:
        report = check(insides)
    assert not report.damaged, report
    assert all(repair.startswith("Removed") for repair in report.repaired), report


def act(server, ledger, actor, rng):
    descriptors = len(os.listdir("/proc/self/fd"))
    with server.connect(shared_memory=(*WRITERS, *READERS)[actor]) as store:
        (write if actor < len(WRITERS) else read)(store, ledger, actor, rng)
        gc.collect()
        eventually(lambda: not held_files(server.directory.parent) and not held_files(server.disk))
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)


class Soak:
    def __init__(self, server, seed):
        self.server, self.rng, self.ledger = server, random.Random(seed), Ledger()
        self.pids, self.calls_at_start = {}, {}
        self.kills, self.moments = Counter(), Counter()
        self.progress = {}

    def start(self, actor):
        rng = random.Random(self.rng.random())
        self.calls_at_start[actor] = self.ledger.calls[actor]
        self.ledger.doing[actor] = 0
        if pid := os.fork():
            self.pids[actor] = pid
            return
        try:
            act(self.server, self.ledger, actor, rng)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def end(self, actor):
        pid = self.pids.pop(actor)
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def watch(self):
        """Nobody fails, and nobody hangs."""
        now = time.monotonic()
        for actor, pid in self.pids.items():
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            assert ended is None, f"actor {actor} ended by itself: {ended}"
            calls, since = self.progress.get(actor, (None, now))
            if calls != self.ledger.calls[actor]:
                self.progress[actor] = (self.ledger.calls[actor], now)
            else:
                assert now - since < HANG_SECONDS, f"actor {actor} hangs"

    def await_work(self, actors):
        while any(self.ledger.calls[actor] == self.calls_at_start[actor] for actor in actors):
            self.watch()
            time.sleep(0.005)

    def await_call(self, writer, call):
        """Or nearly every kill would land in the slowest calls, which wait for the disk."""
        deadline = time.monotonic() + 0.5
        while DOINGS[self.ledger.doing[writer]] != call and time.monotonic() < deadline:
            time.sleep(self.rng.uniform(0, 0.001))

    def workers(self):
        pid = self.server.process.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def kill_one(self):
        victim = self.rng.choice([*range(WITNESS), *range(len(WRITERS)), "worker", "worker"])
        remote = [actor for actor, maps in enumerate((*WRITERS, *READERS)) if not maps]
        self.await_work(remote if victim == "worker" else [victim])
        time.sleep(self.rng.uniform(0, 0.05))
        self.watch()
        if victim == "worker":
            self.kill_worker()
            self.calls_at_start |= {actor: self.ledger.calls[actor] for actor in remote}
            return
        if victim < len(WRITERS):
            self.await_call(victim, self.rng.choice(CALLS))
        assert self.end(victim) == -signal.SIGKILL, f"actor {victim} failed"
        self.kills["writers" if victim < len(WRITERS) else "readers"] += 1
        self.moments[DOINGS[self.ledger.doing[victim]]] += 1
        self.start(victim)

    def kill_worker(self):
        doomed = self.rng.choice(eventually(self.workers))
        os.kill(doomed, signal.SIGKILL)
        eventually(lambda: doomed not in self.workers(), HANG_SECONDS)
        self.kills["server workers"] += 1

    def run(self, kills):
        try:
            for actor in range(ACTORS):
                self.start(actor)
            for _ in range(kills):
                self.kill_one()
            self.await_work(range(ACTORS))
            for actor in range(WITNESS):
                assert self.end(actor) == -signal.SIGKILL, f"actor {actor} failed"
            self.ledger.is_over[0] = True
            _, status = os.waitpid(self.pids.pop(WITNESS), 0)
            assert status == 0, "the witness failed"
        finally:
            for actor in list(self.pids):
                self.end(actor)

    def verify(self, store, device=None):
        return [list(self.ledger.verify(store, writer, device)) for writer in range(len(WRITERS))]

    def see_memory_return(self):
        """Once the names in memory are deleted and the dead clients' leases have ended."""
        directory = self.server.directory
        with tw.open(directory) as store:
            self.verify(store)

            def is_back():
                delete_all(store, "shm")
                usage = store.usage()
                return usage.used == usage.pooled == 0 and not storage_files(directory)

            eventually(is_back, HANG_SECONDS)
            for worker in self.workers():
                for folder in (directory, self.server.disk):
                    eventually(lambda: not held_files(folder, worker))  # noqa: B023
            check_store(directory)
            return self.verify(store, "disk")

    def see_disk_outlast_a_reboot(self, expected):
        shutil.rmtree(self.server.directory)
        with tw.open(self.server.directory, disk_dir=self.server.disk) as store:
            assert self.verify(store, "disk") == expected
            delete_all(store, "disk")
            assert store.usage().disk == 0
        assert not list(self.server.disk.glob("*.safetensors"))


def delete_all(store, device):
    for entries, delete in ((store.list_groups, store.delete_group), (store.list, store.delete)):
        for entry in entries():
            if entry.device == device:
                delete(entry.name)
    for table in store.list_tables():
        store.delete(table.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    started = time.monotonic()
    with shared_folder() as folder, tempfile.TemporaryDirectory() as disk:
        flags = ("--workers", 2, "--capacity", "1GiB", "--disk-dir", disk, "--lease-seconds", 4)
        with (
            tempfile.TemporaryFile("w+") as log,
            Server(folder / "s", *flags, stderr=log) as server,
        ):
            server.disk = Path(disk)
            soak = Soak(server, options.seed)
            try:
                soak.run(options.kills)
                on_disk = soak.see_memory_return()
            finally:
                log.seek(0)
                failures = [line for line in log if "replacing a worker" not in line]
                if failed := any("Traceback" in line for line in failures):
                    sys.stderr.writelines(failures)
            assert not failed, "the server logged a failure"
        soak.see_disk_outlast_a_reboot(on_disk)
    writes, reads = np.add.reduceat(soak.ledger.calls, [0, len(WRITERS)])
    print(f"{soak.kills.total()} kills in {time.monotonic() - started:.0f} s: {listed(soak.kills)}")
    print(f"writers and readers were killed in: {listed(soak.moments)}")
    print(f"{writes} acknowledged writes, {reads} verified reads")
    print("no lost write, torn value, foreign byte, hang or leak")


def listed(counts):
    return ", ".join(f"{label} {count}" for label, count in counts.most_common())


if __name__ == "__main__":
    main()
