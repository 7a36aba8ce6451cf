"""From format 1 to format 2: killed at any step, and beside processes of the older Tensorwell."""

import itertools
import os
import shutil
import signal
import sqlite3
import struct
from contextlib import closing

import pytest
from processes import Child, at_step, insides_of

import tensorwell as tw
from harness import ROOT, python, shared_folder
from tensorwell_core.store.fsck import Report, check

FORMAT_1 = ROOT / "tests/fixtures/store-format-1"


def described(store):
    return [(entry.name, entry.shape, entry.version) for entry in store.list()]


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_a_killed_migration_loses_nothing(directory, stride):
    def open_and_die(path, step):
        with at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            tw.open(path)

    with tw.open(shutil.copytree(FORMAT_1, directory)) as store:
        expected = described(store), store.read("log").tolist()
    for step in itertools.count(1, stride):
        with shared_folder() as folder:
            path = shutil.copytree(FORMAT_1, folder / "store")
            with Child(open_and_die, path, step) as child:
                fate = child.wait()
            with tw.open(path) as store, insides_of(path) as insides:
                assert (described(store), store.read("log").tolist()) == expected
                assert check(insides) == Report(11, 1, 9, 0, [], [])
                assert store.usage().capacity == 16 << 20
            assert not list(path.glob("store-*/catalog.db*"))
        if fate == "done":
            break
    assert step > 100


def test_a_store_that_an_older_process_has_open_is_refused_until_it_stops(directory):
    [catalog] = shutil.copytree(FORMAT_1, directory).glob("store-*/catalog.db")
    code = """
        import sqlite3
        catalog = sqlite3.connect(sys.argv[1])
        print(catalog.execute("SELECT count(*) FROM names").fetchall(), flush=True)
        sys.stdin.readline()
    """
    with python(code, catalog) as older:
        assert older.stdout.readline()
        with pytest.raises(tw.Conflict, match=f"stop its service.*process {older.pid}"):
            tw.open(directory)
        assert "format 1" in (directory / "format").read_text()
    with tw.open(directory) as store:
        assert len(store.list()) == 11


def test_an_idle_older_process_finds_nothing_to_go_by(directory):
    """It trusts what it remembers while the sequence is even and unchanged, and then reconnects."""
    [home] = shutil.copytree(FORMAT_1, directory).glob("store-*")
    os.link(home / "catalog.db", directory / "opened just before")
    tw.open(directory).close()
    assert struct.unpack_from("I", (home / "board").read_bytes())[0] & 1
    assert not (home / "catalog.db").exists()
    assert "format 2" in (directory / "format").read_text()
    with closing(sqlite3.connect(directory / "opened just before")) as catalog:
        assert not catalog.execute("SELECT * FROM sqlite_master").fetchall()


def test_a_nodes_copies_keep_their_roles(directory):
    [catalog] = shutil.copytree(FORMAT_1, directory).glob("store-*/catalog.db")
    with closing(sqlite3.connect(catalog)) as old, old:
        for lease, blob in (("\treplicas", 7), ("\tcache", 7), ("\tcache", 8)):
            old.execute("INSERT OR IGNORE INTO leases VALUES (?, 1e999)", (lease,))
            old.execute("INSERT INTO holds VALUES (?, ?, 2)", (lease, str(blob)))
            old.execute("UPDATE storages SET holds = holds + 1 WHERE id = 2")
    with insides_of(directory) as insides:
        assert insides.copies.roles() == {7: "replica", 8: "cache"}
        assert check(insides).repaired == []
