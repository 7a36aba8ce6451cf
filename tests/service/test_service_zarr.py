"""The Zarr routes, by plain HTTP. test_service_zarr_clients.py has other people's clients."""

import itertools
import math
import zlib

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import tensorwell as tw
from harness import MiB
from tensorwell_core import dtypes
from tensorwell_service.settings import Settings
from tensorwell_service.zarr import metadata, seals
from tensorwell_service.zarr.chunks import growing_shape

VIEWER = "https://viewer.example"


@pytest.fixture
def client(guarded):
    with guarded.http() as http:
        yield http


def decoded(body, codecs):
    for codec in reversed(codecs[1:]):
        if codec["name"] == "crc32c":
            body, checksum = body[:-4], int.from_bytes(body[-4:], "little")
            if google_crc32c.value(body) != checksum:
                raise ValueError("wrong checksum")
        else:
            body = (stream := zlib.decompressobj(31)).decompress(body)
            if stream.unused_data or not stream.eof:
                raise ValueError("not one gzip stream")
    return body


def read(client, address):
    """As the specification says."""
    node = client.get(f"{address}/zarr.json").json()
    shape, chunk = node["shape"], node["chunk_grid"]["configuration"]["chunk_shape"]
    counts = [-(-size // extent) for size, extent in zip(shape, chunk, strict=True)]
    whole = np.empty(np.multiply(counts, chunk).astype(int), node["data_type"])
    for position in itertools.product(*map(range, counts)):
        body = client.get("/".join([address, "c", *map(str, position)])).raise_for_status().content
        region = [slice(at * n, (at + 1) * n) for at, n in zip(position, chunk, strict=True)]
        whole[tuple(region)] = np.frombuffer(decoded(body, node["codecs"]), whole.dtype).reshape(
            chunk
        )
    return whole[tuple(map(slice, shape))]


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (7, 301), (3, 33, 65), (300_001,)], ids=str)
def test_the_chunks_make_up_the_tensor(owner, client, shape):
    data = np.arange(math.prod(shape), dtype="int32").reshape(shape)
    x = owner.put("a/c/1", data)
    owner.link("zarr.json", x.permute(*reversed(range(x.ndim))) if shape else x)
    np.testing.assert_array_equal(read(client, "/zarr/a/c/1"), data)
    np.testing.assert_array_equal(read(client, f"/zarr-at/{x.version}/a/c/1"), data)
    np.testing.assert_array_equal(read(client, "/zarr/zarr.json"), data.T)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 5000), max_size=3), st.integers(0, 10**6))
def test_live_chunks_are_cut_alike_whatever_the_rows_and_stay_small(row, rows):
    empty, grown = (growing_shape((count, *row), 4) for count in (0, rows))
    assert empty == grown
    assert 0 < 4 * math.prod(grown) < 2 * MiB


@pytest.mark.parametrize("rank", [0, 1, 2, 4])
def test_no_two_chunks_of_one_rank_and_length_have_one_seal(rank):
    others = ["M8[s]", "M8[10s]", "m8[s]", "U1", "U2", "U3"]
    kinds = [*dtypes.BUILT_IN, *(dtypes.of_numpy(np.dtype(name)) for name in others)]
    chunks = list(itertools.product([1, 2, 3, 4, 6], repeat=rank))
    told = {
        (dtype.itemsize * math.prod(chunk), seals.of_chunk(dtype, chunk))
        for dtype, chunk in itertools.product(kinds, chunks)
    }
    assert len(told) == len(kinds) * len(chunks)


def test_only_its_own_codecs_open_a_seal():
    for made, expected in itertools.product(itertools.product(range(3), repeat=2), repeat=2):
        body, codecs = seals.sealed(b"data", made), ["bytes", *seals.codecs(expected)]
        if made == expected:
            assert decoded(body, codecs) == b"data"
        else:
            with pytest.raises(ValueError, match="checksum|gzip"):
                decoded(body, codecs)


def test_one_version_has_plain_chunks(owner, client):
    x = owner.put("x", np.arange(6).reshape(2, 3))
    assert client.get(f"/zarr-at/{x.version}/x/c/0/0").content == x.tobytes()


def test_appends_leave_the_chunks_of_the_known_rows_where_they_are(owner, client):
    log = owner.put("log", np.arange(6).reshape(2, 3))
    node = client.get("/zarr/log/zarr.json").json()
    first = decoded(client.get("/zarr/log/c/0/0").content, node["codecs"])
    log.append_(np.ones((100_000, 3), int))
    assert client.get("/zarr/log/zarr.json").json()["chunk_grid"] == node["chunk_grid"]
    again = decoded(client.get("/zarr/log/c/0/0").content, node["codecs"])
    assert (len(again), again[:48]) == (len(first), first[:48])


@pytest.mark.parametrize(
    ("dims", "key", "shape", "names"),
    [
        ({"rain": ["time", "x"]}, "rain", (2, 3), ["time", "x"]),
        (["time", "x"], "rain", (2, 3), ["time", "x"]),
        (["time", "x"], "x", (3,), ["x"]),
        (["time", "x"], "other", (3,), ["dim_0_3"]),
        ([1, 2], "rain", (2, 3), ["dim_0_2", "dim_1_3"]),
    ],
)
def test_a_groups_dims_name_those_of_its_members(owner, dims, key, shape, names):
    given = metadata.dims_of_member({"dims": dims}, key, len(shape))
    described = metadata.of_array(owner.zeros(shape)._handle, shape, {}, given)
    assert described["dimension_names"] == names


def test_what_has_gone_or_changed_is_410_and_never_404(owner, client):
    x = owner.zeros(MiB, name="x")
    at = f"/zarr-at/{x.version}/x"

    def statuses(*paths):
        return [client.get(path).status_code for path in paths]

    assert statuses(f"{at}/c/3", "/zarr/x/c/3") == [200] * 2
    assert statuses(f"{at}/c/4", "/zarr/x/c/16", "/zarr/x/c/0/0") == [410] * 3
    x.resize_(2)
    assert statuses(f"{at}/c/0", f"{at}/zarr.json", "/zarr/x/c/3") == [410] * 3
    owner.delete("x")
    assert statuses("/zarr/x/c/0", f"{at}/c/0", f"{at}/zarr.json") == [410] * 3
    owner.put_group("x", {"a": [1]})
    assert statuses("/zarr/x/c/0") == [410]
    assert statuses("/zarr/y/zarr.json", "/zarr/x/.zarray", f"{at}/.zgroup") == [404] * 3
    assert statuses("/zarr-at/x/zarr.json", "/zarr/x//zarr.json") == [400] * 2


def test_a_prefix_lists_all_below_it_and_names_what_it_leaves_out(owner, client):
    group = owner.put_group("run/model", {"layer/w": np.ones(2), "b": np.ones(1)})
    for name in ("run/x", "run/x/below", "runs"):
        owner.zeros(1, name=name)
    owner.zeros(1, name="run/half", dtype="bfloat16")
    owner.empty(1, name="run/meta", device="meta")

    def nodes(address):
        below = client.get(f"{address}/zarr.json").json()["consolidated_metadata"]["metadata"]
        return {path: node["node_type"] for path, node in below.items()}

    members = {"b": "array", "layer": "group", "layer/w": "array"}
    assert nodes(f"/zarr-at/{group.version}/run/model") == members
    inner = {f"model/{path}": kind for path, kind in members.items()}
    assert nodes("/zarr/run") == {"model": "group", "x": "array", **inner}
    assert "runs" in nodes("/zarr")
    omitted = client.get("/zarr/run/zarr.json").json()["attributes"]["tensorwell_omitted"]
    assert omitted == ["half", "meta", "x/below"]
    assert "no data" in client.get("/zarr/run/meta/zarr.json").json()["detail"]
    assert client.get(f"/zarr-at/{group.version}/run/zarr.json").status_code == 410


def test_what_is_not_an_array_is_left_out_of_groups_and_says_where_it_is(owner, client):
    owner.table("run/jobs", {"n": "int64"}, rows=4)
    owner.put_state("run/state", {"w": np.ones(2), "step": 7, "lines": tw.records(["a", "b"])})
    owner.put("run/bytes", np.array([b"ab"]))
    owner.put("run/pairs", np.zeros(2, "i4,f4"))
    root = client.get("/zarr/run/zarr.json").json()
    assert list(root["consolidated_metadata"]["metadata"]) == ["state", "state/w"]
    omitted = ["bytes", "jobs", "pairs", "state/lines", "state/~state"]
    assert root["attributes"]["tensorwell_omitted"] == omitted
    routes = {"jobs": "tables", "state/lines": "records", "bytes": "data", "pairs": "data"}
    for name, route in routes.items():
        refusal = client.get(f"/zarr/run/{name}/zarr.json")
        assert refusal.status_code == 400
        assert f"/v1/{route}" in refusal.json()["detail"]
    assert client.get("/zarr/run/jobs/c/0").status_code == 410


def test_a_token_of_a_prefix_reads_what_is_under_it_and_no_more(owner, client, scoped):
    owner.zeros(1, name="org", attrs={"secret": 1})
    owner.zeros(1, name="org/other/x")
    owner.ones(2, name="org/team/run/x")
    owner.put_group("org/team/model", {"w": np.ones(3)})
    client.headers["authorization"] = f"Bearer {scoped('org/team/')}"
    for above in ("", "/org", "/org/team", "/org/team/run"):
        answer = client.get(f"/zarr{above}/zarr.json").raise_for_status()
        assert any(
            path.endswith("x") for path in answer.json()["consolidated_metadata"]["metadata"]
        )
        assert "other" not in answer.text
        assert "secret" not in answer.text
    assert read(client, "/zarr/org/team/model/w").tolist() == [1, 1, 1]
    for key in ("other/zarr.json", "other/x/zarr.json", "other/x/c/0", "c/0"):
        assert client.get(f"/zarr/org/{key}").status_code == 403


def test_it_needs_a_token_cannot_write_and_has_no_cors_by_default(owner, client):
    owner.zeros(1, name="x")
    assert client.get("/zarr/x/c/0", headers={"authorization": ""}).status_code == 401
    assert client.put("/zarr/x/c/0", content=b"1234").status_code == 405
    response = client.get("/zarr/x/c/0", headers={"origin": VIEWER})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("flags", [(), ("--no-auth",)], ids=["token", "no-auth"])
def test_only_listed_origins_may_read_and_only_zarr(serve, flags):
    server = serve("--cors-origins", "HTTPS://Viewer.example:443/, http://localhost:3000", *flags)

    def ask(method, path, origin, **more):
        response = http.request(method, path, headers={"origin": origin, **more})
        return response.status_code, response.headers.get("access-control-allow-origin")

    preflight = {
        "authorization": "",
        "access-control-request-method": "GET",
        "access-control-request-headers": "authorization",
    }
    with server.http() as http:
        assert ask("OPTIONS", "/zarr/zarr.json", VIEWER, **preflight) == (200, VIEWER)
        assert ask("GET", "/zarr/zarr.json", VIEWER) == (200, VIEWER)
        assert ask("GET", "/zarr/x/c/0", VIEWER) == (410, VIEWER)
        assert ask("GET", "/zarr/zarr.json", VIEWER, authorization="")[0] == (200 if flags else 401)
        refused = (403 if flags else 200, None)
        assert ask("GET", "/zarr/zarr.json", "https://other.example") == refused
        assert ask("GET", "/v1/usage", VIEWER) == refused


@pytest.mark.parametrize("text", ["*", "viewer.example", f"{VIEWER}/app", "null"])
def test_an_origin_is_a_scheme_and_a_host(text):
    with pytest.raises(ValidationError, match="https://host"):
        Settings(cors_origins=text)
