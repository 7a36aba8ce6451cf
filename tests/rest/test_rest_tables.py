"""Tables from a plain HTTP client."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

SPEC = {"fields": {"obs": ["float64", [2]], "n": "uint8"}, "rows": 3, "when_full": "wait"}
TABLE = "/v1/tables/a/t"
MEBIBYTE = {"x": np.zeros((1, 1 << 20), np.uint8)}


@pytest.fixture
def call(http):
    def post(verb, status=200, key=None, **arguments):
        headers = {"idempotency-key": key} if key else {}
        answer = http.post(f"{TABLE}:{verb}", json=arguments, headers=headers)
        assert answer.status_code == status, answer.text
        return answer.json()

    assert http.put(TABLE, json=SPEC).status_code == 200
    return post


def test_a_table_is_made_described_listed_and_deleted(http, call):
    assert http.put(TABLE, json=SPEC).status_code == 200
    assert http.put(TABLE, json=SPEC | {"rows": 4}).status_code == 409
    call("add", row={"obs": [0, 0], "n": 0})
    call("create_reader", reader="r")
    described = http.get(TABLE).json()
    assert described["fields"] == {"obs": ["float64", [2]], "n": ["uint8", []]}
    assert (described["rows"], described["length"], described["next_id"]) == (3, 1, 1)
    assert described["readers"] == {"r": {"position": 0, "ready": 1, "taken": 0}}
    assert [item["name"] for item in http.get("/v1/tables?prefix=a/").json()["items"]] == ["a/t"]
    assert http.get("/v1/tensors/a/t/data").is_client_error
    assert http.delete(TABLE).status_code == 204
    assert http.get(TABLE).status_code == http.delete(TABLE).status_code == 404


def test_rows_as_json(call):
    assert call("add", row={"obs": [0.1, "nan"], "n": 255}, priority=0) == {"id": 0}
    assert call("extend", columns={"obs": [[1, 2], [3, 4]], "n": [1, 2]}) == {"id": 1}
    assert call("read", ids=[0]) == {"ids": [0], "columns": {"obs": [[0.1, "nan"]], "n": [255]}}
    assert call("latest", n=2)["columns"]["n"] == [1, 2]
    call("set_priorities", ids=[1], values=0)
    assert call("sample", n=2, prioritized=True, seed=1) == {
        "ids": [2, 2],
        "probabilities": [1, 1],
        "columns": {"obs": [[3, 4], [3, 4]], "n": [2, 2]},
    }
    assert "no reader" in call("add", 408, row={"obs": [0, 0], "n": 0}, timeout=0)["detail"]


def test_rows_as_safetensors(http, call):
    sent = {"obs": np.eye(2), "n": np.array([5, 6], np.uint8), "__priorities__": np.array([0.0, 2])}
    body = safetensors.numpy.save(sent)
    assert http.post(f"{TABLE}:extend?format=safetensors", content=body).json() == {"id": 0}
    answer = http.post(f"{TABLE}:sample?format=safetensors", json={"n": 1, "prioritized": True})
    found = {key: array.tolist() for key, array in safetensors.numpy.load(answer.content).items()}
    assert found == {"obs": [[0, 1]], "n": [6], "__ids__": [1], "__probabilities__": [1]}
    again = http.post(f"{TABLE}:extend?format=safetensors", content=answer.content)
    assert again.json() == {"id": 2}


def test_mistakes_are_named(http, call):
    call("add", row={"obs": [0, 0], "n": 0})
    for verb, arguments, complaint in (
        ("add", {"row": {"obs": [0, 0], "n": 256}}, "uint8 cannot hold 256"),
        ("add", {"row": {"obs": [0, 0], "n": "a/t"}}, "'n'"),
        ("add", {"row": {"obs": [0, 0], "n": {"result": 0}}}, "'n'"),
        ("add", {"row": [1]}, "mapping"),
        ("extend", {"columns": {"obs": [[0, 0]]}}, "'n' is missing"),
        ("sample", {}, "needs n"),
        ("sample", {"n": 1, "table": "other"}, "the path names the table"),
        ("sample", {"n": 1 << 20}, "format=safetensors"),
        ("read", {"ids": "0"}, "number"),
        ("take", {"reader": "r", "lease": 0}, "lease"),
    ):
        assert complaint in call(verb, 400, **arguments)["detail"]
    assert "set_priorities" in call("pop", 404)["detail"]
    assert "no reader" in call("take", 404, reader="r")["detail"]
    http.post("/v1/tensors", json={"name": "x", "shape": [1]})
    assert http.post("/v1/tables/x:sample", json={"n": 1}).is_client_error
    assert http.delete("/v1/tables/x").is_client_error


def test_a_key_makes_a_call_happen_once(http, call):
    call("create_reader", reader="r")
    for key in "aabb":
        assert call("add", key=key, row={"obs": [0, 0], "n": 0}) == {"id": "ab".index(key)}
    assert call("take", key="c", reader="r") == call("take", key="c", reader="r")
    assert http.get(TABLE).json()["readers"]["r"] == {"position": 1, "ready": 1, "taken": 1}


def test_a_take_waits_and_is_held_until_it_is_finished_given_back_or_its_lease_ends(call):
    call("create_reader", reader="r")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, "take", reader="r", n=2)
        time.sleep(0.05)
        call("add", row={"obs": [0, 0], "n": 7})
    first = waiting.result()
    assert (first["columns"]["n"], first["attempts"], first["missed"]) == ([7], [1], 0)
    call("take", 408, reader="r", timeout=0)
    assert call("give_back", reader="r", take=first["take"]) == {"held": True}
    second = call("take", reader="r")
    assert call("renew", reader="r", take=second["take"], lease=0.001) == {"held": True}
    third = call("take", reader="r")
    assert third["attempts"] == [3]
    assert call("finish", reader="r", take=second["take"]) == {"held": False}
    assert call("finish", reader="r", take=third["take"]) == {"held": True}
    call("take", 408, reader="r", timeout=0)
    call("remove_reader", reader="r")
    call("remove_reader", 404, reader="r")


def test_the_rows_of_a_batch_count_against_what_it_may_read(http):
    http.put(TABLE, json={"fields": {"x": ["uint8", [1 << 20]]}, "rows": 1})
    http.post(f"{TABLE}:extend?format=safetensors", content=safetensors.numpy.save(MEBIBYTE))
    answer = http.post(
        "/v1/batch", json={"operations": [{"op": "sample", "table": "a/t", "n": 65}] * 99}
    )
    assert (answer.status_code, answer.json()["results"]) == (400, [])


def test_an_unknown_key_is_told_what_a_body_takes(http):
    http.put(TABLE, json={"fields": {"number": "int64"}, "rows": 1})
    refused = http.post(f"{TABLE}:add", json={"number": 1})
    assert refused.status_code == 400
    assert refused.json()["detail"] == "add takes no 'number', only timeout, priority, row"
