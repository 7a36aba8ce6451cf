"""State and records, as another language reads them."""

import numpy as np
import pytest
from msgspec import msgpack

import tensorwell as tw
from workflows.values import PLAIN


@pytest.fixture
def store(server, http):
    with server.connect() as store:
        yield store


def test_a_state_names_its_arrays(http, store):
    state = {"a/b": {3: np.arange(2)}, "rest": (b"\xff", np.float32("inf")), "r": tw.records([1])}
    version = store.put_state("run", state).version
    answer = http.get("/v1/state/run")
    assert answer.headers["etag"] == f'"{version}"'
    assert answer.json() == {
        "a/b": {"3": {"tensor": "run/a~2Fb/3", "dtype": "int64", "shape": [2]}},
        "rest": ["/w==", "inf"],
        "r": {"records": "run/r", "length": 1},
    }
    assert http.get("/v1/data/run/a~2Fb/3?format=json").json() == [0, 1]
    assert http.get("/v1/records/run/r").json() == [1]
    packed = msgpack.decode(http.get("/v1/state/run?format=msgpack").content)
    assert packed["a/b"] == {3: msgpack.Ext(16, b"a~2Fb/3")}


def test_an_earlier_version_of_a_state(http, store):
    first = store.put_state("run", {"step": 1}, keep=2).version
    store.put_state("run", {"step": 2})
    answer = http.get("/v1/state/run", params={"version": first})
    assert (answer.json(), answer.headers["etag"]) == ({"step": 1}, f'"{first}"')
    assert http.get("/v1/state/run?version=1").status_code == 404


def test_every_type_has_json(http, store):
    store.put_state("run", {"state": PLAIN, "r": tw.records([PLAIN])})
    state, [record] = (
        http.get("/v1/state/run").json()["state"],
        http.get("/v1/records/run/r").json(),
    )
    assert state["integers"] == record["integers"] == PLAIN["integers"]
    assert record["nested"] == [1, [2, [3], []], {}, {"b": 1, "a": [[0, 2], [1, 3]]}]


def test_records_by_index(http, store):
    values = [{"text": "é" * n, "tokens": np.arange(n)} for n in range(4)]
    store.put_group("data", {"train": tw.records(values)})
    for index, expected in {"1": [1], "-1": [3], "1::2": [1, 3], "[2,0,2]": [2, 0, 2]}.items():
        answer = http.get("/v1/records/data/train", params={"index": index})
        assert answer.json() == [{"text": "é" * n, "tokens": list(range(n))} for n in expected]
        assert answer.headers["tensorwell-shape"] == "4"
    packed = http.get("/v1/records/data/train?index=1&format=msgpack").content
    assert msgpack.decode(packed) == [{"text": "é", "tokens": msgpack.Ext(36, bytes(8))}]
    for index in ("4", "0,0", "[[0]]", "None", "::-1"):
        assert http.get("/v1/records/data/train", params={"index": index}).status_code == 400


def test_what_is_missing_or_too_much_is_refused(http, store):
    large = [np.zeros((1 << 40, 0)), bytes(33 << 20), bytes(33 << 20)]
    store.put_group("data", {"x": [1], "large": tw.records(large)})
    store.put_group("wrong", {"~state": np.frombuffer(b"\x81\xc4\x00\x00", np.uint8)})
    for path, status, detail in [
        ("records/data/x", 404, "no records"),
        ("state/nothing", 404, "nothing"),
        ("state/data", 400, "plain group"),
        ("state/wrong", 400, "cannot be decoded"),
        ("records/data/large?index=0", 400, "elements of arrays"),
        ("records/data/large?index=1", 400, "format=msgpack"),
        ("records/data/large?format=msgpack", 400, "ask for fewer"),
    ]:
        answer = http.get(f"/v1/{path}")
        assert (answer.status_code, detail in answer.json()["detail"]) == (status, True), path
