"""Tensors that many processes append to, write slices of and sample from."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB
from workflows.peers import Barrier

WIDTH = 512


def append_episodes(store, barrier, actor):
    buffer = store["buffer"]
    barrier.wait()
    for episode in range(30):
        buffer.append_(np.full((3, WIDTH), 100 * actor + episode, np.float32))


def test_appends_from_many_processes_are_whole_and_in_order(store, peer):
    store.put("buffer", np.full((3, WIDTH), -1, np.float32))
    early, barrier = store["buffer"].numpy(), Barrier(4)
    actors = [peer(append_episodes, barrier, actor) for actor in range(3)]
    barrier.wait()
    version, snapshots = 0, [early]
    while len(snapshots[-1]) < 3 * 91:
        version = store.wait("buffer", version, timeout=60)
        for rows in (store["buffer"].numpy(), store.read("buffer")):
            episodes = rows.reshape(-1, 3 * WIDTH)
            assert (episodes == episodes[:, :1]).all()  # an unwritten row would hold NaN or zero
            snapshots.append(rows)
    for actor in actors:
        actor.result()
    final = store.read("buffer")
    labels = final[3::3, 0]
    for actor in range(3):
        assert labels[labels // 100 == actor].tolist() == [100 * actor + n for n in range(30)]
    for rows in snapshots:
        np.testing.assert_array_equal(rows, final[: len(rows)])


@pytest.mark.parametrize("path", ["embedded", "shared_memory"])
def test_growing_moves_nothing(store):
    buffer = store.zeros(1, 1024, name="buffer")
    early = buffer.numpy(writable=True)
    for _ in range(12):
        buffer.append_(np.ones((256, 1024), np.float32))
    early[0, 0] = 7
    assert store["buffer"][0, 0].item() == 7
    assert store.usage().used < 2 * buffer.nbytes + 2 * MiB


def test_append_takes_a_row_or_rows_at_the_current_end(store):
    stale = store.empty(0, 2, name="x")
    store["x"].append_([1, 2])
    assert stale.append_(np.array([[3, 4], [5, 6]], np.int8)).append_(np.empty((0, 2))) is stale
    assert stale.append_(stale).tolist() == 2 * [[1, 2], [3, 4], [5, 6]]


def test_refused_appends_change_nothing(store):
    tensor = store.zeros(2, 2, name="x")
    with pytest.raises(tw.InvalidArgument):
        tensor.append_([1, 2, 3])
    with pytest.raises(tw.TensorwellError, match="view"):
        tensor[:1].append_([1, 2])
    store.link("y", tensor)
    with pytest.raises(tw.TensorwellError, match="name"):
        tensor.append_([1, 2])
    assert store["x"].shape == (2, 2)


def write_columns(store, barrier, worker):
    tensor = store["x"]
    barrier.wait()
    for row in range(0, 64, 8):
        if store.shared_memory and row % 16:
            tensor.numpy(writable=True)[row : row + 8, worker::4] = worker
        else:
            tensor[row : row + 8, worker::4] = np.full((8, 25), worker)


def test_workers_fill_interleaved_slices(store, peer):
    tensor, barrier = store.empty(64, 100, dtype="uint8", name="x", deferred=True), Barrier(4)
    for each in [peer(write_columns, barrier, worker) for worker in range(4)]:
        each.result()
    np.testing.assert_array_equal(tensor, np.tile(np.arange(4), (64, 25)))


DATA = np.arange(120, dtype=np.int16).reshape(6, 5, 4)


@pytest.mark.parametrize(
    "index",
    [
        [5, 0, 0, -1],
        np.array([[1, 2], [3, 4]], np.uint8),
        np.array([], np.int64),
        np.arange(6)[::-2],
        np.s_[:, [4, 1]],
        np.s_[[0, 1], 1:4, [3, 2]],
        np.s_[..., None, [1]],
        np.s_[1:5:2, -1],
        3,
    ],
    ids=str,
)
def test_reads_agree_with_numpy(store, index):
    store.put("x", DATA)
    result = store.read("x", index)
    np.testing.assert_array_equal(result, DATA[index], strict=True)
    result[...] = 0
    for out in (np.empty_like(result, order="C"), np.empty(result.shape[::-1], np.int16).T):
        assert store.read("x", index, out=out) is out
        np.testing.assert_array_equal(out, DATA[index])


def test_indices_and_out_may_be_torch_tensors(store):
    torch = pytest.importorskip("torch")
    data = torch.arange(12.0).reshape(6, 2).bfloat16()
    store.put("x", data)
    rows, out = torch.tensor([4, 1]), torch.empty(2, 2, dtype=torch.bfloat16)
    store.read("x", rows, out=out)
    assert torch.equal(out, data[rows])
    with pytest.raises(tw.InvalidArgument, match="expanded"):
        store.read("x", rows, out=out[:1].expand(2, 2))


def test_indices_may_be_in_the_store(store):
    store.put("x", DATA)
    order = store.randperm(6, seed=1)
    np.testing.assert_array_equal(store.read("x", order[:3]), DATA[order.numpy()[:3]])


@pytest.mark.parametrize(
    ("index", "out", "error"),
    [
        ([0, 6], np.ones((2, 5, 4), np.int16), IndexError),
        ([0.5], np.ones((1, 5, 4), np.int16), IndexError),
        ([0], np.ones((2, 5, 4), np.int16), ValueError),
        ([0], np.ones((1, 5, 4), np.int32), ValueError),
        ([0], np.broadcast_to(np.int16(1), (1, 5, 4)), ValueError),
        ([0], [1], ValueError),
    ],
)
def test_a_refused_read_leaves_out_alone(store, index, out, error):
    store.put("x", DATA)
    with pytest.raises(error) as raised:
        store.read("x", index, out=out)
    assert isinstance(raised.value, tw.InvalidArgument)
    assert np.all(np.equal(out, 1))


def test_a_remote_minibatch_moves_only_its_rows(server, http, monkeypatch):
    received, recv, recv_into = [], socket.socket.recv, socket.socket.recv_into

    def counting_recv(*args):
        received.append(len(data := recv(*args)))
        return data

    def counting_recv_into(*args):
        received.append(recv_into(*args))
        return received[-1]

    with server.connect(shared_memory=False) as store:
        store.ones(4096, 1024, name="x")
        monkeypatch.setattr(socket.socket, "recv", counting_recv)
        monkeypatch.setattr(socket.socket, "recv_into", counting_recv_into)
        batch = store.read("x", [7, 4000, 12])
        assert batch.nbytes < sum(received) < batch.nbytes + 2000


def test_threads_that_share_a_handle_leave_it_at_the_latest_version(store):
    with ThreadPoolExecutor(8) as threads:
        for attempt in range(10):
            x = store.zeros(1, name=f"x{attempt}")
            calls = [partial(x.append_, 1), partial(x.assign_, 0, 2)] * 8
            for call in [threads.submit(call) for call in calls]:
                call.result()
            assert (x.shape, x.version) == ((9,), store[x.name].version)
