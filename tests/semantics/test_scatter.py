"""`x[integer array] = values`, beside NumPy."""

import threading

import numpy as np
import pytest

import tensorwell as tw

ROWS = np.array([3, 0, -1])
INDICES = [
    [2, 0],
    ROWS,
    ROWS.astype(np.int8),
    [1, 1, 1],
    np.array([], np.int64),
    np.asfortranarray([[0, 1], [1, 2]]),
    (slice(None), [4, 1]),
    (slice(1, None, 2), ..., [0, 5]),
    ([0, 1], slice(None), [2, 3]),
    (2, None, [0, 0, 3]),
    (ROWS[:, None], [0, 2]),
]


def test_it_follows_numpy(store):
    for index in INDICES:
        expected = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
        tensor = store.tensor(expected)
        picked = expected[index]
        whole = -np.arange(picked.size, dtype=np.float64).reshape(picked.shape)
        for values in (whole, np.asfortranarray(whole + 1), 7, whole[..., :1], whole[None]):
            expected[index] = np.ascontiguousarray(values)
            tensor[index] = values
            assert np.array_equal(tensor.numpy(), expected), index


def test_a_view_is_written_through(store):
    tensor = store.zeros(2, 4)
    tensor.t()[1:][[2, 0]] = [[1, 2], [3, 4]]
    assert tensor.tolist() == [[0, 3, 0, 1], [0, 4, 0, 2]]


def test_the_source_is_read_as_it_was_before(store):
    tensor = store.arange(4)
    tensor[[3, 2, 1, 0]] = tensor
    assert tensor.tolist() == [3, 2, 1, 0]
    tensor[store.tensor([1, 2, 3])] = tensor.numpy()[:3]
    assert tensor.tolist() == [3, 3, 2, 1]


@pytest.mark.parametrize(
    ("index", "values", "message"),
    [
        ([0, 3], 1, "out of range"),
        ([0, 1], [1, 2, 3], "does not broadcast"),
        ([0, 1], [1, 300], "300"),
        ([True, False, True], 1, "masks"),
        ([0.5], 1, "integers"),
    ],
)
def test_a_refusal_changes_nothing(store, index, values, message):
    tensor = store.zeros(3, dtype="uint8", name="x")
    version = tensor.version
    with pytest.raises(tw.InvalidArgument, match=message):
        tensor[index] = values
    assert (store["x"].tolist(), store["x"].version) == ([0, 0, 0], version)


def test_an_index_that_broadcasts_to_petabytes_is_refused(store):
    zeros = np.zeros(1 << 16, np.int64)
    with pytest.raises(tw.OutOfMemory):
        store.zeros(1, 1, 1)[zeros[:, None, None], zeros[:, None], zeros] = 1


def test_members_and_deferred_tensors(store):
    with pytest.raises(tw.Conflict):
        store.put_group("group", {"x": [1, 2]})["x"][[0]] = 5
    deferred = store.empty(3, deferred=True)
    deferred[[1]] = 5
    assert np.array_equal(deferred.numpy(), [np.nan, 5, np.nan], equal_nan=True)


def test_a_reader_sees_all_rows_of_a_call_or_none(store):
    tensor, rows = store.zeros(2000, 64, name="embedding"), np.arange(0, 2000, 2)

    def write():
        for step in range(50):
            tensor[rows] = np.full((1000, 64), step, np.float32)

    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        assert np.ptp(store.read("embedding", rows)) == 0
    assert store.read("embedding", rows).min() == 49


def test_in_a_batch(store):
    with store.batch() as batch:
        batch.zeros(3, name="x")[[2, 0]] = [1, 2]
    assert store["x"].tolist() == [2, 0, 1]


def test_in_rest(http):
    http.post("/v1/tensors:zeros", json={"shape": [3], "name": "x"}).raise_for_status()
    query = {"index": "[2,0]", "shape": "2", "dtype": "uint8"}
    http.patch("/v1/data/x", params=query, content=bytes([1, 2])).raise_for_status()
    http.post("/v1/tensors/x:fill", json={"index": "[1]", "value": 9}).raise_for_status()
    assert http.get("/v1/data/x", params={"format": "json"}).json() == [2, 9, 1]
