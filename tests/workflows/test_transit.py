"""Handles that are in a pipe of `multiprocessing` while nobody holds them."""

import multiprocessing
import pickle
import time
from multiprocessing.reduction import ForkingPickler

import pytest

import tensorwell as tw
from harness import eventually
from tensorwell_core.operations import queries

FORKSERVER = multiprocessing.get_context("forkserver")


def clone_row(tensor, row):
    return tensor[row].clone()


@pytest.mark.parametrize("tasks_per_worker", [None, 1])
def test_a_pools_worker_returns_a_temporary(store, tasks_per_worker):
    tensor = store.arange(6).view(3, 2)
    with FORKSERVER.Pool(1, maxtasksperchild=tasks_per_worker) as pool:
        results = pool.starmap_async(clone_row, [(tensor, row) for row in range(3)], 1)
        assert [row.tolist() for row in results.get(60)] == [[0, 1], [2, 3], [4, 5]]
        pool.close()
        pool.join()


def send_and_exit(store, queue):
    group = store.put_group("g", {"a": [1, 2]})
    store.delete_group("g")
    queue.put([store.ones(2), group, group["a"][1:]])


def test_what_is_in_a_queue_outlives_its_sender(store, peer):
    queue = FORKSERVER.SimpleQueue()
    peer(send_and_exit, queue).result()
    assert store.usage().held
    tensor, group, view = queue.get()
    assert (tensor.tolist(), group["a"].tolist(), view.tolist()) == ([1, 1], [1, 2], [2])


def test_a_sender_may_have_closed_its_store(store, open_store):
    with open_store() as other:
        tensor = other.put("x", [1])
    sent = ForkingPickler.dumps(tensor)
    del tensor, store["x"]
    store.usage()
    assert pickle.loads(sent).tolist() == [1]


@pytest.mark.parametrize("path", ["embedded"])
def test_what_is_never_received_is_freed_and_then_raises_when_used(store, monkeypatch):
    monkeypatch.setattr(queries, "TRANSIT_SECONDS", 0.05)
    sent = ForkingPickler.dumps([store.ones(2), store.put_group("g", {"a": 1})])
    store.delete_group("g")
    time.sleep(0.05)
    eventually(lambda: not store.usage().used)
    tensor, group = pickle.loads(sent)
    assert (tensor.shape, list(group)) == ((2,), ["a"])
    for use in (tensor.numpy, tensor[0].zero_, group.numpy, lambda: store.put("x", tensor)):
        with pytest.raises(tw.NotFound, match="storage is gone"):
            use()


def test_a_store_that_is_out_of_reach_raises_when_used(serve):
    server = serve()
    with server.connect(shared_memory=False) as store:
        sent = ForkingPickler.dumps([store, store.put("x", [1])])
    server.stop()
    store, tensor = pickle.loads(sent)
    for use in (store.usage, tensor.tolist):
        with pytest.raises(tw.Unavailable, match="lost on the way"):
            use()
    store.close()
