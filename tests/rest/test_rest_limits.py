"""Input past a limit is refused at once: before its body comes, and without much memory."""

import json
import re
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
from bodies import GRID, get, in_pieces, ok, problem, put

from harness import GiB, MiB, Server, shared_folder
from tensorwell_core import limits


@pytest.fixture(scope="module")
def own_server():
    """Its peak memory must be its own."""
    with shared_folder() as folder, Server(folder, "--capacity", "256MiB") as server:
        with server.http() as http:
            put(http, "x", GRID)
            for name, shape in {"vast": [1 << 50, 3, 4], "wide": [1 << 20, 3, 4]}.items():
                ok(http.post("/v1/tensors/x:expand", json={"shape": shape, "name": name}), 201)
            ok(http.post("/v1/tensors", json={"shape": [1 << 40, 0], "name": "hollow"}), 201)
        yield server


@pytest.fixture(scope="module")
def client(own_server):
    with own_server.http() as http:
        yield http


@pytest.fixture
def http(own_server, client):
    """Fails a test that raises the server's peak memory by much."""
    process = Path(f"/proc/{own_server.process.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024

    (process / "clear_refs").write_text("5")  # this resets the peak
    before = peak()
    yield client
    assert peak() - before < 128 * MiB


def nested(depth):
    return "[" * depth + "1" + "]" * depth


def steps(count, **step):
    return {"operations": [step] * count}


JSON_CASES = {
    "rank": ("tensors", lambda: {"shape": [1] * 65}, 400, "64 dimensions"),
    "elements": ("tensors/x:expand", lambda: {"shape": [1 << 55, 3, 4]}, 400, "2**56"),
    "a name's bytes": ("tensors", lambda: {"shape": [], "name": "é" * 257}, 400, "512 bytes"),
    "a name of a megabyte": ("tensors", lambda: {"shape": [], "name": "n" * MiB}, 400, "512"),
    "digits": ("tensors", lambda: f'{{"shape": [{"9" * MiB}]}}', 400, "digits"),
    "nesting": ("tensors:tensor", lambda: f'{{"data": {nested(100)}}}', 400, "nested too deeply"),
    "endless nesting": ("batch", lambda: nested(MiB), 400, "nested too deeply"),
    "values": ("tensors:tensor", lambda: f'{{"data": [{"[]," * (4 * MiB)}1]}}', 400, "values"),
    "a long string among numbers": (
        "tensors:tensor",
        lambda: {"data": ["n" * 10_000] + [0] * 20_000},
        400,
        "number",
    ),
    "steps": ("batch", lambda: steps(10_001, op="usage"), 400, "10000"),
    "listings in a batch": ("batch", lambda: steps(17, op="list"), 400, "16 list"),
    "an index": ("read", lambda: {"tensor": "x", "index": f"[{'0,' * MiB}0]"}, 400, "1048576"),
    "indices that multiply": (
        "read",
        lambda: {"tensor": "x", "index": f"{[0] * 50_000}(50000,1),{[0] * 50_000}"},
        507,
        "capacity",
    ),
    "a batch's read": (
        "batch",
        lambda: steps(1, op="read", tensor="vast", index=":2000000"),
        400,
        "one by one",
    ),
    "a read of a zero-stride view": ("read", lambda: {"tensor": "vast"}, 507, "capacity"),
    "its digest": ("tensors/vast:digest", dict, 507, "capacity"),
    "its statistics": ("tensors/vast:stats", dict, 507, "capacity"),
    "its copy": ("tensors/vast:clone", dict, 507, "capacity"),
    "a permutation": ("tensors:randperm", lambda: {"n": 1 << 40}, 507, "capacity"),
    "a sequence": ("tensors:arange", lambda: {"end": 1e15}, 507, "capacity"),
}


@pytest.mark.parametrize("name", JSON_CASES)
def test_json_past_a_limit(http, name):
    path, make, status, cause = JSON_CASES[name]
    body = make()
    text = body if isinstance(body, str) else json.dumps(body)
    problem(http.post(f"/v1/{path}", content=text), status, cause)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("tensors?limit=10001", "10000"),
        ("wait/x?timeout=3601", "3600"),
        ("data/wide?format=json", "1048576"),
        ("data/hollow?format=json", "1048576"),
    ],
    ids=["a page", "a wait", "a JSON answer", "a JSON answer of empty lists"],
)
def test_a_query_past_a_limit(http, path, cause):
    problem(http.get(f"/v1/{path}"), 400, cause)


def test_chunked_json_past_its_limit(http):
    body = in_pieces(b" " * (limits.MAX_JSON_BYTES + 1), MiB)
    problem(http.post("/v1/tensors", content=body), 400, "JSON is limited")


@pytest.mark.usefixtures("http")
@pytest.mark.parametrize(
    ("target", "start", "status", "cause"),
    [
        ("POST /v1/tensors", b"", 400, "JSON is limited"),
        ("PUT /v1/data/y?shape=2&dtype=int8", b"", 400, "takes 2 bytes"),
        (f"PUT /v1/data/y?shape={GiB}&dtype=int8", b"", 507, "capacity"),
        (f"POST /v1/data/x?shape={GiB // 16},4&dtype=float32", b"", 507, "capacity"),
        (f"POST /v1/data/missing?shape={GiB}&dtype=int8", b"", 404, "'missing'"),
        ("PUT /v1/data/y", b"\x93NUMPY\2\0\xff\xff\xff\xff", 400, "limit of 65536"),
        ("PUT /v1/groups/g", (GiB // 2).to_bytes(8, "little"), 400, "limit of 100000000"),
    ],
    ids=["JSON", "length", "put", "append", "no tensor", ".npy header", "safetensors header"],
)
def test_a_gigabyte_is_refused_before_it_is_sent(own_server, target, start, status, cause):
    connection = HTTPConnection("127.0.0.1", own_server.port, timeout=20)
    try:
        headers = {"authorization": f"Bearer {own_server.token}", "content-length": GiB}
        connection.request(*target.split(), start, headers)
        answer = connection.getresponse()
        response = httpx.Response(answer.status, headers=answer.getheaders(), content=answer.read())
    finally:
        connection.close()
    problem(response, status, cause)


def test_input_at_the_limits_works(http):
    name = "é" * 256
    data = json.loads(nested(limits.MAX_RANK))
    step = {"op": "tensor", "data": data, "name": name}
    ok(http.post("/v1/batch", json={"operations": [step]}))
    assert get(http, name).tolist() == data
    views = steps(limits.MAX_BATCH_OPERATIONS, op="t", tensor="x")
    assert len(ok(http.post("/v1/batch", json=views)).json()["results"]) == 10_000
    ok(http.get(f"/v1/tensors?limit={limits.MAX_PAGE_LENGTH}"))
