"""Tables on the command line."""

import pytest
from command_line import cli_fixture, flags_fixture  # noqa: F401

from tabular import fields, held, rows


@pytest.fixture(autouse=True)
def a_table(store):
    table = store.table("q/jobs", fields(), 1000, "wait")
    table.extend(rows([5, 6, 7]))
    with table.reader("workers").take():
        pass


def test_ls_and_info(cli, store):
    store.zeros(1, name="q/x")
    assert cli("ls", "-q").rows == ["q/jobs", "q/x"]
    assert cli("ls").rows[1].startswith("q/jobs 1,000 rows table ")
    shown = cli("info", "q/jobs").rows
    assert {"kind table", "when_full wait", "length 3", "body (4,) int64"} < set(shown)
    assert shown[-2:] == ["READER POSITION READY TAKEN", "workers 1 2 0"]
    described = cli("info", "q/jobs", "--json").json
    assert described["readers"] == {"workers": {"position": 1, "ready": 2, "taken": 0}}
    assert "is a table" in cli("info", "q/jobs", "--stats").refusal(2)
    assert "is a table" in cli("get", "q/jobs").refusal()


def test_save_load_and_rm(cli, store, tmp_path):
    assert cli("save", "q/jobs", tmp_path / "jobs.safetensors").text
    assert "a table with 3 rows" in cli("load", tmp_path / "jobs.safetensors", "copy").text
    assert held(store.table("copy")) == {0: 5, 1: 6, 2: 7}
    assert cli("rm", "-r", "q", "copy", "--json").json == {"removed": ["q/jobs", "copy"]}
