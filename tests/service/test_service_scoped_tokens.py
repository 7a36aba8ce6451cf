"""A token of a prefix reaches nothing outside it.

The walks take their routes from the application and their operations from the registry, so a new
one is tried without anyone having to add it here.
"""

import io
import json
import pickle
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from safetensors.numpy import save

import tensorwell as tw
from harness import MiB, eventually
from tensorwell_core import documents, names
from tensorwell_core.operations import OPERATIONS, entries
from tensorwell_service.app import Api
from tensorwell_service.settings import Settings

SECRET = 123456
GRID = np.full((2, 3), SECRET, "float32")
# Whatever shows that the other team's names or values were seen.
LEAK = re.compile(rb"confidential|123456(?!\d)(?<!\d{7})|" + re.escape(GRID[0, :2].tobytes()))
THEIRS = ["b/tensor", "b/group", "b/group/w", "b/state", "b/state/r", "b/table"]
ROUTES = [
    (method, route.path_format)
    for route in Api(Settings()).routes
    for method in sorted(route.methods)
    if not route.path.startswith("/v1/peer/")
]


def new_token(server, prefix="a/", **options):
    with server.http() as http:
        return http.post("/v1/tokens", json={"prefix": prefix, **options}).raise_for_status().json()


def delete_prefix(store, prefix):
    return store._backend.run(entries.DeletePrefix.of(prefix=prefix))


def bearing(token):
    return {"authorization": f"Bearer {token['token']}"}


@pytest.fixture
def token(guarded):
    return new_token(guarded)


@pytest.fixture
def team(guarded, token):
    with guarded.connect(token=token["token"]) as store:
        yield store


@pytest.fixture
def http(guarded, token):
    with guarded.http(headers=bearing(token)) as client:
        yield client


@pytest.fixture
def theirs(owner):
    """The other team's names of every kind. They must be as they were afterwards."""

    def outside():
        listed = owner._backend.scan()
        entries = [owner._backend.find(row.name) for row in listed if not row.name.startswith("a/")]
        return {entry.name: (entry.version, entry.storage.id) for entry in entries}

    owner.put("b/tensor", GRID)
    owner.put("b/confidential", GRID)
    owner.put_group("b/group", {"w": GRID, "confidential": GRID})
    owner.put_state("b/state", {"confidential": GRID, "r": tw.records([SECRET])})
    owner.table("b/table", {"confidential": "int64"}, rows=2).add({"confidential": SECRET})
    before = outside()
    yield
    assert outside() == before
    assert owner.read("b/tensor").tolist() == GRID.tolist()
    assert owner.table("b/table").latest()["confidential"].tolist() == [SECRET]


def bodies(document, method, path):
    """Keywords for httpx, among which is a request that the route accepts."""
    content = (
        document.get(path, {}).get(method.lower(), {}).get("requestBody", {}).get("content", {})
    )
    if "application/json" in content:
        schema = content["application/json"]["schema"]
        if "$ref" not in schema:
            yield from ({"json": example} for example in schema.get("examples", ()))
        yield from ({"json": arguments} for arguments in ({}, {"name": "a/new"}))
    if content.keys() - {"application/json"}:
        np.save(file := io.BytesIO(), GRID * 0)
        yield from ({"content": data} for data in (file.getvalue(), save({"w": GRID * 0})))
    if not content:
        yield {}


def spellings(path, name):
    url = re.sub(r"\{(name|prefix)\}", name, path).replace("/zarr-at/", "/zarr-at/1/")
    url = re.sub(r"\{\w+\}", "1", url)
    return [f"{url}/zarr.json", f"{url}/c/0/0"] if path.startswith("/zarr") else [url]


@pytest.mark.usefixtures("theirs")
def test_no_route_takes_a_name_outside_the_prefix(http):
    document = http.get("/openapi.json").json()["paths"]
    named = [route for route in ROUTES if re.search(r"\{(name|prefix)\}", route[1])]
    assert len(named) > 60
    for method, path in named:
        # No such verb, a member's key, and a token's id: the last two have tests of their own.
        if "{verb}" in path or path.startswith(("/v1/drafts/", "/v1/tokens/")):
            continue
        statuses = set()
        for body in bodies(document, method, path):
            names_tried = THEIRS[:1] if path.startswith("/v1/tensors/{name}:") else THEIRS
            for url in (url for name in names_tried for url in spellings(path, name)):
                response = http.request(method, url, **body)
                absent = http.request(method, url.replace("/b/", "/c/"), **body)
                assert response.status_code in (400, 403), (method, url, response.text)
                assert response.text == absent.text.replace("c/", "b/"), (method, url)
                statuses.add(response.status_code)
        assert 403 in statuses, (method, path, response.text)


@pytest.mark.usefixtures("theirs")
def test_no_other_route_shows_or_changes_anything_outside_the_prefix(http, team):
    team.put("a/x", [1])
    document = http.get("/openapi.json").json()["paths"]
    queries = ["", "prefix=", "prefix=b", "prefix=b/", "cursor=a/~", "cursor=b/", "search=conf"]
    for method, path in ROUTES:
        if re.search(r"\{(name|prefix)\}", path) or path.startswith("/static"):
            continue
        for body in bodies(document, method, path):
            for query in queries if method in ("GET", "DELETE") else [""]:
                response = http.request(method, f"{spellings(path, '')[0]}?{query}", **body)
                assert response.status_code < 500, (method, path)
                assert not LEAK.search(response.content), (method, path, query)
    for url in ("/zarr/zarr.json", "/zarr/a/zarr.json", "/v1/dashboard/names?kind=group"):
        assert not LEAK.search(http.get(url).content)
    assert "a/x" in http.get("/v1/dashboard/names?prefix=a/").text


def test_what_concerns_the_whole_store_is_refused(http, token):
    for method, path in [
        ("POST", "/v1/check"),
        ("GET", "/v1/tokens"),
        ("POST", "/v1/tokens"),
        ("GET", "/v1/tokens:hashes"),
        ("POST", "/v1/tokens:hashes"),
        ("DELETE", f"/v1/tokens/{token['id']}"),
        ("DELETE", "/v1/nodes/1"),
    ]:
        assert http.request(method, path).status_code == 403, path


def takes_a_name(kind):
    return kind.operand or kind.parse in (names.check_name, names.check_prefix)


@pytest.mark.usefixtures("theirs")
def test_no_field_of_any_operation_takes_a_name_or_handle_outside_the_prefix(http, team, owner):
    found = [documents.of_handle(owner._backend.find(name)) for name in THEIRS[:3] + THEIRS[-1:]]
    forged = [{"handle": each | {"name": name}} for each in found for name in (None, "a/x")]
    refused = 0
    for op, operation in OPERATIONS.items():
        fields = {field: kind for field, kind in operation.kinds.items() if takes_a_name(kind)}
        fields.pop("cursor", None)
        delete_prefix(team, "a/")
        team.put("a/x", GRID * 0)
        step = {field: operation.kinds[field].schema["examples"][0] for field in operation.required}
        step |= (
            operation.example
            | {"op": op}
            | ({"timeout": 0} if "timeout" in operation.kinds else {})
        )
        for field in fields.keys() & step.keys():
            step[field] = {"members": {"w": "a/x"}, None: "a/new"}.get(fields[field].operand, "a/x")
        for field, kind in fields.items():
            for theirs in ["b/tensor", "b/table", *(forged if kind.operand else ["b/group"])]:
                tried = step | {field: {"w": theirs} if kind.operand == "members" else theirs}
                response = http.post("/v1/batch", json={"operations": [tried]})
                assert response.status_code in (400, 403, 404, 409), (tried, response.text)
                assert not LEAK.search(response.content), tried
                refused += response.status_code == 403
    assert refused > 200


@pytest.mark.usefixtures("theirs")
def test_a_guessed_storage_id_gives_nothing(guarded, http, team, owner):
    with guarded.connect(token=new_token(guarded, "b/")["token"]) as other:
        held = [other.tensor(GRID), owner.tensor(GRID), owner["b/tensor"]]
        own = documents.of_handle(team.put("a/x", GRID * 0)._handle)
        ids = [tensor._handle.storage.id for tensor in held]
        hold = {str(number): number for number in ids}
        assert http.put("/v1/leases/guess", json={"hold": hold}).is_success
        answers = {
            http.post("/v1/read", json={"tensor": {"handle": forged}}).text
            for number in [*ids, 1]
            for forged in [own | {"storage": {"id": number, "start": 0}}]
        }
        assert [json.loads(answer)["title"] for answer in answers] == ["NotFound"]
        assert http.post("/v1/read", json={"tensor": {"handle": own}}).is_success
    http.delete("/v1/leases/guess")


def test_another_teams_draft_cannot_be_reached_by_its_id(guarded, http, owner):
    asked = {"prefix": "b/g", "specs": {"confidential": "float32"}}
    with guarded.http(headers=bearing(new_token(guarded, "b/"))) as other:
        draft = other.post("/v1/drafts", json=asked).json()["id"]
        routes = [route for route in ROUTES if "{draft}" in route[1]]
        assert len(routes) >= 4
        for method, path in routes:
            url = path.format(draft=draft, name="confidential")
            assert http.request(method, url, json={"prefix": "a/g"}).status_code == 404, path
        assert http.post("/v1/drafts", json=asked).status_code == 403
        assert other.post(f"/v1/drafts/{draft}:publish", json={"prefix": "a/g"}).status_code == 403
        assert other.delete(f"/v1/drafts/{draft}").status_code == 204


def test_a_member_does_not_open_a_group_that_lies_outside(guarded, owner):
    group = owner.put_group("models", {"vision/w": np.ones(2), "speech/w": GRID})
    token = new_token(guarded, "models/vision/")
    with (
        guarded.connect(token=token["token"]) as team,
        guarded.http(headers=bearing(token)) as http,
    ):
        assert team.read("models/vision/w").tolist() == [1, 1]
        with pytest.raises(tw.Unauthorized, match="outside"):
            team.get("models/vision/w")
        forged = documents.of_handle(group["speech/w"]._handle) | {"name": "models/vision/w"}
        assert http.post("/v1/read", json={"tensor": {"handle": forged}}).status_code == 404


def test_retry_keys_and_leases_are_each_prefixs_own(guarded, http, owner):
    def batch(client, name):
        steps = [{"op": "zeros", "shape": [1], "name": name}, {"op": "ones", "shape": [MiB]}]
        request = {"operations": steps, "lease": {"id": "same"}}
        return client.post("/v1/batch", json=request, headers={"idempotency-key": "same"}).json()

    with guarded.http(headers=bearing(new_token(guarded, "b/"))) as other:
        first = batch(other, "b/confidential")["results"]
        assert batch(http, "a/x")["results"][0]["name"] == "a/x"
        http.put("/v1/leases/same", json={"release": ["same/1"], "answered": ["same"]})
        http.delete("/v1/leases/same")
        assert other.post("/v1/read", json={"tensor": {"handle": first[1]}}).is_success
        assert batch(other, "b/confidential")["results"][0] == first[0]
        other.delete("/v1/leases/same")


def test_within_its_prefix_everything_works(team, http, owner):
    owner.put("b/x", [1])
    given = owner.put("a/given", [1, 2])
    assert not team.shared_memory
    x = team.zeros(2, name="a/x").append_(1)
    view = team["a/given"][1:]
    owner.delete(given.name)
    assert (view.tolist(), team.ones(2)[:1].tolist()) == ([2], [1])
    assert pickle.loads(pickle.dumps(x[1:])).tolist() == [0, 1]
    assert team.once("a/g", lambda: {"w": x})["w"].tolist() == [0, 0, 1]
    assert team.wait("a/x") == x.version
    assert list(team) == ["a/g/w", "a/x"]
    assert http.post("/v1/tensors", json={"shape": [1]}).json()["name"].startswith("a/tensor-")
    for wider in ("", "a", "b/"):
        with pytest.raises((tw.Unauthorized, tw.InvalidArgument)):
            delete_prefix(team, wider)
    assert delete_prefix(team, "a/") == 3
    assert list(owner) == ["b/x"]


def test_a_read_only_one_and_one_that_maps_on_request(guarded, owner):
    owner.put("a/x", [1])
    secret = new_token(guarded, read_only=True)["token"]
    for mapped in (None, True):
        with guarded.connect(token=secret, shared_memory=mapped) as store:
            assert (store.shared_memory, store["a/x"].tolist()) == (bool(mapped), [1])
            for refused in (lambda: store.put("a/y", [1]), lambda: store.get("b/x")):
                with pytest.raises(tw.Unauthorized):
                    refused()


def test_only_a_hash_is_kept_and_it_outlasts_a_restart(serve):
    server = serve()
    token = new_token(server)
    server.stop()
    for file in filter(lambda path: path.is_file(), server.directory.rglob("*")):
        assert token["token"].encode() not in file.read_bytes()
    server.start()
    with server.http() as http:
        assert http.get("/v1/tensors", headers=bearing(token)).is_success
        del token["token"]
        assert http.get("/v1/tokens").json() == {"items": [token]}


def test_a_token_ends_with_its_ttl(guarded):
    token = new_token(guarded, ttl=0.2)
    time.sleep(max(token["expires"] - time.time(), 0))
    with guarded.http() as http:
        assert http.get("/v1/tensors", headers=bearing(token)).status_code == 401
        assert token["id"] not in http.get("/v1/tokens").text


def test_every_worker_refuses_a_revoked_token_at_once(server_with_workers):
    server = server_with_workers
    token = new_token(server)
    clients = [server.http(headers=bearing(token)) for _ in range(12)]
    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(lambda client: client.get("/v1/tensors").is_success, clients))
    with server.http() as http:
        assert http.delete(f"/v1/tokens/{token['id']}").status_code == 204
        assert {client.get("/v1/tensors").status_code for client in clients} == {401}
        assert http.delete(f"/v1/tokens/{token['id']}").status_code == 404
    for client in clients:
        client.close()


def test_revoking_ends_what_is_under_way(guarded, token, owner):
    def begin(request, length=0, body=b""):
        line = socket.create_connection(("127.0.0.1", guarded.port), timeout=30)
        head = f"{request} HTTP/1.1\r\nauthorization: Bearer {token['token']}\r\n"
        line.sendall(f"{head}content-length: {length}\r\nconnection: close\r\n\r\n".encode() + body)
        return line

    def answer(line):
        received = b""
        with closing(line), suppress(ConnectionError):
            while data := line.recv(MiB):
                received += data
        return received

    owner.zeros(32 * MiB, dtype="uint8", name="a/large")
    uploads = [
        begin(f"PUT /v1/data/a/{size}?shape={size}&dtype=uint8", size, bytes(size - 1))
        for size in (2, MiB)
    ]
    wait, claim = begin("GET /v1/wait/a/later"), begin("POST /v1/claims/a/g")
    download = begin("GET /v1/data/a/large")
    assert claim.recv(12) == download.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: owner.usage().used > 32 * MiB)
    with guarded.http() as http:
        http.delete(f"/v1/tokens/{token['id']}").raise_for_status()
    owner.put("a/later", [1])
    for line in uploads:
        with suppress(ConnectionError):
            line.sendall(b"\0")
    for line in (*uploads, wait):
        assert answer(line)[:12] in (b"HTTP/1.1 401", b"")
    answer(claim)
    assert len(answer(download)) < 32 * MiB
    assert list(owner) == ["a/large", "a/later"]


@pytest.mark.parametrize(
    "asked",
    [{}, {"prefix": ""}, {"prefix": "/a"}, {"prefix": "a\t"}, {"prefix": "a/", "ttl": 0}],
)
def test_a_token_that_makes_no_sense_is_refused(guarded, asked):
    with guarded.http() as http:
        assert http.post("/v1/tokens", json=asked).status_code == 400
