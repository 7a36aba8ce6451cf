"""`tensorwell.dcp` in one process. test_dcp_ranks.py has the rest."""

import gc
import importlib
import os
import pickle
import signal
from fractions import Fraction

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB, eventually
from tensorwell_core.kernels import copying

torch = pytest.importorskip("torch")
checkpoint = importlib.import_module("torch.distributed.checkpoint")
dcp = importlib.import_module("tensorwell.dcp")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
embedded = pytest.mark.parametrize("path", ["embedded"])


def state_of(seed):
    torch.manual_seed(seed)
    tensors = {
        "weight": torch.randn(3, 4).t(),
        "halves": torch.nn.Parameter(torch.randn(5).bfloat16()),
        "scalar": torch.tensor(seed),
        "empty": torch.empty(0, 2),
        "odd/../~\n": torch.rand(2) > 0.5,
        "list": [torch.randn(1), torch.randn(2)],
    }
    values = {"rate": seed / 3, "betas": (seed, 0.9), "names": ["a", str(seed)], "none": None}
    return {"tensors": tensors, "values": values, "pair": (torch.full((2,), seed), seed)}


def save(store, state, name="run", **options):
    checkpoint.save(state, storage_writer=dcp.Writer(store, name, **options))


def loaded(reader):
    state = state_of(0)
    checkpoint.load(state, storage_reader=reader)
    return state


def assert_is(state, seed):
    expected = state_of(seed)
    assert state.pop("values") == expected.pop("values")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def cause_of(call):
    with pytest.raises(checkpoint.CheckpointException) as raised:
        call()
    return repr(raised.value.failures[0][0])


def test_a_checkpoint_is_a_group_of_whole_tensors(store):
    save(store, state_of(1))
    assert_is(loaded(dcp.Reader(store, "run")), 1)
    assert torch.equal(store["run/tensors.weight"].torch(), state_of(1)["tensors"]["weight"])
    assert store.get_state("run")["values.betas"] == (1, 0.9)


def test_a_writer_and_a_reader_serve_again_and_keep_no_memory(store):
    writer, reader = dcp.Writer(tw.AsyncStore(store), "run"), dcp.Reader(store, "run")
    for seed in (1, 2):
        checkpoint.async_save(state_of(seed), storage_writer=writer).result()
        assert_is(loaded(reader), seed)
    checkpoint.save(state_of(3), storage_writer=pickle.loads(pickle.dumps(writer)))
    eventually(lambda: not store.usage().held)
    checkpoint.save(state_of(4), checkpoint_id="other", storage_writer=writer)
    assert_is(loaded(reader), 3)
    assert_is(loaded(dcp.Reader(store, "other")), 4)


def test_an_earlier_checkpoint(store):
    save(store, state_of(1), keep=2)
    first = store.get_group("run").version
    save(store, state_of(2))
    assert_is(loaded(dcp.Reader(store, "run", version=first)), 1)


@embedded
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_save_does_not_keep_it_from_ending(store, monkeypatch):
    def fork_and_copy(pairs):
        children.append(os.fork() or signal.pause())
        copy_many(pairs)

    children, copy_many = [], copying.copy_many
    monkeypatch.setattr(copying, "copy_many", fork_and_copy)
    try:
        save(store, state_of(1))
    finally:
        monkeypatch.undo()
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)
    assert_is(loaded(dcp.Reader(store, "run")), 1)


def test_a_checkpoint_in_reused_memory_has_none_of_its_bytes(store):
    for _ in range(3):
        store.put("old", torch.full((4 * MiB,), 255, dtype=torch.uint8))
    store.delete("old")
    eventually(lambda: not store.usage().used)
    save(store, {"a": torch.ones(3, dtype=torch.uint8), "b": torch.zeros(MiB - 100)})
    whole = store.get_group("run")._handle.whole
    assert 255 not in store._backend.read(whole, None, None)


def test_a_checkpoint_on_disk(store):
    save(store, state_of(1), device="disk")
    assert store["run/tensors.weight"].device == "disk"
    assert_is(loaded(dcp.Reader(store, "run")), 1)


def test_any_group_loads_also_into_another_dtype_and_a_checkpoint_can_be_followed(store):
    trained, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).double()
    store.publish_module("m", trained)
    checkpoint.load(model.state_dict(), storage_reader=dcp.Reader(store, "m"))
    assert torch.equal(model.weight, trained.weight.double())
    save(store, trained.state_dict())
    with store.follow_module("run", lambda: torch.nn.Linear(3, 2)).current() as model:
        assert torch.equal(model.weight, trained.weight)


@embedded
def test_a_value_that_would_need_a_pickle_is_refused_and_nothing_changes(store):
    save(store, state_of(1))
    cause = cause_of(lambda: save(store, state_of(2) | {"odd": Fraction(1, 2)}))
    assert "state_dict['odd'] cannot be stored" in cause.replace("\\", "")
    assert_is(loaded(dcp.Reader(store, "run")), 1)
    gc.collect()  # torch's exception refers to itself
    assert store.usage().held == 0


@embedded
def test_mistakes_are_named(store):
    def load(state):
        return lambda: checkpoint.load(state, storage_reader=dcp.Reader(store, "run"))

    save(store, {"tensor": torch.ones(2), "value": 1})
    store.put_state("state", {"a": 1})
    with pytest.raises(tw.NotFound):
        dcp.Reader(store, "missing").read_metadata()
    with pytest.raises(tw.InvalidArgument, match="get_state reads it"):
        dcp.Reader(store, "state").read_metadata()
    assert "Size mismatch" in cause_of(load({"tensor": torch.ones(3)}))
    with pytest.raises(tw.InvalidArgument, match="need use_collectives"):
        checkpoint.save({"a": 1}, storage_writer=dcp.Writer(store, "run"), use_collectives=False)
    assert "Conflict" in cause_of(lambda: save(store, {"a": 1}, if_version=0))
    with pytest.raises(tw.InvalidArgument, match="keep: a name keeps 1 to"):
        dcp.Writer(store, "run", keep=0)
    with pytest.raises(tw.InvalidArgument, match="expected a store, not str"):
        dcp.Writer("/tmp", "run")


def test_a_group_loads_although_torch_cannot_hold_all_of_it(store):
    others = {"day": np.array(3, "M8[D]"), "lines": tw.records(["a"])}
    store.put_group("run", {"w": torch.ones(2), **others})
    state = {"w": torch.zeros(2)}
    checkpoint.load(state, storage_reader=dcp.Reader(store, "run"))
    assert state["w"].tolist() == [1, 1]
