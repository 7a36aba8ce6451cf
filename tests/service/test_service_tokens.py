"""Tokens, on every route of the OpenAPI document and on both paths of the client."""

import io
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import save
from watched import READ_TOKEN, refusal

import tensorwell as tw
from harness import empty_out
from tensorwell_service.auth import OPEN_PATHS

READER = {"authorization": f"Bearer {READ_TOKEN}"}
CLAIM, NODES, TOKENS = "/v1/claims/{name}", "/v1/nodes", "/v1/tokens"
OUTSIDE_THE_DOCUMENT = [
    ("head", "/v1/data/x"),
    ("get", "/v1/dashboard/overview"),
    ("get", "/v1/dashboard/names"),
    ("get", "/v1/dashboard/preview/x"),
]


def routes(http):
    paths = http.get("/openapi.json").json()["paths"]
    found = [(method, path, route) for path in paths for method, route in paths[path].items()]
    assert len(found) > 70
    return found


def valid_request(method, path, route, draft):
    """For a store as `fill` leaves it."""
    area = path.split("/")[2] if path.startswith("/v1/") else ""
    is_group = area in ("groups", "state", "history")
    name = "g" if is_group else {"records": "g/r", "tables": "t", "drafts": "w"}.get(area, "x")
    request = {"method": method, "url": path.format(name=name, lease="lease", draft=draft)}
    if path == "/v1/names":
        request["params"] = {"prefix": "x"}
    content = route.get("requestBody", {}).get("content", {})
    if "application/json" in content:
        example = content["application/json"]["schema"].get("examples", [{}])[0]
        request["json"] = example | ({"name": "new"} if "name" in example else {})
        if path.endswith(":link"):
            request["json"] = {"name": "new"}
        if path.endswith(":unflatten"):
            request["json"] = {"dim": 0, "sizes": [2, 1]}
    elif content:
        np.save(file := io.BytesIO(), array := np.ones((2, 3), "float32"))
        request["content"] = save({"w": array}) if is_group else file.getvalue()
    return request


def fill(store):
    empty_out(store, check=False)
    store.put("x", np.arange(6, dtype="float32").reshape(2, 3))
    store.put_state("g", {"w": np.zeros(2), "r": tw.records([1])})
    table = store.table("t", {"obs": ("int64", (2,)), "reward": "float32"}, rows=4)
    table.add({"obs": [0, 0], "reward": 0})
    table.reader("workers")


def contents(store):
    return {info.name: (info.version, store.read(info.name).tolist()) for info in store.list()}


def test_every_route_needs_a_token_unless_the_document_says_otherwise(guarded):
    with guarded.http(headers={}) as http:
        listed = [(method, path, "security" in route) for method, path, route in routes(http)]
        for method, path, is_open in listed + [(*route, False) for route in OUTSIDE_THE_DOCUMENT]:
            for headers in ({}, {"authorization": "Bearer wrong"}):
                response = http.request(method, re.sub(r"\{\w+\}", "1", path), headers=headers)
                assert response.status_code == (200 if is_open else 401), (method, path)
                assert is_open or response.headers["www-authenticate"] == "Bearer"


def test_what_is_open_shows_no_name(guarded, owner):
    owner.zeros(2, name="confidential")
    with guarded.http() as http:
        assert http.get("/v1/tensors/confidential").is_success
    with guarded.http(headers={}) as http:
        for path in OPEN_PATHS:
            assert "confidential" not in http.get(path).raise_for_status().text


@pytest.mark.parametrize(
    "header",
    ["Bearer", "Bearer {short}", "Bearer {token}0", "Bearer {upper}", "Basic {token}", "{token}"],
)
def test_only_the_whole_token_will_do(guarded, header):
    token = guarded.token
    header = header.format(token=token, short=token[:-1], upper=token.upper())
    with guarded.http(headers={"authorization": header}) as http:
        assert http.get("/v1/usage").json()["title"] == "Unauthorized"


def test_a_token_that_is_not_ascii_is_just_wrong(guarded):
    with guarded.http(headers={b"authorization": "Bearer jeton-é".encode()}) as http:
        assert http.get("/v1/usage").status_code == 401


def test_the_scheme_may_be_spelled_and_spaced_freely(guarded):
    with guarded.http(headers={"authorization": f"bearer   {guarded.token}"}) as http:
        assert http.get("/v1/usage").is_success


@pytest.mark.parametrize("prefix", ["/healthz/%2E%2E", "/static/%2E%2E", "/v1/peer/%2E%2E/%2E%2E"])
def test_an_open_path_leads_nowhere_else(guarded, prefix):
    with guarded.http(headers={}) as http:
        assert http.get(f"{prefix}/v1/usage").status_code in (401, 404)


def test_peers_reach_their_own_check(guarded):
    with guarded.http(headers={}) as http:
        assert "not in a cluster" in http.get("/v1/peer/node/blobs/1").json()["detail"]


def test_the_read_only_token_is_refused_on_exactly_the_routes_that_write(guarded, owner):
    with guarded.http() as http:
        for method, path, route in routes(http):
            if path == CLAIM or path.startswith((NODES, TOKENS)):
                continue
            fill(owner)
            draft = owner.draft("scan", {"w": ("float32", (2, 3))})
            storage = draft._handle.whole.storage
            draft_id = f"{storage.id}-{storage.start}-{storage.capacity}"
            request, before = valid_request(method, path, route, draft_id), contents(owner)
            as_reader = http.request(**request, headers=READER)
            assert contents(owner) == before, (method, path)
            assert np.isnan(draft["w"].numpy()).all(), (method, path)
            as_writer = http.request(**request)
            is_about_a_take = path.endswith((":finish", ":give_back", ":renew"))  # there is none
            assert as_writer.is_success or is_about_a_take, (method, path, as_writer.text)
            if (method, path) == ("post", "/v1/drafts"):
                draft_id = as_writer.json()["id"]
            http.delete(f"/v1/drafts/{draft_id}")  # each request prolongs a draft
            writes = contents(owner) != before or path.endswith((":reserve", "/check"))
            writes = writes or (method, path) == ("put", "/v1/limits")
            if path.startswith(("/v1/tables/", "/v1/drafts")):  # `contents` does not look at these
                only_reads = path.endswith((":read", ":latest", ":sample"))
                writes = method not in ("get", "put") and not only_reads
            assert as_reader.status_code == (403 if writes else as_writer.status_code), path
        assert http.post("/v1/claims/x", headers=READER).status_code == 403
        assert http.get(TOKENS, headers=READER).status_code == 403
        for method, path in OUTSIDE_THE_DOCUMENT:
            assert http.request(method, path, headers=READER).is_success


def test_the_read_only_token_cannot_repeat_a_writers_request(guarded, owner):
    owner.zeros(0, 1, name="x")
    request = {"url": "/v1/tensors/x:append", "json": {"source": [[1]]}}
    with guarded.http() as http:
        http.headers["idempotency-key"] = "appending"
        assert http.post(**request).is_success
        http.post(**request, headers=READER)
    assert owner["x"].shape == (1, 1)


@pytest.fixture(params=[True, False], ids=["shared_memory", "http"])
def reader(request, guarded, owner):
    fill(owner)
    with guarded.connect(token=READ_TOKEN, shared_memory=request.param) as store:
        yield store


def in_a_batch(store):
    with store.batch() as batch:
        batch.zeros(2, name="new")


WRITES = {
    "temporary": lambda store: store.empty(2),
    "meta": lambda store: store.empty(2, device="meta", name="new"),
    "disk": lambda store: store.zeros(2, device="disk", name="new"),
    "out": lambda store: store.ones(2, 3, out=store["x"]),
    "put": lambda store: store.put("x", np.ones(2)),
    "large put": lambda store: store.put("new", np.ones(1 << 20)),
    "link": lambda store: store.link("new", store["x"]),
    "delete": lambda store: store.delete("x"),
    "clone": lambda store: store["x"].clone(),
    "fill": lambda store: store["x"].fill_(7),
    "through a view": lambda store: store["x"][0].zero_(),
    "assign": lambda store: store["x"].__setitem__(0, np.ones(3, "float32")),
    "resize": lambda store: store["x"].resize_(1),
    "append": lambda store: store["x"].append_(np.ones((1, 3), "float32")),
    "reserve": lambda store: store["x"].reserve_(1 << 20),
    "touch": lambda store: store["x"].touch_(),
    "put group": lambda store: store.put_group("g", {"w": np.ones(2)}),
    "delete group": lambda store: store.delete_group("g"),
    "once": lambda store: store.once("new", lambda: {"w": np.ones(2)}),
    "batch": in_a_batch,
    "unpickled handle": lambda store: pickle.loads(pickle.dumps(store["x"])).fill_(7),
    "unpickled store": lambda store: pickle.loads(pickle.dumps(store)).delete("x"),
}


def test_a_read_only_client_cannot_write(reader, owner, subtests):
    before = contents(owner)
    for name, write in WRITES.items():
        with subtests.test(name), pytest.raises(tw.Unauthorized, match="read-only"):
            write(reader)
    with pytest.raises(tw.Unauthorized if reader.shared_memory else tw.TensorwellError):
        reader["x"].numpy(writable=True)
    assert contents(owner) == before


def test_a_read_only_client_reads_holds_and_waits(reader, owner, tmp_path):
    x = reader["x"]
    assert x.t()[1].tolist() == [1, 4]
    assert x.stats().max == 5
    assert reader.once("g", lambda: pytest.fail("the group is there"))["w"].tolist() == [0, 0]
    reader.save("x", tmp_path / "x.npy")
    assert np.load(tmp_path / "x.npy").sum() == 15
    with pytest.raises(tw.Timeout):
        reader.wait("x", newer_than=x.version, timeout=0.01)
    replaced = owner.put("x", np.ones(1))
    assert reader.wait("x", newer_than=x.version, timeout=30) == replaced.version
    assert x[1, 2].item() == 5


def test_the_token_outlasts_a_restart_until_another_is_given(serve):
    first = serve()
    first.stop()
    assert (first.directory / "token").stat().st_mode & 0o777 == 0o600
    assert "must differ" in refusal(first.directory, "--read-token", first.token)

    second = serve(env={"TENSORWELL_TOKEN": "from-a-secret\r\n"})
    assert second.token == "from-a-secret"
    assert second.token not in second.banner
    with second.http() as http:
        assert http.get("/v1/usage").is_success
        old = {"authorization": f"Bearer {first.token}"}
        assert http.get("/v1/usage", headers=old).status_code == 401

    assert "already in use" in refusal(second.directory, "--port", second.port, "--token", "other")
    assert (second.directory / "token").read_text() == second.token
