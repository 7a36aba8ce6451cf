"""`backup` and `restore` as real processes: beside writers, at a terminal, and killed."""

import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from command_line import EXECUTABLE, Terminal, invoke

import tensorwell as tw
from harness import MiB, eventually
from tensorwell_core import dtypes
from tensorwell_service.backup import folder as folders
from tensorwell_service.backup.files import Writer


def killed_at(call, count, *arguments):
    """Run a command in a child that is killed at that call of a function. Was it?"""
    if pid := os.fork():
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    try:
        owner, name = call
        original, calls = getattr(owner, name), iter(range(1, 1 << 30))

        def counting(*given, **options):
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*given, **options)

        setattr(owner, name, counting)
        invoke(*arguments)
    finally:
        os._exit(0)


def stock(store, value):
    store.link("row", store.full((2, 3), value, name="x")[1])
    for step in (0, value):
        store.put_group("g", {"a": step}, keep=2)


def values(store):
    return {name: int(store.read(name).max()) for name in store}


def test_a_killed_backup_leaves_the_previous_one_or_the_new(directory, tmp_path):
    with tw.open(directory) as store:
        stock(store, 1)
        invoke("backup", tmp_path, "--dir", directory)
        store.delete("row")
        store.delete("x")
        stock(store, 2)
    seen = []
    for count in range(1, 50):
        was_killed = killed_at((os, "fsync"), count, "backup", tmp_path, "--dir", directory)
        other = directory.with_name(f"other{count}")
        assert invoke("restore", tmp_path, "--dir", other).status == 0
        with tw.open(other) as store:
            [value] = set(values(store).values())
            seen.append(value)
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert (seen[0], seen[-1], len(list(tmp_path.iterdir()))) == (1, 2, 1)


def test_a_first_backup_that_was_killed_is_not_restored(directory, tmp_path):
    with tw.open(directory) as store:
        stock(store, 1)
    assert killed_at((os, "fsync"), 1, "backup", tmp_path, "--dir", directory)
    refusal = invoke("restore", tmp_path, "--if-empty", "--dir", directory.with_name("other"))
    assert (refusal.status, "cut short" in refusal.errors) == (1, True)


@pytest.mark.slow
def test_a_killed_restore_is_finished_by_the_next(directory, tmp_path):
    from tensorwell_core.store.engine import Engine

    with tw.open(directory) as store:
        stock(store, 1)
    invoke("backup", tmp_path, "--dir", directory)
    unfinished = 0
    for count in range(1, 100):
        flags = ("--dir", directory.with_name(f"other{count}"))
        if not killed_at((Engine, "run"), count, "restore", tmp_path, *flags):
            break
        with tw.open(flags[1]) as store:
            assert "g/a" not in store or store.read("g/a") == 1
            assert invoke("backup", tmp_path, *flags).status == 1
            if "~restore" in store:
                unfinished += 1
                store.put("x", 5)
            expected = {"g/a": 1, "row": 1, "x": 5 if "x" in store else 1}
            assert invoke("restore", tmp_path, "--if-empty", *flags).status == 0
            assert (values(store), len(store.history("g"))) == (expected, 2)
    assert unfinished > 8


def test_one_at_a_time(directory, tmp_path):
    with tw.open(directory) as store, folders.locked(tmp_path, to_write=False):
        store.put("x", 1)
        assert "another backup" in invoke("backup", tmp_path, "--dir", directory).refusal()


@pytest.mark.parametrize("path", ["shared_memory", "http"])
def test_each_name_is_of_one_version(store, server, directory, tmp_path, path, monkeypatch):
    if path == "http":
        monkeypatch.setattr("tensorwell_core.store.directory.read_note", lambda *_: None)
    filled = store.zeros(MiB, dtype="int32", name="filled")
    log = store.zeros(0, dtype="int64", name="log")
    stop = threading.Event()

    def write():
        for step in range(1, 1 << 30):
            filled.fill_(step)
            log.append_(step).fill_(step)
            store.put("replaced", np.full(step % 9 + 1, step), attrs={"step": step})
            store.put_group("g", {"a": step, "b": step}, keep=3, attrs={"step": step})
            if stop.is_set():
                break

    writer = threading.Thread(target=write)
    writer.start()
    try:
        eventually(lambda: "g" in store)
        for attempt in range(4):
            flags = ("--url", server.url, "--token", server.token)
            assert invoke("backup", tmp_path / str(attempt), *flags).status == 0
    finally:
        stop.set()
        writer.join()
    monkeypatch.undo()
    for attempt in range(4):
        other = directory.with_name(f"other{attempt}")
        invoke("restore", tmp_path / str(attempt), "--dir", other)
        with tw.open(other) as restored:
            assert np.ptp(restored.read("filled")) == 0
            rows = restored.read("log")
            assert rows[-1] == len(rows)
            assert set(restored.read("replaced")) == {restored["replaced"].attrs["step"]}
            group = restored.get_group("g")
            assert group["a"].item() == group["b"].item() == group.attrs["step"]


@pytest.mark.slow
def test_progress_shows_at_a_terminal(directory, tmp_path):
    with tw.open(directory) as store:
        store.ones(MiB, name="x")
    runs = {"backup": (directory, "backing up"), "restore": (directory.with_name("b"), "restoring")}
    for command, (place, label) in runs.items():
        with Terminal(EXECUTABLE, command, tmp_path, "--dir", place) as terminal:
            eventually(lambda: "1 name" in terminal.shown, 60)
            assert label in terminal.shown
            assert "4.0/4.0 MiB" in terminal.shown


def restored_names(folder, directory):
    other = directory.with_name("other")
    outcome = invoke("restore", folder, "--dir", other)
    assert outcome.status == 0
    with tw.open(other) as store:
        return sorted([*store, *(table.name for table in store.list_tables())]), outcome.errors


@pytest.mark.parametrize("through", ["directory", "service"])
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 0)], ids=["rm", "cut"])
def test_a_damaged_name_costs_neither_the_rest_nor_its_last_backup(
    serve, directory, tmp_path, monkeypatch, harm, through
):
    def back_up():
        with monkeypatch.context() as patched:
            if through == "service":  # or the command would map the store
                patched.setattr("tensorwell_core.store.directory.read_note", lambda *_: None)
            outcome = invoke("backup", tmp_path / "b", *flags)
        return outcome, sorted(int(path.name[-6:]) for path in (tmp_path / "b").iterdir())

    flags = ("--dir", directory)
    with tw.open(directory) as store:
        store.ones(MiB, name="x")
        store.put_group("g", {"a": np.ones(MiB)})
        for length in (MiB, 1):
            store.put_group("h", {"a": np.ones(length)}, keep=2)
        store.table("t", {"a": "int64"}, rows=MiB)
    if through == "service":
        server = serve()
        flags = ("--url", server.url, "--token", server.token)
    assert back_up()[0].status == 0
    for file in directory.glob("store-*/storages/*"):
        if file.stat().st_size > MiB:
            harm(file)
    with tw.open(directory) as store:
        store.put("new", 1)
        for number in (2, 3):
            outcome, backups = back_up()
            assert (outcome.status, backups) == (1, [1, number])
        names, notices = restored_names(tmp_path / "b", directory)
        assert names == ["h/a", "new"]
        for name in "xght":
            assert f"lacks {name!r}" in outcome.errors
            assert f"lacks {name!r}" in notices
            store.delete_prefix(name)
    outcome, backups = back_up()
    assert (outcome.status, backups) == (0, [4])


def test_a_dtype_whose_package_is_missing_costs_only_its_names(directory, tmp_path, monkeypatch):
    plugin = tw.DType("posit16", np.dtype([("posit", "u2")]), bytes(2))
    with monkeypatch.context() as patched, tw.open(directory) as store:
        patched.setattr(dtypes, "_plugins", lambda: dtypes._Plugins({plugin.name: plugin}, ""))
        store.put_group("g", {"a": store.empty(3, dtype=plugin, name="x")})
        store.put("plain", 1)
    command = [EXECUTABLE, "backup", tmp_path, "--dir", directory]
    done = subprocess.run(command, capture_output=True, check=False)
    assert (done.returncode, done.stderr.count(b"install that package")) == (1, 2)
    assert restored_names(tmp_path, directory)[0] == ["plain"]


def test_what_is_renamed_or_changes_kind_meanwhile_is_there(directory, tmp_path, monkeypatch):
    with tw.open(directory) as store:
        for name in ("first", "group", "to_tensor"):
            store.put_group(name, {"a": 1})
        for name in ("tensor", "to_group", "deleted"):
            store.put(name, 1)
        store.table("table", {"a": "int64"}, rows=1)
        add_members = Writer.add_members

        def change_and_add(*arguments):
            monkeypatch.undo()
            for name in ("first", "group", "tensor", "table"):
                store.rename(name, f"new/{name}")
            for name in ("to_tensor", "to_group", "deleted"):
                store.delete_prefix(name)
            store.put("to_tensor", 2)
            store.put_group("to_group", {"a": 2})
            return add_members(*arguments)

        monkeypatch.setattr(Writer, "add_members", change_and_add)
        assert invoke("backup", tmp_path, "--dir", directory).status == 0
    expected = ["first/a", "new/group/a", "new/table", "new/tensor", "to_group/a", "to_tensor"]
    assert restored_names(tmp_path, directory)[0] == expected


def test_a_prefix_that_was_past_its_limit_comes_back_into_the_same_store(directory, tmp_path):
    with tw.open(directory) as store:
        store.ones(MiB, name="a/x")
        store.set_limit("a/", MiB)
        invoke("backup", tmp_path, "--dir", directory)
        store.delete("a/x")
        assert invoke("restore", tmp_path, "--dir", directory).status == 0
        assert (list(store), [limit.size for limit in store.limits()]) == (["a/x"], [MiB])


@pytest.mark.parametrize("is_new", [False, True], ids=["same store", "new store"])
def test_a_killed_restore_leaves_no_name_without_its_limit(directory, tmp_path, is_new):
    with tw.open(directory) as store:
        store.set_limit("a/", 4 * MiB)
        for name in ("a/x", "a/y"):
            store.put(name, 1)
        invoke("backup", tmp_path, "--dir", directory)
        store.delete_prefix("a/")
    target = directory.with_name("other") if is_new else directory
    assert killed_at((tw.Store, "rename"), 2, "restore", tmp_path, "--dir", target)
    with tw.open(target) as store:
        assert len(store.list("a/")) == 1
        with pytest.raises(tw.OutOfMemory, match="limit"):
            store.ones(5 * MiB, dtype="uint8", name="a/large")


def test_a_limit_gives_way_only_to_the_name_that_was_past_it(directory, tmp_path):
    with tw.open(directory) as store:
        for _ in range(2):
            store.put_group("a/g", {"w": np.ones(MiB, np.uint8)}, keep=2)
        store.set_limit("a/", MiB)
        used = store.usage("a/").used
        invoke("backup", tmp_path, "--dir", directory)
        store.delete_prefix("a/")
        assert killed_at((tw.Store, "rename"), 2, "restore", tmp_path, "--dir", directory)
        assert [limit.size for limit in store.limits()] == [used]
        assert invoke("restore", tmp_path, "--dir", directory).status == 0
        assert (len(store.history("a/g")), store.limits()[0].size) == (2, MiB)


@pytest.mark.parametrize("through", ["directory", "service"])
def test_a_token_that_the_store_has_revoked_stays_revoked(serve, directory, tmp_path, through):
    server = serve()
    flags = ("--url", server.url, "--token", server.token)
    flags = flags if through == "service" else ("--dir", directory)

    def create():
        return invoke("token", "create", "--prefix", "a/", *flags, "--json").json

    kept, revoked = create(), create()
    assert invoke("backup", tmp_path, *flags).status == 0
    assert invoke("token", "revoke", revoked["id"], *flags).status == 0
    later = create()  # which sweeps the list
    assert invoke("restore", tmp_path, *flags).status == 0
    listed = invoke("token", "list", *flags, "--json").json
    assert [grant["id"] for grant in listed] == [kept["id"], later["id"]]
    with pytest.raises(tw.Unauthorized):
        tw.connect(server.url, revoked["token"], shared_memory=False)
    assert "no such token" in invoke("token", "revoke", revoked["id"], *flags).refusal()
