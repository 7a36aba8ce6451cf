"""`ls`, `info`, `usage` and `rm`, on every path to a store."""

import dataclasses

import numpy as np
import pytest
from command_line import cli_fixture, flags_fixture  # noqa: F401

from tensorwell_core.limits import MAX_PAGE_LENGTH

MEMBERS = {"w": np.ones((2, 2), "float16"), "deep/b": np.arange(3)}


def test_ls_gives_a_row_to_each_tensor_and_group(cli, store):
    x = store.zeros(512, 2, name="x", ttl=3 * 3600)
    group = store.put_group("model", MEMBERS)
    scalar = store.put("model.step", np.int8(7), device="disk")
    assert cli("ls").rows == [
        "NAME SHAPE DTYPE SIZE DEVICE VERSION EXPIRES",
        f"model 2 tensors group {group.nbytes} B shm {group.version}",
        f"model.step () int8 1 B disk {scalar.version}",
        f"x (512, 2) float32 4 KiB shm {x.version} in 3 h",
    ]


def test_ls_of_nothing(cli):
    assert len(cli("ls").rows) == 1
    assert cli("ls", "--json").json == []
    assert cli("ls", "-q").text == ""


def test_ls_looks_inside_a_group_when_asked(cli, store):
    store.put_group("model", MEMBERS)
    store.zeros(1, name="other")
    assert cli("ls", "-q", "mod").rows == ["model"]
    assert cli("ls", "-q", "model/").rows == ["model/deep/b", "model/w"]
    assert cli("ls", "-qa", "--json").json == ["model", "model/deep/b", "model/w", "other"]


@pytest.mark.parametrize("path", ["http"])
def test_json_agrees_with_the_rest_metadata(cli, store, http):
    store.link("x", store.rand(2, 3, dtype="bfloat16", seed=5).t()[1:], ttl=600)
    [record] = cli("ls", "--json").json
    assert cli("info", "x", "--json").json == record
    assert record.pop("kind") == "tensor"
    assert record.items() <= http.get("/v1/tensors/x").json().items()
    assert (record["shape"], record["strides"], record["offset"]) == ([2, 2], [1, 3], 1)


@pytest.mark.parametrize("path", ["http"])
def test_ls_goes_past_one_page(cli, store):
    keys = [f"{number:05}" for number in range(MAX_PAGE_LENGTH + 1)]
    store.put_group("many", dict.fromkeys(keys, np.zeros(1)))
    assert cli("ls", "-q", "many/").rows == [f"many/{key}" for key in keys]


@pytest.mark.parametrize("name", ["[bold]x[/bold]", "[/]", "-rf", "--json", "-", ":smile: é %s?#"])
def test_names_stay_text(cli, store, name):
    assert cli("put", "--", name, stdin=b"[1]").text.startswith(f"{name}: int64 (1,)")
    assert list(store) == [name]
    assert cli("ls").text.splitlines()[1].startswith(f"{name}  ")
    assert cli("info", "--", name).rows[0] == f"name {name}"
    assert cli("get", "--json", "--", name).json == [1]
    assert cli("rm", "--", name).text == ""
    assert repr(name) in cli("rm", "--", name).refusal()


@pytest.mark.parametrize("path", ["embedded"])
def test_columns_line_up_and_cut_nothing(cli, store):
    for name in ("ab", "n" * 500, "重み付き"):
        store.zeros(1, name=name)
    heading, short, long, wide = cli("ls").text.splitlines()
    assert heading.index("SHAPE") == short.index("(1,)") == wide.index("(1,)") + 4 == 10
    assert long.startswith("n" * 500 + "  (1,)")


def test_info_with_statistics(cli, store):
    store.zeros(1, name="x/child")
    x = store.empty(1000, name="x")
    x[:2] = [1, float("inf")]
    record = cli("info", "x", "--stats", "--json").json
    assert record["digest"] == x.digest()
    assert [record["stats"][key] for key in ("min", "max", "unwritten")] == [1, "inf", 998]
    rows = set(cli("info", "x", "--stats").rows)
    assert {"shape (1000,)", "nbytes 4,000 (3.9 KiB)", "unwritten 998"} <= rows


def test_info_of_a_group(cli, store):
    store.put_group("model", MEMBERS)
    store.zeros(1, name="model2")
    record = cli("info", "model", "--json").json
    assert (record["kind"], record["members"]) == ("group", 2)
    assert [member["name"] for member in record["tensors"]] == ["model/deep/b", "model/w"]
    assert cli("info", "model").rows[-1].startswith("model/w (2, 2) float16 8 B")
    assert cli("info", "model/w", "--json").json["dtype"] == "float16"
    assert "is a group" in cli("info", "model", "--stats").refusal(2)
    assert "no tensor or group is named 'mod'" in cli("info", "mod").refusal()


def test_usage(cli, store):
    store.zeros(1024, name="x")
    record = cli("usage", "--json").json
    assert record.keys() == dataclasses.asdict(store.usage()).keys()
    assert (record["named"], record["tensors"]) == (4096, 1)
    assert {"capacity 1 GiB", "named 4 KiB", "tensors 1"} <= set(cli("usage").rows)


def test_rm_goes_on_after_a_name_that_it_cannot_delete(cli, store):
    store.put_group("model", MEMBERS)
    store.put_group("kept", MEMBERS)
    store.zeros(1, name="x")
    result = cli("rm", "--json", "absent", "x", "kept/w", "a//b", "model")
    assert (result.status, result.data) == (1, b'{"removed": ["x", "model"]}\n')
    assert len(result.errors.splitlines()) == 3
    assert list(store) == ["kept/deep/b", "kept/w"]


def test_force_forgives_only_what_is_missing(cli, store):
    store.put_group("model", MEMBERS)
    assert cli("rm", "-f", "absent") == cli("rm", "-rf", "absent") == (0, b"", "")
    assert "whole" in cli("rm", "-f", "model/w").refusal()
    assert "whole" in cli("rm", "-rf", "model/deep").refusal()


def test_rm_of_a_tree_spares_its_neighbours(cli, store):
    for name in ("run", "run/a", "run/b/c", "run2", "run.log"):
        store.zeros(1, name=name)
    store.put_group("run/model", MEMBERS)
    store.put_group("runner", {"w": [1]})
    assert cli("rm", "-r", "run/", "--json").json["removed"] == ["run/model", "run/a", "run/b/c"]
    assert cli("rm", "-r", "run", "--json").json["removed"] == ["run"]
    for everything in ("", "/"):
        assert "empty" in cli("rm", "-r", everything).refusal()
    assert "at or under 'run'" in cli("rm", "-r", "run").refusal()
    assert list(store) == ["run.log", "run2", "runner/w"]
    assert cli("rm", "-r", "runner/", "--json").json["removed"] == ["runner"]


def test_rm_of_one_version(cli, store):
    versions = {"x": store.zeros(1, name="x").version, "g": store.put_group("g", MEMBERS).version}
    assert "one name" in cli("rm", "x", "g", "--if-version", 1).refusal(2)
    for name, version in versions.items():
        assert "was expected" in cli("rm", name, "--if-version", version + 9).refusal()
        assert cli("rm", name, "--if-version", version).status == 0
    assert list(store) == []
