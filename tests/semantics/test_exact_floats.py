"""What stores data keeps Python's floats. `tensor` and the factories follow PyTorch."""

import numpy as np
import pytest

VALUES = [1798876812.345, [1e39, 0.1], [[1, 3e-4]], 0.1 + 1e-50j]


@pytest.mark.parametrize("value", VALUES, ids=str)
def test_stored_values_come_back_equal(store, value):
    with store.batch() as batch:
        batch.put("batched", value)
    store["assigned"] = value
    store.put("put", value)
    store.put_group("group", {"t": value})
    store.once("once", lambda: {"t": value})
    for name in ("batched", "assigned", "put", "group/t", "once/t"):
        assert store[name].tolist() == value


def test_other_dtypes_are_as_they_were(store):
    assert store.tensor([0.1]).dtype == store.full((1,), 0.1).dtype == np.float32
    assert store.tensor(1j).dtype == np.complex64
    assert store.put("x", [np.float32(1)]).dtype == np.float32
    assert store.put("x", [1]).dtype == np.int64


def test_in_rest(http):
    steps = [
        {"op": "put", "name": "t", "data": VALUES[1]},
        {"op": "put_group", "prefix": "g", "members": {"t": VALUES[1]}},
    ]
    assert http.post("/v1/batch", json={"operations": steps}).is_success
    for name in ("t", "g/t"):
        assert http.get(f"/v1/data/{name}?format=json").json() == VALUES[1]
