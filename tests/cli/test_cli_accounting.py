"""`limit`, `du`, `holders` and `mv`, on every path to a store."""

import os

import numpy as np
from command_line import cli_fixture, flags_fixture  # noqa: F401

MEBIBYTE = np.zeros(1 << 20, np.uint8)


def test_limit_sets_shows_and_lifts(cli, store):
    store.put("a/x", MEBIBYTE)
    heading, first = "PREFIX LIMIT USED WHEN FULL EVICTED", "a/ 4 MiB 1 MiB (25%) refuse"
    assert cli("limit", "a/", "4MiB").rows == [heading, first]
    cli("limit", "c/", "1G", "--evict")
    assert cli("limit").rows == [heading, first, "c/ 1 GiB 0 B (0%) evict 0"]
    assert cli("limit", "c", "--json").json[0]["size"] == 1 << 30
    assert cli("usage", "a/").rows[:2] == ["capacity 4 MiB", "used 1 MiB (25%)"]
    assert "needs a size" in cli("limit", "a/", "--evict").refusal(2)
    assert "empty" in cli("limit", "", "1M", "--evict").refusal(2)
    assert "'much'" in cli("limit", "a/", "much").refusal()
    assert cli("limit", "a/", "none").text == cli("limit", "c/", "None").text == ""
    assert "no limit" in cli("limit", "a/", "none").refusal()
    assert store.limits() == []


def test_du_looks_one_step_below_a_prefix(cli, store):
    store.put("run/a/x", MEBIBYTE)
    store.put_group("run/model", {"w": MEBIBYTE, "b": MEBIBYTE.copy()})
    heading, total = "MEMORY TENSORS NAME", "3 MiB 3 (total)"
    assert cli("du").rows == [heading, "3 MiB 3 run/", total]
    assert cli("du", "run").rows == [heading, "2 MiB 2 run/model", "1 MiB 1 run/a/", total]
    store.put("saved", MEBIBYTE, device="disk")
    assert cli("du").rows[0] == "MEMORY DISK TENSORS NAME"
    assert cli("du", "run/a/", "--json").json["items"][0]["name"] == "run/a/x"


def test_holders_names_who_keeps_what_was_deleted(cli, store):
    kept = store.put("x", MEBIBYTE)
    assert cli("holders", "x", "--json").json[0]["nbytes"] == kept.nbytes
    store.delete("x")
    heading, row = cli("holders").rows
    assert heading == "UNNAMED ALL STORAGES HOLDER"
    assert row.startswith("1 MiB 1 MiB 1 ")
    assert str(os.getpid()) in row
    assert "nothing is named 'x'" in cli("holders", "x").refusal()


def test_mv(cli, store):
    store.put("x", [1])
    store.put_group("g", {"w": [2]})
    assert cli("mv", "g", "models/g").text == ""
    assert "taken" in cli("mv", "x", "models/g").refusal()
    assert list(store) == ["models/g/w", "x"]
