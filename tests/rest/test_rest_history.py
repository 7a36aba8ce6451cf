"""Kept versions, aliases and rollback."""

import numpy as np
from safetensors.numpy import load, save


def put(http, value, query=""):
    answer = http.put(f"/v1/groups/a:b/m{query}", content=save({"w": np.array([value])}))
    return answer.json()["version"]


def test_history_and_rollback(http):
    versions = [put(http, 0, "?keep=2"), put(http, 1), put(http, 2)]
    assert [each["version"] for each in http.get("/v1/history/a:b/m").json()] == versions[:0:-1]
    old = http.get(f"/v1/groups/a:b/m?version={versions[1]}")
    assert (old.headers["etag"], load(old.content)["w"][0]) == (f'"{versions[1]}"', 1)
    assert http.get(f"/v1/groups/a:b/m?version={versions[0]}").status_code == 404

    def roll_back(expected):
        headers = {"if-match": f'"{expected}"'}
        body = {"name": "a:b/m", "version": versions[1]}
        return http.post("/v1/groups/a:b/m:link", json=body, headers=headers)

    assert roll_back(versions[1]).json()["title"] == "Conflict"
    assert roll_back(versions[2]).json()["version"] > versions[2]
    assert http.get("/v1/data/a:b/m/w?format=json").json() == [1]


def test_an_alias_and_mistakes(http):
    put(http, 5)
    assert http.post("/v1/groups/a:b/m:link", json={"name": "n", "keep": 2}).json()["name"] == "n"
    assert http.get("/v1/data/n/w?format=json").json() == [5]
    for body in ({}, {"name": "n", "by_once": True}, {"name": "n", "keep": 0}, {"name": 1}):
        assert http.post("/v1/groups/a:b/m:link", json=body).status_code == 400
    assert http.post("/v1/groups/missing:link", json={"name": "n"}).status_code == 404
    assert http.get("/v1/history/missing").status_code == 404
    assert len(http.get("/v1/history/n").json()) == 1
