"""The requests that the Python client of version 0.1 sends, and all that it takes from the answers.

It passes `storage`, the usage and the statistics on as keywords, so those must gain no field.
"""

import json
import uuid

import numpy as np
import pytest
from wires import dial, head

from harness import eventually

METADATA = ["name", "shape", "strides", "offset", "dtype", "itemsize", "nbytes", "state", "version"]
METADATA += ["device", "dynamism", "capacity", "seed", "expires", "file", "role", "bound"]
STORAGE = {"id", "start", "allocated", "frozen", "written"}
USAGE = {"used", "named", "held", "pooled", "free", "capacity", "tensors", "groups", "disk"}
STATS = {"numel", "min", "max", "mean", "unwritten", "nans"}
ROW = np.arange(3, dtype="float32")


class FirstClient:
    def __init__(self, http):
        self.http = http
        hello = http.get("/v1/store").json()
        assert {"id", "directory", "read_only", "lease_seconds"} <= hello.keys()
        http.headers["tensorwell-store"] = hello["id"]

    def batch(self, *steps, data=b"", key=None, release=(), answered=()):
        lease = {"id": "0a1b2c", "release": release, "answered": answered}
        text = json.dumps({"operations": steps, "deterministic": True, "lease": lease}).encode()
        headers = {
            "idempotency-key": key or uuid.uuid4().hex,
            "tensorwell-json-length": str(len(text)),
        }
        response = self.http.post("/v1/batch", content=text + data, headers=headers)
        length = int(response.headers["tensorwell-json-length"])
        return json.loads(response.content[:length]), response.content[length:]

    def run(self, step, **options):
        [result] = self.batch(step, **options)[0]["results"]
        return result

    def read(self, tensor, **index):
        response = self.http.post("/v1/read", content=json.dumps({"tensor": tensor, **index}))
        shape = [int(size) for size in response.headers["tensorwell-shape"].split(",") if size]
        array = np.frombuffer(response.content, response.headers["tensorwell-dtype"])
        return array.reshape(shape).tolist()


def handle(metadata):
    """With the fields that it knows, and no others."""
    assert metadata["storage"].keys() == STORAGE
    return {"handle": {field: metadata[field] for field in [*METADATA, "storage"]} | {"number": 0}}


def attached(start=0):
    return {"attached": {"dtype": "float32", "shape": [3], "start": start}}


@pytest.fixture
def client(server, local):
    with server.http() as http:
        yield FirstClient(http)
        assert http.delete("/v1/leases/0a1b2c").status_code == 204


def test_tensors(client):
    x = client.run({"op": "put", "name": "x", "data": attached()}, data=ROW.tobytes())
    x = client.run({"op": "resize", "tensor": handle(x), "shape": [1, 3]})
    append = {"op": "append", "tensor": handle(x), "source": attached()}
    for _ in range(2):
        x = client.run(append, data=ROW.tobytes(), key="retried")
    assert client.read("x") == client.read(handle(x)) == [[0, 1, 2], [0, 1, 2]]
    assert client.read("x", index="[1],1:") == [[1, 2]]
    assert client.http.get("/v1/wait/x?newer_than=0&timeout=1.0").json()["version"] == x["version"]
    assert client.run({"op": "attach", "tensor": handle(x)})["shape"] == [2, 3]
    assert client.run({"op": "refresh", "tensor": handle(x)})["shape"] == [2, 3]
    assert client.run({"op": "digest", "tensor": handle(x)}).keys() == {"digest"}
    assert client.run({"op": "stats", "tensor": handle(x)}).keys() == STATS
    assert client.run({"op": "usage"}, answered=["retried"]).keys() == USAGE
    page = client.run({"op": "list", "prefix": "", "cursor": "", "limit": 10000, "groups": False})
    assert (list(map(handle, page["items"])), page["cursor"]) == ([handle(x)], None)
    assert client.run({"op": "delete", "name": "x"}) is None
    assert client.run({"op": "find", "name": "x"}) is None


def test_a_batch_with_reads_and_a_failure(client):
    answer, data = client.batch(
        {"op": "arange", "end": 3, "step": 1, "dtype": "float32"},
        {"op": "read", "tensor": {"result": 0}},
        {"op": "read", "tensor": {"result": 0}},
        {"op": "get", "name": "missing"},
    )
    assert (answer["results"][1:], data) == ([attached(), attached(12)], 2 * ROW.tobytes())
    assert answer["type"] == "urn:tensorwell:problem:not-found"


def test_groups(client):
    members = {"a": attached(), "tied": attached()}
    put = {"op": "put_group", "prefix": "g", "members": members, "key": "k", "device": "shm"}
    client.run(put, data=ROW.tobytes())
    group = client.run({"op": "get_group", "prefix": "g"})
    assert (group["role"], group["key"], list(group["members"])) == ("group", "k", list(members))
    assert {"dtype", "itemsize", "shape", "start"} <= group["members"]["a"].keys()
    start = group["members"]["tied"]["start"]
    assert bytes(client.read(handle(group))[start : start + 12]) == ROW.tobytes()
    assert client.run({"op": "delete_group", "prefix": "g"}) is None


def test_holds_by_ticket(client, local):
    x = client.run({"op": "ones", "shape": [3]}, key="first")
    news = {"release": [], "answered": ["first"], "hold": {"first/0": x["storage"]["id"]}}
    assert client.http.put("/v1/leases/0a1b2c", content=json.dumps(news)).status_code == 204
    assert client.read(handle(x)) == [1, 1, 1]
    client.run({"op": "usage"}, release=["first/0"])
    eventually(lambda: local.usage().used == 0)


def test_a_claim_lasts_as_long_as_its_connection(client, server):
    def status():
        with client.http.stream("POST", "/v1/claims/g") as response:
            return response.status_code

    with dial(server) as line:
        line.sendall(head(server, "POST /v1/claims/g", "Content-Length: 0"))
        assert line.recv(12) == b"HTTP/1.1 200"
        assert status() == 409
    eventually(lambda: status() == 200)
