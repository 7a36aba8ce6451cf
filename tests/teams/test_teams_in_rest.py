"""The routes of limits, holders, du, rename and delete_prefix, and their metrics."""

import pytest
from pages_of import PAGE, names, pages, token_of
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture
def path():
    return "http"


def test_setting_reading_and_lifting_a_limit(store, http):
    for letter in "abc":
        store.put(f"c/{letter}", pages(1))
    limit = {"prefix": "c/", "size": 2 * PAGE, "evict": True}
    assert http.put("/v1/limits", json=limit).json() == {"evicted": 1}
    assert http.get("/v1/limits").json() == {"items": [limit | {"used": 2 * PAGE, "evictions": 1}]}
    assert http.get("/v1/usage?prefix=c/").json()["free"] == 0
    query = {"dtype": "uint8", "shape": 3 * PAGE}
    assert http.put("/v1/data/c/x", params=query, content=bytes(3 * PAGE)).status_code == 507
    assert "null to lift" in http.put("/v1/limits", json={"prefix": "c/"}).json()["detail"]
    assert http.put("/v1/limits", json={"prefix": "c/", "size": None}).is_success
    assert store.limits() == []


def test_metrics_show_use_and_evictions(store, http):
    odd = 'c"\\/'
    store.set_limit(odd, 3 * PAGE, evict=True)
    for letter in "ab":
        store.put(odd + letter, pages(2))
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    assert {it.name: it.value for it in samples if it.labels.get("prefix") == odd} == {
        "tensorwell_limit_bytes": 3 * PAGE,
        "tensorwell_limit_used_bytes": 2 * PAGE,
        "tensorwell_evictions_total": 1,
    }


def test_metrics_name_only_the_prefixes_that_the_token_reaches(server, store, http):
    def prefixes(token):
        text = http.get("/metrics", headers={"authorization": token}).raise_for_status().text
        samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
        return {it.labels["prefix"] for it in samples if "prefix" in it.labels}

    for prefix in ("a/", "a/cache/", "b/"):
        store.set_limit(prefix, PAGE)
    assert prefixes("") == prefixes("Bearer wrong") == set()
    assert prefixes(f"Bearer {token_of(server, 'a/')}") == {"a/", "a/cache/"}
    assert prefixes(f"Bearer {server.token}") == {"a/", "a/cache/", "b/"}


def test_du_and_holders(store, http):
    kept = store.put("a/b/x", pages(2))
    branch = {"kind": "prefix", "tensors": 1, "memory": kept.nbytes, "disk": 0, "cluster": 0}
    tree = {"total": branch | {"name": "a/"}, "items": [branch | {"name": "a/b/"}]}
    assert http.get("/v1/du?prefix=a/").json() == tree
    [holder] = http.get("/v1/holders?name=a/b/x").json()["items"]
    assert (holder["kind"], holder["nbytes"]) == ("lease", kept.nbytes)
    assert http.get("/v1/holders?name=absent").status_code == 404


def test_rename_and_delete_prefix_are_applied_once(store, http):
    store.put_group("a/g", {"w": pages(1)})
    store.put("b/x", pages(1))
    once = {"idempotency-key": "once"}
    for _ in range(2):
        moved = http.post("/v1/names/a/g:rename", json={"to": "b/g"}, headers=once)
        assert moved.json() == {"version": store.get_group("b/g").version}
    assert http.post("/v1/names/b/g:rename", json={"to": "b/x"}).status_code == 409
    for refused in (
        http.delete("/v1/names"),
        http.delete("/v1/names?prefix="),
        http.delete("/v1/names?prefix=b/", headers={"if-match": '"1"'}),
    ):
        assert refused.status_code == 400
    assert names(store) == ["b/g", "b/x"]
    for _ in range(2):
        assert http.delete("/v1/names?prefix=b/", headers=once).json() == {"deleted": 2}
