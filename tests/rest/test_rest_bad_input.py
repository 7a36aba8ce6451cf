"""Each kind of bad input gets a problem document that names the cause, and changes nothing."""

import json

import numpy as np
import pytest
import safetensors.numpy
from bodies import (
    GRID,
    in_pieces,
    npy,
    npy_with_header,
    ok,
    problem,
    put,
    safetensors_with_header,
)

from harness import GiB, empty_out, eventually

RAW, FILE, GROUP = GRID.tobytes(), npy(GRID), safetensors.numpy.save({"a": GRID})
PUT_RAW = "PUT /v1/data/x?shape=3,4&dtype=float32"
ZERO = {"op": "zero", "tensor": "x"}


class Chunked(bytes):
    """A body to send with no Content-Length."""


def case(request, body, cause, status=400, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return *request.split(" ", 1), body, headers, status, cause


def create(cause, status=400, **arguments):
    return case("POST /v1/tensors", {"name": "new", "shape": [2]} | arguments, cause, status)


def on_x(verb, cause, status=400, **arguments):
    return case(f"POST /v1/tensors/x:{verb}", arguments, cause, status)


def npy_saying(cause, descr="'<f4'", shape="(3, 4)"):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    return case("PUT /v1/data/x", npy_with_header(text, RAW), cause)


def group_saying(cause, key="a", **fields):
    entry = {"dtype": "F32", "shape": [3, 4], "data_offsets": [0, 48]} | fields
    return case("PUT /v1/groups/g", safetensors_with_header({key: entry}, RAW), cause)


def batch(cause, *steps, after=b"", send=bytes, status=400):
    text = json.dumps({"operations": steps}).encode()
    length = str(len(text))
    return case("POST /v1/batch", send(text + after), cause, status, tensorwell_json_length=length)


def attaching(**place):
    attached = {"dtype": "float32", "shape": [3, 4], "start": 0} | place
    return {"op": "copy", "tensor": "x", "source": {"attached": attached}}


CASES = {
    # Arguments.
    "no shape": case("POST /v1/tensors", {}, "needs shape"),
    "a boolean size": create("True is not an integer", shape=[True]),
    "a fraction as a size": create("2.5 is not an integer", shape=[2.5]),
    "NaN as a size": create("nan is not an integer", shape=[float("nan")]),
    "text as a size": create("'2' is not an integer", shape=["2"]),
    "null as a size": create("None is not an integer", shape=[None]),
    "a negative size": create("negative", shape=[-1]),
    "a size past 64 bits": create("overflows", shape=[1 << 70]),
    "an unknown field": create("'size'", size=3),
    "an unknown dtype": create("unknown dtype 'float33'", dtype="float33"),
    "a dtype that is a number": create("dtype", dtype=32),
    **{
        f"the ambiguous {dtype}": create("ambiguous", dtype=dtype)
        for dtype in ["i8", "U8", "f8", "f16"]
    },
    "an unknown device": create("cuda", device="cuda"),
    "text as a flag": create("neither true nor false", deterministic="yes"),
    "a negative ttl": create("ttl", ttl=-1),
    "an endless ttl": create("ttl", ttl="inf"),
    "a value that the dtype cannot hold": on_x("fill", "overflows float32", value=1e300),
    "a list as a value": on_x("fill", "single number", value=[1]),
    "ragged data": on_x("copy", "equal length", source=[[1], [1, 2]]),
    "text in data": on_x("copy", "'one'", source=[1, "one", 3, 4]),
    "data of another shape": on_x("copy", "(2,)", source=[1, 2]),
    "a reshape to another size": on_x("reshape", "12", shape=[5]),
    "a view outside the storage": on_x("as_strided", "48", shape=[13], strides=[1]),
    "a dimension out of range": on_x("select", "range", dim=2, index=0),
    "another tensor in the body": on_x("zero", "the path names the tensor", tensor="g/a"),
    "a result outside a batch": on_x("copy", "same batch", source={"result": 0}),
    "an unknown kind of operand": on_x("copy", "does not describe a tensor", source={"file": "x"}),
    "half a handle": on_x("copy", "whole metadata", source={"handle": {"name": "x"}}),
    # Names.
    "a taken name": create("'x'", 409, name="x"),
    "an empty name": create("empty", name=""),
    "a name that climbs": create("'..'", name="../x"),
    "a name that is a number": create("must be a string", name=7),
    "a name with a NUL": create("not printable", name="a\0b"),
    "a name with a lone surrogate": create("not printable", name="a\ud800"),
    "a field with a lone surrogate": create("takes no", **{"\ud800": 1}),
    "a dtype with a lone surrogate": create("unknown dtype", dtype="\ud800"),
    "a name that ends in a newline": case("DELETE /v1/tensors/x%0A", None, "not printable"),
    "a name that ends in a slash": case("DELETE /v1/tensors/x/", None, "empty"),
    "a path that is not UTF-8": case("PUT /v1/data/%FF", FILE, "not UTF-8"),
    "a query that is not UTF-8": case("GET /v1/tensors?prefix=%C3", None, "not UTF-8"),
    "a missing tensor": case("POST /v1/tensors/y:zero", None, "'y'", 404),
    "a missing group": case("GET /v1/groups/h", None, "'h'", 404),
    "a write to a member": case("POST /v1/tensors/g/a:zero", None, "group", 409),
    "a put over a member": case("PUT /v1/data/g/a", FILE, "group", 409),
    "a group over a tensor": case("PUT /v1/groups/x", GROUP, "'x'", 409),
    # Routes and queries.
    "an unknown route": case("GET /v2/tensors", None, "no route", 404),
    "an unknown verb": case("POST /v1/tensors/x:fill_", None, "known: ", 404),
    "an unknown factory": case("POST /v1/tensors:fill", None, "known: ", 404),
    "arguments in the query": case("POST /v1/tensors/x:zero?index=0", None, "JSON body"),
    "a condition in the query": case("DELETE /v1/tensors/x?if_version=1", None, "If-Match"),
    "an unknown parameter": case("PATCH /v1/data/x?slice=0", FILE, "slice"),
    "a repeated parameter": case("PATCH /v1/data/x?index=0&index=1", npy(GRID[0]), "twice"),
    "an unknown format": case("GET /v1/data/x?format=pickle", None, "format"),
    "a format without the dtype": case("GET /v1/data/bf16?format=npy", None, "bfloat16"),
    "a read of a meta tensor": case("GET /v1/data/meta", None, "no data"),
    "code as an index": case("GET /v1/data/x?index=__import__('os')", None, "as an index"),
    "an index out of range": case("GET /v1/data/x?index=3", None, "range"),
    "too many indices": case("GET /v1/data/x?index=0,0,0", None, "too many"),
    "a negative step": case("GET /v1/data/x?index=::-1", None, "step"),
    "a page of nothing": case("GET /v1/tensors?limit=0", None, "limit"),
    "NaN as a timeout": case("GET /v1/wait/x?timeout=nan", None, "timeout"),
    "a negative version": case("GET /v1/wait/x?newer_than=-1", None, "newer_than"),
    # JSON.
    "JSON that is cut short": case("POST /v1/tensors", b'{"shape": [2', "not valid JSON"),
    "JSON that is a list": case("POST /v1/tensors", b"[2, 3]", "JSON object"),
    "JSON that is not UTF-8": case("POST /v1/tensors", b'{"name": "\xe9"}', "utf-8"),
    "a key twice": case("POST /v1/tensors", b'{"shape": [1], "shape": [2]}', "duplicate key"),
    "a form": case("POST /v1/tensors", b"shape=2&name=new", "not valid JSON"),
    # Headers.
    "no token": case("DELETE /v1/tensors/x", None, "token", 401, authorization=""),
    "a wrong token": case("DELETE /v1/tensors/x", None, "token", 401, authorization="Bearer no"),
    "Content-Range": case(PUT_RAW, RAW, "Content-Range", content_range="bytes 0-47/96"),
    "Content-Encoding": case(PUT_RAW, RAW, "Content-Encoding", content_encoding="gzip"),
    "a multipart form": case(PUT_RAW, RAW, "not a form", content_type="multipart/form-data"),
    "If-Match that is no version": case(PUT_RAW, RAW, "If-Match", if_match='"abc"'),
    "If-None-Match with a version": case(PUT_RAW, RAW, "If-None-Match", if_none_match='"1"'),
    "two conditions": case("POST /v1/tensors/x:zero", {"if_version": 1}, "differ", if_match="2"),
    "an empty idempotency key": case(PUT_RAW, RAW, "Idempotency-Key", idempotency_key=""),
    # Raw bodies.
    "raw bytes that are not described": case("PUT /v1/data/x", RAW, "?shape="),
    "a shape without a dtype": case("PUT /v1/data/x?shape=3,4", RAW, "?dtype="),
    "a fraction in ?shape": case("PUT /v1/data/x?shape=1.5,8&dtype=float32", RAW, "integers"),
    "a negative ?shape": case("PUT /v1/data/x?shape=-1&dtype=float32", RAW, "negative"),
    "no body": case(PUT_RAW, None, "takes 48 bytes, and the body has 0"),
    "a short body": case(PUT_RAW, RAW[1:], "takes 48 bytes, and the body has 47"),
    "a long body": case(PUT_RAW, RAW + b"\n", "takes 48 bytes, and the body has 49"),
    "a short chunked body": case(PUT_RAW, Chunked(RAW[1:]), "the body has 47"),
    "a long chunked body": case(PUT_RAW, Chunked(RAW + b"\n"), "the body has more"),
    "a body for no elements": case("PUT /v1/data/x?shape=0&dtype=int8", Chunked(RAW), "has more"),
    "a body that is not its region": case("PATCH /v1/data/x?index=:2", FILE, "(2, 4)"),
    "a short chunked region": case("PATCH /v1/data/x", Chunked(npy(-GRID)[:-1]), "has 47"),
    "rows of another width": case("POST /v1/data/x", npy(GRID.T), "(4, 3)"),
    "long chunked rows": case("POST /v1/data/x", Chunked(FILE + b"\0"), "has more"),
    # Files.
    "a cut .npy header": case("PUT /v1/data/x", FILE[:50], "cut short"),
    "an .npy header that claims more": npy_saying("takes 64 bytes", shape="(4, 4)"),
    "an .npy header that claims a petabyte": npy_saying("body has 48", shape=f"({1 << 48},)"),
    "a boolean in an .npy shape": npy_saying("integers", shape="(True, 12)"),
    "code in an .npy header": npy_saying("literal", shape="exit()"),
    "pickled objects": case("PUT /v1/data/x", npy(np.array([{}])), "never loaded"),
    "an .npy as a group": case("PUT /v1/groups/g", FILE, "safetensors header"),
    "a cut group": case("PUT /v1/groups/g", GROUP[:-1], "has 47"),
    "a cut chunked group": case("PUT /v1/groups/g", Chunked(GROUP[:-1]), "has 47"),
    "a long chunked group": case("PUT /v1/groups/g", Chunked(GROUP + b"\0"), "has more"),
    "bytes after an empty group": case(
        "PUT /v1/groups/g", Chunked(safetensors_with_header({}, RAW)), "has more"
    ),
    "offsets that are not the shape": group_saying("data_offsets", data_offsets=[0, 40]),
    "a hole before a member": group_saying("hole", data_offsets=[8, 56]),
    "an unknown safetensors dtype": group_saying("'F33'", dtype="F33"),
    "a member that climbs": group_saying("'..'", key="../x"),
    # Batches.
    "a batch without steps": case("POST /v1/batch", {}, "operations"),
    "an unknown field in a batch": case("POST /v1/batch", {"operations": [ZERO], "z": 1}, "'z'"),
    "If-Match on a batch": case("POST /v1/batch", {"operations": [ZERO]}, "If-Match", if_match="1"),
    "a step that is no object": batch("JSON object", "zero"),
    "an unknown op": batch("unknown op", {"op": "eval"}),
    "a result that comes later": batch("earlier", {"op": "zero", "tensor": {"result": 0}}),
    "bytes after a batch": batch("takes 0 bytes", ZERO, after=b"\0"),
    "bytes after a chunked batch": batch("has more", ZERO, after=b"\0", send=Chunked),
    "too few attached bytes": batch("has 47", ZERO, attaching(), after=RAW[1:]),
    "too many attached bytes": batch("has 96", ZERO, attaching(), after=RAW * 2),
    "too many, chunked": batch("has more", attaching(), after=bytes(49), send=Chunked),
    "attached bytes before the start": batch("negative", ZERO, attaching(start=-1), after=RAW),
    "a JSON length that is no number": case(
        "POST /v1/batch", {"operations": [ZERO]}, "number of bytes", tensorwell_json_length="-1"
    ),
    "a JSON length past the body": case(
        "POST /v1/batch", {"operations": [ZERO]}, "cut short", tensorwell_json_length="999"
    ),
}


@pytest.fixture(scope="module")
def stocked(server):
    with server.http() as http, server.connect() as keeper:
        put(http, "x", GRID)
        ok(http.put("/v1/groups/g", content=GROUP))
        keeper.ones(2, dtype="bfloat16", name="bf16")
        keeper.ones(2, device="meta", name="meta")
        yield http
        empty_out(keeper)


@pytest.fixture
def http(stocked):
    def state():
        used = stocked.get("/v1/usage").json()["used"]
        return used, stocked.get("/v1/tensors").json(), stocked.get("/v1/data/x").content

    before = state()
    yield stocked
    eventually(lambda: state() == before)


@pytest.mark.parametrize("name", CASES)
def test_refused(http, name):
    method, path, body, headers, status, cause = CASES[name]
    if isinstance(body, dict):
        body = json.dumps(body)
    elif isinstance(body, Chunked):
        body = in_pieces(body)
    problem(http.request(method, path, content=body, headers=headers), status, cause)


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("tensors", {"shape": [GiB]}),
        ("tensors/x:resize", {"shape": [GiB]}),
        ("tensors/x:reserve", {"nbytes": 4 * GiB}),
        ("batch", {"operations": [{"op": "zeros", "shape": [GiB]}]}),
    ],
    ids=["create", "resize", "reserve", "batch"],
)
def test_too_large_a_tensor_is_told_the_bytes_asked_for_and_free(http, path, arguments):
    refusal = problem(http.post(f"/v1/{path}", json=arguments), 507, "--capacity")
    assert 4 * GiB - 4096 <= refusal["requested"] <= 4 * GiB
    assert refusal["free"] == http.get("/v1/usage").json()["free"]
