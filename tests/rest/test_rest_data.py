"""/v1/data and /v1/read: formats, regions, ranges and conditions."""

import numpy as np
import pytest
import safetensors.numpy
from bodies import GRID, get, npy, ok, problem, put

from harness import MiB
from tensorwell_core.dtypes import BUILT_IN

LARGE = np.arange(3 * MiB, dtype=np.int32).reshape(-1, 1024)


def test_raw_bytes_come_with_their_description(http):
    version = put(http, "x", GRID)["version"]
    response = ok(http.get("/v1/data/x"))
    assert response.content == GRID.tobytes()
    assert {
        "tensorwell-shape": "3,4",
        "tensorwell-dtype": "float32",
        "etag": f'"{version}"',
        "cache-control": "no-store",
        "accept-ranges": "bytes",
    }.items() <= dict(response.headers).items()


@pytest.mark.parametrize(
    "array", [GRID, LARGE, np.array(7), np.ones((0, 3))], ids=["small", "large", "0-d", "empty"]
)
def test_files_load_in_their_own_libraries(http, array):
    put(http, "x", array)
    np.testing.assert_array_equal(get(http, "x"), array, strict=True)
    loaded = safetensors.numpy.load(ok(http.get("/v1/data/x?format=safetensors")).content)
    np.testing.assert_array_equal(loaded["x"], array, strict=True)


def test_every_dtype_travels_raw(http):
    for dtype in BUILT_IN:
        data = (dtype.fill + bytes(dtype.itemsize)) * 2
        ok(http.put(f"/v1/data/x?shape=2,2&dtype={dtype.name}", content=data))
        response = http.get("/v1/data/x")
        assert (response.headers["tensorwell-dtype"], response.content) == (dtype.name, data)


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("float64", ["nan", "inf", "-inf", 0.1]),
        ("bfloat16", [[1.5], ["nan"]]),
        ("int64", [-(2**63), 2**63 - 1]),
        ("uint64", [2**64 - 1, 0]),
        ("bool", [True, False]),
        ("complex64", [{"real": 1.0, "imag": "-inf"}]),
        ("complex128", {"real": 1.0, "imag": 2.0}),
        ("int8", 5),
    ],
)
def test_json_goes_both_ways_exactly(http, dtype, data):
    ok(http.post("/v1/tensors:tensor", json={"name": "x", "dtype": dtype, "data": data}), 201)
    response = http.get("/v1/data/x?format=json")
    assert (response.headers["content-type"], response.json()) == ("application/json", data)


@pytest.mark.parametrize("shape", [(60_000,), (2, 30_000), (20_000, 3), (1, 3, 20_000)])
def test_large_json(http, shape):
    array = np.arange(60_000).reshape(shape)
    put(http, "x", array)
    assert http.get("/v1/data/x?format=json").json() == array.tolist()


@pytest.mark.parametrize("index", ["1", "0:2,::2", "...,-1", "None,1:", "[2,0,2]", "[0,1],[3,2]"])
def test_an_index_means_what_it_does_in_numpy(http, index):
    put(http, "x", GRID)
    expected = eval(f"GRID[{index}]")
    np.testing.assert_array_equal(get(http, "x", index=index), expected, strict=True)
    assert http.post("/v1/read", json={"tensor": "x", "index": index}).content == expected.tobytes()


def test_an_index_too_long_for_a_url(http):
    put(http, "x", GRID)
    rows = [2, 0] * 50_000
    response = http.post("/v1/read", json={"tensor": "x", "index": str(rows)})
    assert response.content == GRID[rows].tobytes()


@pytest.mark.parametrize("path", ["data/x", "data/x?format=npy", "groups/g", "tensors/x"])
def test_head_gives_the_headers_alone(http, path):
    put(http, "x", LARGE)
    ok(http.put("/v1/groups/g", content=safetensors.numpy.save({"a": LARGE})))
    head, whole = ok(http.head(f"/v1/{path}")), http.get(f"/v1/{path}")
    assert (head.content, head.headers["etag"]) == (b"", whole.headers["etag"])
    assert int(head.headers["content-length"]) == len(whole.content)


def test_put_replaces_and_takes_a_lifetime_and_a_device(http):
    first = put(http, "x", GRID)
    second = ok(http.put("/v1/data/x?ttl=600&device=disk", content=npy(LARGE))).json()
    assert second["version"] > first["version"]
    assert (first["expires"], second["device"]) == (None, "disk")
    assert second["expires"] > 600
    np.testing.assert_array_equal(get(http, "x"), LARGE)


def test_patch_writes_a_region_casting_and_broadcasting(http):
    put(http, "x", GRID)
    ok(http.patch("/v1/data/x?index=0&shape=4&dtype=int8", content=bytes([9, 8, 7, 6])))
    ok(http.patch("/v1/data/x?index=1:,::3", content=npy(np.array([-1.0, -2.0]))))
    assert get(http, "x").tolist() == [[9, 8, 7, 6], [-1, 5, 6, -2], [-1, 9, 10, -2]]


def test_post_appends_one_row_or_many(http):
    put(http, "x", LARGE[:1])
    ok(http.post("/v1/data/x?shape=1024&dtype=int32", content=LARGE[1].tobytes()))
    assert ok(http.post("/v1/data/x", content=npy(LARGE[2:]))).json()["shape"] == [3072, 1024]
    np.testing.assert_array_equal(get(http, "x"), LARGE)


@pytest.mark.parametrize(
    "path",
    [
        "data/x",
        "data/x?format=npy",
        "data/x?format=json&index=:50",
        "data/x?format=safetensors&index=::2,1:",
        "data/x?format=npy&index=:,[5,1,700]",
        "groups/g",
    ],
)
def test_a_range_is_that_part_of_the_whole(http, path):
    put(http, "x", LARGE)
    members = {"a": LARGE, "b": GRID, "c": LARGE + 1}
    ok(http.put("/v1/groups/g", content=safetensors.numpy.save(members)))
    whole = http.get(f"/v1/{path}").content
    size = len(whole)
    for asked, start, stop in [
        ("0-0", 0, 1),
        ("3-200", 3, 201),
        ("131-", 131, size),
        ("-5", size - 5, size),
        (f"{size // 2 + 1}-{size * 2}", size // 2 + 1, size),
        (f"-{size * 2}", 0, size),
    ]:
        response = ok(http.get(f"/v1/{path}", headers={"range": f"bytes={asked}"}), 206)
        assert response.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
        assert response.content == whole[start:stop]


@pytest.mark.parametrize("asked", ["bytes=0-1,4-5", "bytes=5-1", "rows=0-1", "bytes=-"])
def test_other_kinds_of_range_get_the_whole(http, asked):
    put(http, "x", GRID)
    assert ok(http.get("/v1/data/x", headers={"range": asked})).content == GRID.tobytes()


def test_a_range_past_the_end(http):
    put(http, "x", GRID)
    response = http.get("/v1/data/x", headers={"range": "bytes=48-"})
    problem(response, 416, "outside the 48 bytes")
    assert response.headers["content-range"] == "bytes */48"


def test_a_range_at_the_end_of_a_huge_view_skips_the_rest(serve):
    with serve("--capacity", "4PiB").http() as http:
        put(http, "row", GRID[1])
        ok(http.post("/v1/tensors/row:expand", json={"shape": [1 << 46, 4], "name": "x"}), 201)
        assert (
            http.get("/v1/data/x", headers={"range": "bytes=-6"}).content == GRID.tobytes()[26:32]
        )


def test_conditions_on_reads(http):
    old = f'"{put(http, "x", GRID + 1)["version"]}"'
    now = f'"{put(http, "x", GRID)["version"]}"'
    for headers, status in [
        ({"if-none-match": now}, 304),
        ({"if-none-match": f"{old}, W/{now}"}, 304),
        ({"if-none-match": old}, 200),
        ({"if-match": now}, 200),
        ({"if-match": old}, 412),
        ({"if-range": now, "range": "bytes=4-"}, 206),
        ({"if-range": old, "range": "bytes=4-"}, 200),
    ]:
        assert http.get("/v1/data/x", headers=headers).status_code == status, headers
    ok(http.post("/v1/tensors/x:zero"))  # none of them still holds the tensor's lock


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "data/x", npy(GRID[0])),
        ("PATCH", "data/x?index=1", npy(GRID[0])),
        ("POST", "data/x", npy(GRID[0])),
        ("POST", "tensors/x:fill", b'{"value": 1}'),
        ("DELETE", "tensors/x", b""),
    ],
    ids=["put", "patch", "append", "fill", "delete"],
)
@pytest.mark.parametrize(
    "lines", [['"{}"'], [f'"1", "{{}}",, "{10**17}"'], ['"{}"', '"1"']], ids=str
)
def test_if_match_guards_every_write(http, method, path, body, lines):
    def write(version):
        headers = [("if-match", line.format(version)) for line in lines]
        return http.request(method, f"/v1/{path}", content=body, headers=headers)

    old = put(http, "x", GRID)["version"]
    now = http.post("/v1/tensors/x:touch").json()["version"]
    problem(write(old), 412, "version")
    np.testing.assert_array_equal(get(http, "x"), GRID)
    assert write(now).is_success


def test_if_match_with_several_versions_of_a_group(http):
    def any_of(answer):
        return {"if-match": f'{answer.headers["etag"]}, "{10**17}"'}

    file = safetensors.numpy.save({"a": GRID})
    first = http.put("/v1/groups/g", content=file)
    second = http.put("/v1/groups/g", content=file, headers=any_of(first))
    problem(http.delete("/v1/groups/g", headers=any_of(first)), 412, "version")
    ok(http.delete("/v1/groups/g", headers=any_of(second)), 204)


def test_if_none_match_creates_only(http):
    ok(http.put("/v1/data/x", content=npy(GRID), headers={"if-none-match": "*"}))
    again = http.put("/v1/data/x", content=npy(GRID + 1), headers={"if-none-match": "*"})
    problem(again, 412, "'x'")
    np.testing.assert_array_equal(get(http, "x"), GRID)


def test_an_idempotency_key_applies_a_write_once(http):
    put(http, "x", GRID)
    put(http, "y", GRID)
    headers = {"idempotency-key": "rows-for-x-and-y"}
    appends = [http.post(f"/v1/data/{name}", content=npy(GRID), headers=headers) for name in "xyx"]
    assert [response.json()["shape"] for response in appends] == [[6, 4]] * 3
    assert appends[0].json() == appends[2].json()
    made = [http.post("/v1/tensors:rand", json={"shape": [2]}, headers=headers) for _ in range(2)]
    assert made[0].json() == made[1].json()
    assert len(http.get("/v1/tensors").json()["items"]) == 3


def test_head_passes_over_a_range(http):
    put(http, "x", GRID)
    response = ok(http.head("/v1/data/x", headers={"range": "bytes=0-3"}))
    assert response.headers["content-length"] == str(GRID.nbytes)
    assert "content-range" not in response.headers


def test_if_match_with_a_star_asks_that_the_name_exists(http):
    def write(name):
        return http.put(f"/v1/data/{name}?shape=1&dtype=int8", content=b"\1", headers=star)

    star = {"if-match": "*"}
    put(http, "x", GRID)
    assert (write("x").status_code, write("absent").status_code) == (200, 412)
    ok(http.post("/v1/tensors/x:zero", headers=star))
    ok(http.delete("/v1/tensors/x", headers=star), 204)
    assert http.get("/v1/tensors").json()["items"] == []
