"""Operations, listings, groups, waiting and batches."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
import safetensors.numpy
from bodies import GRID, get, in_pieces, npy, ok, problem, put

from tensorwell_core.operations import OPERATIONS

# Each is called on a tensor that holds GRID, and gives these values.
ON_A_TENSOR = {
    "append": ({"source": [[0, 0, 0, 1]]}, np.vstack([GRID, [0, 0, 0, 1]])),
    "as_strided": ({"shape": [2], "strides": [5], "offset": 1}, [1, 6]),
    "bernoulli": ({"p": 1}, np.ones((3, 4))),
    "clone": ({}, GRID),
    "contiguous": ({}, GRID),
    "copy": ({"source": [1, 2, 3, 4]}, [[1, 2, 3, 4]] * 3),
    "diagonal": ({"offset": 1}, [1, 6, 11]),
    "empty_like": ({}, np.full((3, 4), np.nan)),
    "expand": ({"shape": [2, -1, -1]}, [GRID, GRID]),
    "expand_as": ({"other": "x"}, GRID),
    "fill": ({"value": "inf", "index": "2"}, [*GRID[:2], [np.inf] * 4]),
    "flatten": ({}, GRID.ravel()),
    "flush": ({}, GRID),
    "full_like": ({"fill_value": 2}, np.full((3, 4), 2)),
    "index": ({"index": "1:,0"}, [4, 8]),
    "link": ({"name": "y"}, GRID),
    "movedim": ({"source": [0], "destination": [1]}, GRID.T),
    "narrow": ({"dim": 1, "start": 1, "length": 2}, GRID[:, 1:3]),
    "new_empty": ({"shape": [1]}, [np.nan]),
    "new_empty_strided": ({"shape": [2], "strides": [3]}, [np.nan] * 2),
    "normal": ({"mean": 3, "std": 0}, np.full((3, 4), 3)),
    "ones_like": ({}, np.ones((3, 4))),
    "permute": ({"dims": [1, 0]}, GRID.T),
    "random": ({"low": 4, "high": 5}, np.full((3, 4), 4)),
    "reserve": ({"nbytes": 8192}, GRID),
    "reshape": ({"shape": [-1, 6]}, GRID.reshape(2, 6)),
    "reshape_as": ({"other": "x"}, GRID),
    "resize": ({"shape": [13]}, [*GRID.ravel(), np.nan]),
    "resize_as": ({"template": "x"}, GRID),
    "select": ({"dim": 1, "index": -1}, GRID[:, -1]),
    "squeeze": ({}, GRID),
    "t": ({}, GRID.T),
    "to": ({"dtype": "bool"}, GRID > 0),
    "touch": ({}, GRID),
    "transpose": ({"dim0": 0, "dim1": 1}, GRID.T),
    "unflatten": ({"dim": 1, "sizes": [2, 2]}, GRID.reshape(3, 2, 2)),
    "unfold": ({"dimension": 1, "size": 2, "step": 2}, GRID.reshape(3, 2, 2)),
    "uniform": ({"low": 2, "high": 2}, np.full((3, 4), 2)),
    "unsqueeze": ({"dim": 0}, [GRID]),
    "view": ({"dtype": "int32"}, GRID.view(np.int32)),
    "view_as": ({"other": "x"}, GRID),
    "zero": ({}, np.zeros((3, 4))),
    "zeros_like": ({}, np.zeros((3, 4))),
}
FACTORIES = {
    "arange": ({"start": 1, "end": 6, "step": 2}, [1, 3, 5]),
    "empty": ({"shape": [2], "dtype": "int8"}, [127, 127]),
    "empty_permuted": ({"shape": [1, 2], "physical_layout": [1, 0]}, [[np.nan] * 2]),
    "empty_strided": ({"shape": [2], "strides": [2]}, [np.nan] * 2),
    "eye": ({"n": 2}, np.eye(2)),
    "full": ({"shape": [2], "fill_value": True}, [True, True]),
    "linspace": ({"start": 0, "end": 1, "steps": 3}, [0, 0.5, 1]),
    "ones": ({"shape": [2]}, [1, 1]),
    "tensor": ({"data": [[1], [2]]}, [[1], [2]]),
    "zeros": ({"shape": []}, 0),
}
SEEDED = {"rand": {"shape": [9]}, "randn": {"shape": [9]}, "randperm": {"n": 9}}
SEEDED["randint"] = {"shape": [9], "high": 1000}


def test_these_tests_know_every_routed_operation():
    routed = {name for name, operation in OPERATIONS.items() if operation.has_route}
    assert routed == {*ON_A_TENSOR, *FACTORIES, *SEEDED, "digest", "stats", "set_attrs"}


def test_operations_on_a_tensor(http, subtests):
    for verb, (arguments, expected) in ON_A_TENSOR.items():
        with subtests.test(verb):
            put(http, "x", GRID)
            response = http.post(f"/v1/tensors/x:{verb}", json=arguments)
            name = response.json()["name"]
            assert response.status_code == (200 if name == "x" else 201)
            assert response.json()["shape"] == list(np.shape(expected))
            np.testing.assert_array_equal(get(http, name), expected)
            if name != "x":
                np.testing.assert_array_equal(get(http, "x"), GRID)


def test_factories_generate_a_name_and_say_where_it_is(http, subtests):
    for verb, (arguments, expected) in FACTORIES.items():
        with subtests.test(verb):
            made = ok(http.post(f"/v1/tensors:{verb}", json=arguments), 201)
            assert http.get(made.headers["location"]).json() == made.json()
            np.testing.assert_array_equal(get(http, made.json()["name"]), expected)


@pytest.mark.parametrize("verb", SEEDED)
def test_a_drawn_seed_is_reported_and_repeats_the_values(http, verb):
    seed = http.post(f"/v1/tensors:{verb}", json=SEEDED[verb] | {"name": "a"}).json()["seed"]
    assert 0 <= seed < 2**53
    ok(http.post(f"/v1/tensors:{verb}", json=SEEDED[verb] | {"name": "b", "seed": seed}), 201)
    assert get(http, "a").tolist() == get(http, "b").tolist()
    assert len(set(get(http, "a"))) > 1


def test_a_factory_writes_into_out(http):
    put(http, "x", GRID)
    assert (
        ok(http.post("/v1/tensors:ones", json={"shape": [3, 4], "out": "x"})).json()["name"] == "x"
    )
    assert get(http, "x").tolist() == [[1] * 4] * 3


def test_a_view_shares_memory_and_outlives_its_source(http):
    put(http, "x", GRID)
    ok(http.post("/v1/tensors/x:index", json={"index": "1", "name": "row"}), 201)
    ok(http.post("/v1/tensors/x:fill", json={"value": 7}))
    ok(http.delete("/v1/tensors/x"), 204)
    problem(http.get("/v1/tensors/x"), 404, "'x'")
    assert get(http, "row").tolist() == [7] * 4


def test_digest_and_stats(http):
    for name, array in {"a": GRID, "b": GRID, "c": GRID.reshape(4, 3)}.items():
        put(http, name, array)
    a, b, c = (http.post(f"/v1/tensors/{name}:digest").json()["digest"] for name in "abc")
    assert a == b != c
    stats = http.post("/v1/tensors/a:stats").json()
    assert {"min": 0, "max": 11, "mean": 5.5}.items() <= stats.items()


@pytest.mark.parametrize(
    "name",
    ["a/b/c", "x:zero", "x:", ":", "a b", "50%25", "what?#", "a+b&c=d", "权重/é", "...", "\ufffd"],
)
def test_a_name_is_only_a_label(http, name):
    put(http, "x", GRID)
    made = ok(http.post("/v1/tensors", json={"name": name, "shape": [2]}), 201)
    assert http.get(made.headers["location"]).json()["name"] == name
    for spelled in (quote(name, safe="/:"), quote(name, safe="")):
        assert (
            ok(http.post(f"/v1/tensors/{spelled}:fill", json={"value": 3})).json()["name"] == name
        )
        assert get(http, spelled).tolist() == [3, 3]
    ok(http.delete(made.headers["location"]), 204)
    np.testing.assert_array_equal(get(http, "x"), GRID)


def test_pages_cover_a_prefix_once_while_names_come_and_go(http):
    names = [f"a/{number}" for number in range(7)]
    for name in ["a", "a_", "a%25", *names, "b"]:
        put(http, name, GRID)
    seen, cursor = [], ""
    while cursor is not None:
        page = http.get("/v1/tensors", params={"prefix": "a/", "limit": 3, "cursor": cursor}).json()
        seen.append([item["name"] for item in page["items"]])
        ok(http.delete(f"/v1/tensors/{seen[-1][-1]}"), 204)
        cursor = page["cursor"]
    assert seen == [names[:3], names[3:6], names[6:]]
    assert [item["name"] for item in http.get("/v1/tensors?prefix=a%25").json()["items"]] == ["a%"]


@pytest.mark.parametrize("device", ["shm", "disk"])
@pytest.mark.parametrize(
    "send", [bytes, lambda data: in_pieces(data, 9999)], ids=["whole", "chunked"]
)
def test_a_group_is_one_safetensors_stream(http, device, send):
    members = {f"layer{n}.bias": np.full(n, n, np.int16) for n in range(600)}
    members |= {"weight": np.arange(100_000.0), "step": np.array(3)}
    file = safetensors.numpy.save(members)
    made = ok(http.put(f"/v1/groups/m?key=v1&device={device}", content=send(file)))
    assert (made.json()["key"], made.json()["members"].keys()) == ("v1", members.keys())
    assert http.get("/v1/groups/m?format=json").json() == made.json()
    assert [item["name"] for item in http.get("/v1/groups").json()["items"]] == ["m"]
    loaded = safetensors.numpy.load(http.get("/v1/groups/m").content)
    np.testing.assert_equal(loaded, members)
    assert get(http, "m/layer2.bias").tolist() == [2, 2]
    problem(http.put("/v1/groups/m", content=file, headers={"if-match": '"1"'}), 412, "version")
    ok(http.delete("/v1/groups/m", headers={"if-match": made.headers["etag"]}), 204)
    assert http.get("/v1/tensors").json()["items"] == []


def test_ties_and_other_dtypes_survive_a_download_and_upload(http, server):
    with server.connect() as store:
        store.put_group("a", {"in": GRID, "out": GRID, "wave": np.array([1j])})
    members = http.put("/v1/groups/b", content=http.get("/v1/groups/a").content).json()["members"]
    assert members["in"] == members["out"]
    np.testing.assert_array_equal(get(http, "b/wave"), np.array([1j]), strict=True)


def test_wait(http):
    problem(http.get("/v1/wait/x?timeout=0.01"), 408, "no version newer than 0")
    first = put(http, "x", GRID)["version"]
    assert http.get("/v1/wait/x?timeout=0").json() == {"version": first}
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(http.get, f"/v1/wait/x?newer_than={first}")
        ok(http.delete("/v1/tensors/x"), 204)
        second = put(http, "x", GRID)["version"]
        assert waiting.result().json() == {"version": second}


def test_usage(http):
    put(http, "x", GRID)
    usage = http.get("/v1/usage").json()
    assert (usage["tensors"], usage["capacity"]) == (1, 1 << 30)
    assert usage["used"] >= GRID.nbytes


def test_check_needs_the_write_token_and_finds_a_missing_file(serve):
    server = serve("--read-token", "only-looking-at-tensors")
    with server.http() as http:
        storage = put(http, "x", GRID)["storage"]["id"]
        sound = ok(http.post("/v1/check")).json()
        assert (sound["tensors"], sound["damaged"]) == (1, [])
        next(server.directory.rglob(f"storages/{storage}")).unlink()
        assert "'x'" in ok(http.post("/v1/check")).json()["damaged"][0]
        reader = {"authorization": "Bearer only-looking-at-tensors"}
        problem(http.post("/v1/check", headers=reader), 403, "read-only")


def test_a_batch_uses_earlier_results_and_keeps_only_names(http):
    steps = [
        {"op": "arange", "end": 6},
        {"op": "clone", "tensor": {"result": 0}},
        {"op": "reshape", "tensor": {"result": 1}, "shape": [2, 3], "name": "grid"},
        {"op": "stats", "tensor": "grid"},
    ]
    results = ok(http.post("/v1/batch", json={"operations": steps})).json()["results"]
    assert [result.get("name") for result in results] == [None, None, "grid", None]
    assert results[3]["max"] == 5
    assert get(http, "grid").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("lease", [{}, {"lease": {"id": "ours"}}], ids=["plain", "leased"])
def test_a_batch_may_discard_the_result_of_a_write(http, lease):
    steps = [
        {"op": "zeros", "shape": [2], "name": "x"},
        {"op": "fill", "tensor": {"result": 0}, "value": 7, "discard": True},
    ]
    batch, headers = {"operations": steps, **lease}, {"idempotency-key": f"discard{len(lease)}"}
    assert ok(http.post("/v1/batch", json=batch, headers=headers)).json()["results"][1] is None
    assert get(http, "x").tolist() == [7, 7]
    ok(http.delete("/v1/leases/ours"), 204)


def test_a_batch_has_the_room_of_the_last_one_s_temporaries(serve):
    steps = [
        {"op": "zeros", "shape": [10_000], "dtype": "uint8"},
        {"op": "reserve", "tensor": {"result": 0}, "nbytes": 5 << 20},
    ]
    with serve("--capacity", "8MiB").http() as http:
        for _ in range(20):
            ok(http.post("/v1/batch", json={"operations": steps}))


def test_a_batch_stops_at_its_first_failure(http):
    steps = [{"op": "ones", "shape": [1], "name": name} for name in "aab"]
    stopped = problem(http.post("/v1/batch", json={"operations": steps}), 409, "'a'")
    assert [result["name"] for result in stopped["results"]] == ["a"]
    assert [item["name"] for item in http.get("/v1/tensors").json()["items"]] == ["a"]


@pytest.mark.parametrize("send", [bytes, in_pieces], ids=["whole", "chunked"])
def test_a_batch_carries_bytes_both_ways(http, send):
    data = {"attached": {"dtype": "float32", "shape": [3, 4], "start": 0}}
    steps = [{"op": "put", "name": "x", "data": data}, {"op": "read", "tensor": "x", "index": "1"}]
    text = json.dumps({"operations": steps}).encode()
    headers = {"tensorwell-json-length": str(len(text))}
    response = ok(http.post("/v1/batch", content=send(text + GRID.tobytes()), headers=headers))
    length = int(response.headers["tensorwell-json-length"])
    read = json.loads(response.content[:length])["results"][1]
    assert read == {"attached": {"dtype": "float32", "shape": [4], "start": 0}}
    assert response.content[length:] == GRID[1].tobytes()


def test_a_wrong_method_is_told_the_right_ones(http):
    response = http.put("/v1/tensors", content=npy(GRID))
    problem(response, 405, "PUT")
    assert {"GET", "POST"} <= set(response.headers["allow"].split(", "))
