"""What a request leaves in the store: holds, receipts and its lease."""

import itertools
import os
import signal
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from processes import Child, at_step, held_files

import tensorwell as tw
from tensorwell_core.operations import Operation, copies, entries, factories, in_place
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.rights import Rights
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.fsck import check
from tensorwell_core.store.leases import Lease

LEASE = Lease("client", 60)


@pytest.fixture
def store(directory):
    with tw.open(directory) as store:
        yield store


def test_a_result_that_a_lease_holds_needs_no_pin(store, directory):
    engine = store._backend
    made = engine.run_batch([factories.Ones.of(shape=[3])], "key", LEASE).only()
    assert not held_files(directory)
    assert store.usage().held
    assert engine.read(made, None, None).tolist() == [1, 1, 1]
    engine.run_batch([], None, LEASE._replace(release=["key/0"]))
    assert not store.usage().used


def test_later_steps_change_the_very_result_that_a_lease_holds(store):
    steps = [
        copies.Put.of(name="x", data=np.ones(2)),
        in_place.Resize.of(tensor=Earlier(0), shape=[3]),
        in_place.Fill.of(tensor=Earlier(0), value=5),
    ]
    assert store._backend.run_batch(steps, "key", LEASE).error is None
    assert store.read("x").tolist() == [5, 5, 5]


def test_a_request_right_after_the_end_of_its_lease_starts_it_again(store):
    engine = store._backend
    engine.run_batch([factories.Ones.of(shape=[3])], "first", LEASE).only()
    engine.end_lease(LEASE.id)
    engine.run_batch([factories.Ones.of(shape=[3])], "second", LEASE).only()
    assert check(engine.store).repaired == []


def test_an_answered_request_is_forgotten_with_no_commit_of_its_own(store):
    engine, x = store._backend, store.zeros(0, name="x")._handle

    def append(key, lease=LEASE):
        engine.run_batch([in_place.Append.of(tensor=x, source=[1.0])], key, lease).only()
        return len(store["x"])

    assert [append("first"), append("first")] == [1, 1]
    before = engine.store.sequence
    assert append("second", LEASE._replace(answered=["first"])) == 2
    assert engine.store.sequence == before + 2
    assert append("first") == 3


def test_a_first_write_to_a_deferred_tensor_that_loses_its_name_changes_nothing(store):
    x = store.empty(3, name="x", deferred=True)
    with pytest.raises(tw.Conflict), store._backend.edit(x._handle) as edit:  # noqa: PT012
        edit.array(x._handle.layout)[...] = 7
        store.rename("x", "y")
        renamed = store["y"].version
        edit.commit()
    y = store["y"]
    assert (y.version, y.state) == (renamed, "deferred")
    y[0] = 1
    assert np.isnan(y.numpy()[1:]).all()


def test_a_lease_that_ends_during_a_request_leaves_no_hold_without_one(store):
    class EndLease(Operation[None]):
        operands: ClassVar = {}

        def run(self, engine):
            engine.end_lease(LEASE.id)

    steps = [factories.Ones.of(shape=[3]), EndLease(), factories.Ones.of(shape=[3])]
    assert store._backend.run_batch(steps, "key", LEASE).error is None
    assert check(store._backend.store).repaired == []


def test_a_lease_lasts_for_as_long_as_it_last_asked(store):
    engine = store._backend
    engine.run_batch([factories.Ones.of(shape=[3])], "key", LEASE._replace(seconds=1e-6))
    engine.run_batch([], None, LEASE)
    engine.store.leases.reap()
    assert store.usage().held


def test_no_step_waits_for_a_cluster_inside_a_shared_transaction(store, monkeypatch):
    def off_loop(function):
        assert not insides.database.is_busy, "it would park with the writers' lock"
        return function()

    insides, far = store._backend.store, store.ones(1)._handle.detached()
    mount = SimpleNamespace(prefix="cluster/", owns=lambda handle: True)
    engine = Engine(insides, rights=Rights(prefix="a/"), mounts=[mount])
    monkeypatch.setattr("tensorwell_core.fibers.off_loop", off_loop)
    steps = [entries.Link.of(tensor=far, name=name) for name in ("a/x", "a/y")]
    assert isinstance(engine.run_batch(steps).error, tw.NotFound)


def test_a_batch_waits_for_a_stopped_writer_only_once(store, monkeypatch):
    def time_out(*arguments):
        waits.append(arguments)
        raise tw.Timeout("the store stayed locked")

    waits, steps = [], [factories.Ones.of(shape=[3]) for _ in range(2)]
    with monkeypatch.context() as patched:
        patched.setattr(store._backend.store.writer, "locked", time_out)
        assert isinstance(store._backend.run_batch(steps).error, tw.Timeout)
    assert len(waits) == 1


def test_a_retry_never_shifts_a_tensor_twice_wherever_its_worker_was_killed(store):
    def shift(key):
        x = store["x"]
        step = in_place.Copy.of(tensor=x._handle, index=slice(1, None), source=x[:-1]._handle)
        store._backend.run_batch([step], key, LEASE).only()

    def die_at(step):
        with at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            shift(str(step))

    refusals = 0
    for step in itertools.count(1, 13):
        store.put("x", [0, 1, 2, 3])
        with Child(die_at, step) as child:
            outcome = child.wait()
        try:
            shift(str(step))
        except tw.Unavailable:
            refusals += 1
        else:
            assert store.read("x").tolist() == [0, 0, 1, 2]
        if outcome == "done":
            break
    assert refusals
