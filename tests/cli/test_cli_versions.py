"""`history`, `link` and `rollback`."""

import numpy as np
import pytest
from command_line import cli_fixture, flags_fixture  # noqa: F401
from safetensors.numpy import save

pytestmark = pytest.mark.parametrize("path", ["embedded", "http"])


def test_history_and_rollback(cli, store):
    assert cli("load", "-", "m", "--keep", 3, stdin=save({"w": np.array([0])})).status == 0
    first = store.get_group("m").version
    second = store.put_group("m", {"w": [1]}, attrs={"step": 1}).version
    assert [entry["version"] for entry in cli("history", "m", "--json").json] == [second, first]
    assert cli("history", "m").rows[1] == f'{second} 64 B {{"step": 1}}'
    assert cli("rollback", "m").text.endswith(f"the same as version {first} of m\n")
    assert store["m/w"].item() == 0
    assert cli("rollback", "m", second, "--json").json["version"] == store.get_group("m").version
    assert store["m/w"].item() == 1


def test_link(cli, store):
    first = store.put_group("m", {"w": [0]}, keep=2).version
    store.put_group("m", {"w": [1]})
    assert cli("link", "m", "production", "--version", first, "--keep", 2).status == 0
    assert cli("link", "m", "production", "--json").json["members"] == 1
    assert (store["production/w"].item(), len(store.history("production"))) == (1, 2)
    assert "version" in cli("link", "m", "production", "--if-version", 0).refusal()


def test_mistakes(cli, store):
    version = store.put_group("m", {"w": [0]}).version
    assert "keeps no earlier version" in cli("rollback", "m").refusal()
    assert str(version + 1) in cli("rollback", "m", version + 1).refusal()
    assert "only a group keeps" in cli("load", "-", "x", "--keep", 2, stdin=b"[1]").refusal()
    assert "missing" in cli("history", "missing").refusal()
    assert store.get_group("m").version == version
