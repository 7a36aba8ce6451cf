"""A length that changes without a transaction holds whatever else happens to its tensor."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from processes import at_step, in_child

import tensorwell as tw
from harness import run_python
from tensorwell_core.store.fsck import check
from tensorwell_core.store.header import SLOTS, slot_of


@pytest.fixture
def store(directory, monkeypatch):
    monkeypatch.setattr("tensorwell_core.store.janitor._PERIOD_SECONDS", 1000)
    with tw.open(directory) as store:
        yield store


def log_of_three(store):
    return store.put("x", [[1.0, 1.0]]).reserve_(4096).append_([2, 2]).append_([3, 3])


def rival_of(store, x):
    """A tensor with the same slot."""
    header = store._backend.store.header
    header.counter += (x._handle.storage.id - header.counter - 1) % SLOTS
    rival = store.zeros(1, name="rival")
    assert slot_of(rival._handle.storage.id) == slot_of(x._handle.storage.id)
    return rival


def test_it_takes_no_transaction(store):
    x = log_of_three(store)
    before = store._backend.store.sequence
    assert x.append_([4, 4]).resize_(2, 2).append_([5, 5]).tolist() == [[1, 1], [2, 2], [5, 5]]
    assert store._backend.store.sequence == before


def rename_and_back(store, x):
    store.rename("x", "y")
    store.rename("y", "x")


CHANGES = {
    "nothing": lambda store, x: None,
    "a write through a view": lambda store, x: x[0].fill_(1),
    "a write with a seed": lambda store, x: x[0].uniform_(1, 1, seed=1),
    "growth": lambda store, x: x.reserve_(1 << 20),
    "growth through a view": lambda store, x: x[0].resize_(5000),
    "attributes": lambda store, x: store.set_attrs("x", {"a": 1}),
    "a link": lambda store, x: store.link("alias", x[0]).resize_(1),
    "a rename": rename_and_back,
    "a rival": lambda store, x: rival_of(store, x).fill_(1),
    "tidying": lambda store, x: store.usage(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_outlasts(store, change):
    def seen():
        listed = store.list("x")[0].shape
        return listed, store["x"].shape, store.read("x")[:, 0].tolist(), len(store.read("x", ...))

    CHANGES[change](store, log_of_three(store))
    assert seen() == in_child(seen) == ((3, 2), (3, 2), [1, 2, 3], 3)
    store["x"].touch_()
    assert seen()[0] == (3, 2)


def test_an_old_length_does_not_come_back_after_a_change_of_shape(store):
    log_of_three(store).resize_(2, 1).fill_(7)
    assert store.read("x").tolist() == [[7], [7]]


@pytest.mark.parametrize(
    "look",
    [
        lambda store, x: store["x"].shape,
        lambda store, x: store.list("x")[0].shape,
        lambda store, x: store.read("x").shape,
        lambda store, x: x.refresh().shape,
    ],
)
@pytest.mark.parametrize("race", ["a rival", "another shape"])
def test_no_look_mixes_two_moments(store, look, race):
    def interfere():
        database = store._backend.store.database
        if database.mutex._is_owned():
            return
        if race == "a rival":
            rival.fill_(1)
        else:
            other.resize_(1, 8).append_(np.zeros(8))

    for step in itertools.count(1):
        store.delete_prefix("")
        x, other = log_of_three(store), store["x"]
        rival = rival_of(store, x)
        with at_step(step, interfere) as steps:
            shape = look(store, x)
        assert shape in ((3, 2), (2, 8)), steps[-1]
        if len(steps) < step:
            break


def test_rows_outlast_the_header_once_their_process_has_exited(directory):
    run_python("tw.open(sys.argv[1]).put('x', [1]).reserve_(64).append_([2])", directory)
    next(directory.glob("*/header")).unlink()
    with tw.open(directory) as store:
        assert store.read("x").tolist() == [1, 2]


def at_each_step(store, prepare, call, interfere):
    """Yields the call's result or error, with `interfere` run at one step after another."""

    def outside_a_transaction():
        if not store._backend.store.database.mutex._is_owned():
            interfere()

    for step in itertools.count(1):
        store.delete_prefix("")
        prepared = prepare()
        with at_step(step, outside_a_transaction) as steps:
            try:
                outcome = call(prepared)
            except tw.TensorwellError as error:
                outcome = error
        if len(steps) < step:
            return
        yield outcome


def test_a_listing_that_races_a_delete_shows_no_old_length(store):
    def delete():
        store.delete("x")

    def prepare():
        log_of_three(store)

    for listed in at_each_step(store, prepare, lambda _: store.list(), delete):
        assert [entry.shape for entry in listed] in ([], [(3, 2)])


@pytest.mark.parametrize("look", [lambda store, link: store.list("y")[0], lambda _, y: y.refresh()])
def test_a_link_shows_the_shape_of_its_version(store, look):
    shapes = {}

    def prepare():
        link = store.link("y", store.zeros(4))
        shapes[link.version] = link.shape
        return link

    def resize():
        resized = store["y"].resize_(2)
        shapes[resized.version] = resized.shape

    for seen in at_each_step(store, prepare, lambda link: look(store, link), resize):
        assert seen.shape == shapes[seen.version]


def test_a_handle_of_a_link_keeps_its_own_layout(store):
    scalar = store.link("scalar", log_of_three(store)[2, 0])
    assert store._backend.attach(scalar._handle.detached()).layout.shape == ()


@pytest.mark.parametrize("linked", [False, True])
def test_out_that_is_renamed_meanwhile_is_written_wholly_or_not_at_all(store, linked):
    def prepare():
        x = store.zeros(3, name=None if linked else "x")
        views[:] = [x[:]]
        return store.link("x", x.resize_(0)) if linked else x.resize_(0)

    def rename():
        with suppress(tw.Timeout):  # it would have waited for this very call
            store.rename("x", "y")

    views, store._backend.store.lock_timeout = [], 0
    for outcome in at_each_step(store, prepare, lambda x: store.ones(3, out=x), rename):
        expected = ([], [0, 0, 0]) if isinstance(outcome, tw.Conflict) else ([1, 1, 1],) * 2
        assert (store.read(store.list()[0].name).tolist(), views[0].tolist()) == expected


def test_a_write_that_is_refused_halfway_through_its_checks_is_not_torn(store):
    x = store.zeros(2, name="x")
    version = x.version
    with pytest.raises(tw.OutOfMemory):
        x.expand(1 << 50, 2)[[0], [1]] = 1
    assert (store["x"].version, check(store._backend.store).damaged) == (version, [])


@pytest.fixture
def beside_a_busy_rival(store):
    """A tensor whose slot is taken by a write to another, which must come to no harm."""
    insides, x = store._backend.store, log_of_three(store)
    rival, insides.lock_timeout = rival_of(store, x), 0
    with store._backend.edit(rival._handle) as edit:
        edit.array(rival._handle.layout)[:] = 9
        yield x
        version = edit.commit().version
    assert (store["rival"].version, store.read("rival").tolist()) == (version, [9])
    assert check(insides).damaged == []


def test_no_write_waits_for_one_to_another_tensor(store, beside_a_busy_rival):
    x = beside_a_busy_rival
    versions = [x.version, x.fill_(5).version, x.append_([6, 6]).version, x.resize_(3, 2).version]
    assert versions == sorted(set(versions))
    assert (store["x"].version, store.read("x").tolist()) == (x.version, [[5, 5]] * 3)


def test_a_write_without_a_slot_is_hidden_until_it_ends_or_is_torn(store, beside_a_busy_rival):
    x, insides = beside_a_busy_rival, store._backend.store
    with store._backend.edit(x._handle) as edit:
        edit.array(x._handle.layout)[0] = 7
        assert (store["x"].version, check(insides).damaged) == (x.version, [])
        for waits in (lambda: store.read("x"), lambda: store.set_attrs("x", {"a": 1})):
            with pytest.raises(tw.Timeout):
                waits()
    torn = store["x"].version
    assert torn > x.version
    assert "may be half written" in check(insides).damaged[0]
    assert x.touch_().version > torn
