"""Attributes, state and records on the command line."""

import numpy as np
from command_line import cli_fixture, flags_fixture  # noqa: F401

import tensorwell as tw


def test_attributes(cli, store):
    assert cli("put", "x", "--attrs", '{"units": "µm\\u001b"}', stdin=b"[1]").text
    assert store["x"].attrs == cli("attrs", "x").json == {"units": "µm\x1b"}
    assert 'attrs {"units": "µm\\u001b"}' in cli("info", "x").rows
    assert cli("attrs", "x", '{"step": 2}').text == ""
    assert cli("info", "x", "--json").json["attrs"] == store["x"].attrs == {"step": 2}
    store.put_group("group", {"x": [1]}, attrs={"a": 1})
    assert cli("attrs", "group").json == cli("info", "group", "--json").json["attrs"] == {"a": 1}
    assert "never change" in cli("attrs", "group", "{}").refusal()
    assert "attrs" in cli("attrs", "x", "[]").refusal()
    assert "is named 'y'" in cli("attrs", "y").refusal()


def test_state_and_records(cli, store):
    store.put_state("run", {"step": 3, "w": np.ones(2), "r": tw.records(["a", np.arange(2), "c"])})
    assert cli("get", "run").json == {
        "step": 3,
        "w": {"tensor": "run/w", "dtype": "float64", "shape": [2]},
        "r": {"records": "run/r", "length": 3},
    }
    assert cli("get", "run/r", "--json").json == ["a", [0, 1], "c"]
    assert cli("get", "run/r", "-i", "[2,0]").json == ["c", "a"]
    assert cli("get", "run/w", "--json").json == [1, 1]
