"""A process is killed, stopped or interrupted at one step after another of each call on a table."""

import itertools
import os
import signal
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
from processes import Child, at_step, in_child

import tensorwell as tw
from harness import eventually
from tabular import fields, held, keys_of, row, rows
from tensorwell_core.table.results import Ticket

LENGTH = 4


def consume(table, count=2, **options):
    with table.reader("r").take(count, 0, **options) as taken:
        return keys_of(taken)


def fail(table):
    with suppress(ZeroDivisionError), table.reader("r").take(2, 0):
        raise ZeroDivisionError


def add_with_a_ticket(table):
    columns = list(rows([7]).values())
    return table._access.extend(columns, None, None, Ticket(f"writer of {table.name}", 1))


CALLS = {
    "add": lambda table: table.add(row(7), priority=5),
    "add with a ticket": add_with_a_ticket,
    "extend": lambda table: table.extend(rows([7, 8]), priority=[5, 6]),
    "set_priorities": lambda table: table.set_priorities([4, 5], [0, 9]),
    "sample": lambda table: table.sample(3, prioritized=True),
    "take": consume,
    "borrow": lambda table: consume(table, copy=False),
    "fail": fail,
    "new reader": lambda table: table.reader("new"),
    "remove a reader": lambda table: table.reader("r").remove(),
}


def state(table):
    """The rows, their chances, and what each reader has yet to do."""
    found = table.sample(200, seed=0, prioritized=True)
    keys_of(found)
    chances = dict(zip(found.ids.tolist(), found.probabilities.tolist(), strict=True))
    assert sum(chances.values()) == pytest.approx(1)
    readers = {name: (it.ready, it.taken) for name, it in table.readers().items()}
    return held(table), chances, readers


class Trial:
    """One kind of call, each time on a new table, with the outcomes that are allowed."""

    def __init__(self, store, call):
        self.store, self.call, self.kind = store, CALLS[call], call
        self.prepare()
        self.outcomes = [state(self.table)]
        self.call(self.table)
        self.outcomes.append(state(self.table))
        if call == "extend":  # it may have dropped a row that it was to displace
            kept, _, readers = self.outcomes[0]
            del (kept := dict(kept))[2]
            self.outcomes.append((kept, dict.fromkeys(kept, 1 / 3), readers))

    def prepare(self):
        """Full, and wrapped around. The reader has done 2 and 3, and has returned 4."""
        with suppress(tw.NotFound):
            self.store.delete("t")
        table = self.table = self.store.table("t", fields(), LENGTH, "wait")
        table.extend(rows(range(LENGTH)))
        consume(table, LENGTH)
        table.add(row(4))
        table.add(row(5))
        with suppress(ZeroDivisionError), table.reader("r").take():
            raise ZeroDivisionError

    def steps(self, stride):
        for number in itertools.count(1, stride):
            self.prepare()
            yield number

    def call_and_signal(self, step, number):
        with at_step(step, lambda: os.kill(os.getpid(), number)):
            self.call(self.table)

    def verify(self):
        """The call happened wholly or not at all, and the table goes on working."""
        assert state(self.table) in self.outcomes
        if self.kind == "add with a ticket":
            assert self.call(self.table) == 6
            assert state(self.table) == self.outcomes[1]
        self.table.reader("new").remove()
        with suppress(tw.Timeout):
            consume(self.table, LENGTH)
        self.table.extend(rows(range(10, 10 + LENGTH)), timeout=0)
        assert consume(self.table, LENGTH) == [10, 11, 12, 13]
        return True


def strides(usual):
    return pytest.mark.parametrize("stride", [usual, pytest.param(1, marks=pytest.mark.slow)])


@pytest.fixture
def lock_timeout():
    return "10"


@pytest.fixture
def own_store(directory, monkeypatch, lock_timeout):
    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", lock_timeout)
    # A janitor's round could outlast a short timeout.
    monkeypatch.setattr("tensorwell_core.store.janitor._PERIOD_SECONDS", 1000)
    with tw.open(directory) as store:
        yield store


@pytest.fixture(params=CALLS)
def trial(request, own_store):
    return Trial(own_store, request.param)


@strides(11)
def test_a_killed_call_happens_wholly_or_not_at_all(trial, stride):
    for step in trial.steps(stride):
        with Child(trial.call_and_signal, step, signal.SIGKILL) as child:
            if child.wait() == "done":
                child.result()
                break
        trial.verify()
    assert step > 15


@strides(37)
@pytest.mark.parametrize("lock_timeout", ["0.05"])
def test_a_stopped_call_holds_others_up_only_until_their_timeout(trial, stride):
    for step in trial.steps(stride):
        with Child(trial.call_and_signal, step, signal.SIGSTOP) as child:
            if child.wait() == "done":
                break
            with suppress(tw.Timeout):
                held(trial.table)
            child.send(signal.SIGCONT)
            child.result()
        assert state(trial.table) == trial.outcomes[1]


@strides(3)
def test_ctrl_c_leaves_no_lock_or_row_taken_though_the_traceback_is_kept(trial, stride):
    def interrupt():
        raise KeyboardInterrupt

    for step in trial.steps(stride):
        try:
            with at_step(step, interrupt):
                trial.call(trial.table)
        except KeyboardInterrupt:
            assert in_child(trial.verify) if step % 5 == 0 else trial.verify()
        else:
            break
    assert step > 15


@strides(7)
def test_a_signal_handler_may_use_the_table_unless_it_is_locked(trial, stride):
    def look():
        with suppress(tw.Conflict):
            held(trial.table)

    for step in trial.steps(stride):
        with at_step(step, look) as steps:
            trial.call(trial.table)
        assert state(trial.table) == trial.outcomes[1]
        if len(steps) < step:
            break


@strides(19)
def test_a_child_forked_by_another_thread_can_use_the_table(trial, stride):
    def fork_elsewhere():
        thread = threading.Thread(target=lambda: children.append(Child(wait_and_verify)))
        thread.start()
        thread.join(0.2)  # a fork waits for a file that is being opened
        threads.append(thread)

    def wait_and_verify():
        os.read(reader, 1)
        return trial.verify()

    for step in trial.steps(stride):
        children, threads = [], []
        reader, writer = os.pipe()
        with at_step(step, fork_elsewhere):
            trial.call(trial.table)
        for thread in threads:
            thread.join()
            os.write(writer, b"x")
            with children[0] as child:
                assert child.result()
        os.close(reader)
        os.close(writer)
        if not threads:
            break


def test_a_sleeping_worker_gets_the_rows_of_one_that_dies(own_store):
    def hold():
        with table.reader("r").take(2):
            os.kill(os.getpid(), signal.SIGSTOP)

    table = own_store.table("t", fields(), LENGTH, "wait")
    table.extend(rows([1, 2]))
    with Child(hold) as child:
        assert child.wait() == "stopped"
        threading.Timer(0.1, child.send, [signal.SIGKILL]).start()
        with table.reader("r").take(LENGTH, timeout=30) as taken:
            assert (keys_of(taken), taken.attempts.tolist()) == ([1, 2], [2, 2])


@pytest.mark.parametrize("kills", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_no_acknowledged_row_is_lost_under_random_kills(directory, kills):
    """Wide rows, so that kills also land inside a copy, where no step is."""
    width, most = 20_000, 1 << 22

    def produce():
        while True:
            row_id = table.add(row(key := int(random.integers(1, 1 << 40)), width))
            added[row_id] = key
            ids = table.extend(rows([key + 1, key + 2], width))
            added[ids] = [key + 1, key + 2]

    def work(timeout=None):
        while True:
            with reader.take(3, timeout, copy=bool(random.integers(2))) as taken:
                seen[taken.ids] = keys_of(taken)

    random = np.random.default_rng(0)
    with tw.open(directory) as store:
        table = store.table("t", fields(width), 6, "wait")
        reader = table.reader("workers")
        added, seen = (store.zeros(most, dtype="int64").numpy(writable=True) for _ in range(2))
        roles = [produce, produce, work, work]
        children = [Child(role) for role in roles]
        places = [*random.integers(len(roles), size=kills), *[None] * len(roles)]
        for killed, place in enumerate(places):
            eventually(lambda n=killed: table.status().next_id > min(n, kills), 60)
            time.sleep(random.uniform(0, 0.03))
            with children.pop(place or 0) as victim:
                victim.send(signal.SIGKILL)
                assert victim.wait() == "killed", victim.result()
            if place is not None:
                children.insert(place, Child(roles[place]))
        with pytest.raises(tw.Timeout):
            work(timeout=0)
        count = table.status().next_id
        assert seen[:count].all()
        assert (seen == added)[added > 0].all()


@pytest.mark.parametrize("path", ["embedded"])
def test_no_draw_is_made_twice_nor_by_a_forked_learner_too(store):
    def draws(count):
        return {tuple(table.sample(256).ids) for _ in range(count)}

    def in_the_child():
        store.put("drawn", np.array([*draws(20)]))

    table = store.table("t", {"key": "int64"}, 1000)
    table.extend({"key": np.arange(1000)})
    before = draws(20)
    in_child(in_the_child)
    assert len(before | draws(20) | set(map(tuple, store.read("drawn")))) == 60
