"""`backup` and `restore`: what comes back, and what survives a failure."""

import json
import time
from contextlib import nullcontext, suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import cli_fixture, flags_fixture, invoke  # noqa: F401
from safetensors.numpy import load_file

import tensorwell as tw
from harness import MiB, empty_out
from tensorwell_service.backup import backing_up, files

GRID = np.arange(24.0).reshape(2, 3, 4)
POINT = np.dtype([("day", "M8[D]"), ("city", "U3")])

on_one_path = pytest.mark.parametrize("path", ["embedded"])


def stock(store):
    """A name of every kind."""
    x = store.put("x", GRID, attrs={"unit": "m"}, ttl=3600)
    store.link("alias", x)
    store.link("views/row", x[1, 0], attrs={"of": "x"})
    store.link("views/bits", x.view("int64"))
    store.link("turned", store.tensor(GRID).permute(2, 0, 1))
    store.link("sparse", store.tensor(GRID)[:, 1:, ::2])
    store.link("vast", store.ones(1).expand(1 << 20, 1 << 20))
    store.link("windows", store.arange(10).as_strided((7, 4), (1, 1)))
    store.link("one", store.arange(10)[7])
    halves = store.arange(8.0)
    store.link("left", halves[:3])
    store.link("right", halves[5:])
    store.randn(3, 5, 256, 256, memory_format="channels_last", name="large")
    store.empty(0, 3, name="log").append_([[1, 2, 3], [4, 5, 6]])
    store.arange(6, dynamism="bounded", name="bounded").resize_(2)
    store.zeros(2, dynamism="static", dtype="complex32", name="static")
    store.empty(5, 2, deferred=True, name="deferred")
    store.empty(1 << 30, 2, device="meta", name="meta")
    store.empty(0, 4, name="empty")
    store.put("__metadata__", np.array([("2024-01-05", "Rio")], POINT))
    store.put("disk/x", GRID, device="disk")
    store.link("disk/row", store["disk/x"][1])

    for step in range(4):
        members = {"w": GRID + step, "tied": GRID, "also": GRID, "none": np.zeros(0)}
        group = store.put_group("model", members, keep=3, key=f"k{step}", attrs={"step": step})
    store.link("best", store.get_group("model", version=store.history("model")[1].version))
    store.link("w", group["w"][1])
    store.link("orphan", store.put_group("gone", {"a": [1], "b": GRID})["b"])
    store.delete_group("gone")
    store.put_group("disk/group", {"a": GRID}, device="disk", ttl=3600)
    store.put_group("g", {"k" * 510: [1]})
    store.once("once", lambda: {"a": [1]}, key="v1")
    store.put_state("state", {"lr": 3e-4, 1: (None, GRID), "text": tw.records(["a", "bc"])})

    table = store.table("jobs", {"n": "int64"}, rows=4, attrs={"team": "a"}, ttl=3600)
    table.extend({"n": [0, 1, 2]}, priority=[1, 2, 3])
    table.extend({"n": [3, 4]})
    with table.reader("workers").take(2):
        pass


def described(store):
    """All that a restore must bring back. Names of one storage get the same number."""
    storages = {}

    def common(entry):
        handle = getattr(entry._handle, "whole", entry._handle)
        number = storages.setdefault(handle.storage.id, len(storages))
        expires = handle.expires and round(handle.expires - started, -2)
        return number, entry.attrs, expires, handle.role, handle.storage.device.name

    def of_tensor(x):
        has_data = x.state == "allocated" and x.name != "vast"
        layout = x._handle.layout
        where = layout if x.name != "orphan" else None
        return common(x), where, x.state, x.dynamism if where else None, has_data and x.digest()

    def of_group(name):
        versions = [store.get_group(name, version=it.version) for it in store.history(name)]
        return [(common(it), it.key, it._handle.by_once, it._handle.members) for it in versions]

    started = time.time()
    found = {info.name: of_group(info.name) for info in store.list_groups()}
    found |= {name: of_tensor(store[name]) for name in store}
    for info in store.list_tables():
        table = store.table(info.name)
        rows = table.sample(50, seed=1, prioritized=True)
        found[info.name] = (common(table), rows.ids.tolist(), rows["n"].tolist(), table.readers())
    return found


@pytest.fixture
def new_store(directory, tmp_path):
    """An empty store elsewhere, and the command line for it."""
    with tw.open(directory, disk_dir=tmp_path / "disk") as store:
        yield store, lambda *arguments: invoke(*arguments, "--dir", directory)


def test_every_name_comes_back(cli, store, tmp_path):
    stock(store)
    before = described(store)
    made = cli("backup", tmp_path, "--json").json
    empty_out(store)
    assert cli("restore", tmp_path, "--json").json["names"] == made["names"]
    assert described(store) == before

    store["alias"][1, 0, 0] = -1
    assert store["views/row"][0].item() == -1
    assert store["vast"][5, 5].item() == 1
    assert len(store["log"].append_([7, 8, 9])) == 3
    assert store["bounded"].resize_(6).shape == (6,)
    with pytest.raises(tw.InvalidArgument, match="bound"):
        store["bounded"].resize_(7)
    store.put_group("model", {"w": [0]})
    assert [entry.attrs for entry in store.history("model")] == [{}, {"step": 3}, {"step": 2}]
    assert list(store.get_state("state")["text"]) == ["a", "bc"]
    assert store.table("jobs").add({"n": 5}) == 5


@on_one_path
def test_other_tools_open_the_files(cli, store, tmp_path):
    store.link("turned", store.tensor(GRID).permute(2, 0, 1))
    large = store.rand(MiB, name="a/large")
    store.put_group("model", {"w": GRID})
    cli("backup", tmp_path)
    found = {}
    for file in tmp_path.glob("*/*.safetensors"):
        found |= load_file(file)
    np.testing.assert_equal(
        found, {"turned": GRID.transpose(2, 0, 1), "a/large": large.numpy(), "w": GRID}
    )


@on_one_path
@pytest.mark.slow
def test_many_names_and_members(cli, store, tmp_path, new_store, monkeypatch):
    monkeypatch.setattr(files, "_MEMBERS_IN_A_FILE", 700)
    members = {f"m{n}": np.array(n) for n in range(2500)}
    store.put_group("a", members | {"tied": members["m0"]})
    for n in range(1100):
        store.put(f"a{n}", n)
    assert cli("backup", tmp_path / "b", "--json").json["names"] == 1101
    assert len(list(tmp_path.glob("b/*/*.safetensors"))) == 6
    other, other_cli = new_store
    other_cli("restore", tmp_path / "b")
    assert [other.read(f"a{n}") for n in range(1100)] == list(range(1100))
    group = other.get_group("a").numpy()
    assert group.pop("tied") is group["m0"]
    assert group == members


@on_one_path
def test_a_store_with_names_is_left_alone(cli, store, tmp_path):
    store.put("x", 1)
    cli("backup", tmp_path)
    store.put("x", 2)
    assert "has names" in cli("restore", tmp_path).refusal()
    assert cli("restore", tmp_path, "--if-empty", "--json").json == {"backup": None, "names": 0}
    assert store.read("x") == 2


def test_with_no_backup_yet(tmp_path, directory):
    assert "no backup" in invoke("restore", tmp_path / "b", "--dir", directory).refusal()
    assert not directory.exists()
    assert "no store" in invoke("backup", tmp_path / "b", "--dir", directory).refusal()
    flags = ("--dir", directory, "--if-empty", "--capacity", "8MiB")
    assert invoke("restore", tmp_path / "b", *flags).status == 0
    with tw.open(directory) as store:
        assert store.usage().capacity == 8 * MiB


@on_one_path
def test_what_has_expired_stays_away(cli, store, tmp_path, new_store, monkeypatch):
    store.link("row", store.put("x", GRID, ttl=100)[1])
    store.link("member", store.put_group("g", {"a": GRID}, ttl=100)["a"])
    store.table("t", {"n": "int8"}, rows=1, ttl=100)
    cli("backup", tmp_path / "b")
    other, other_cli = new_store
    later = time.time() + 200
    with monkeypatch.context() as patch:
        patch.setattr("tensorwell_service.backup.builder.time", SimpleNamespace(time=lambda: later))
        assert other_cli("restore", tmp_path / "b", "--json").json["names"] == 2
    assert {name: other[name].tolist() for name in other} == {
        "member": GRID.tolist(),
        "row": GRID[1].tolist(),
    }


@on_one_path
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
def test_a_damaged_backup_restores_nothing(cli, store, tmp_path, new_store, damage, pattern):
    store.put("x", GRID)
    cli("backup", tmp_path / "b")
    [file] = tmp_path.glob(f"b/*/{pattern}")
    data = file.read_bytes()
    file.unlink()
    if damage != "remove":
        file.write_bytes(data[:-1] + (b"" if damage == "cut" else b"\xaa"))
    other, other_cli = new_store
    assert file.name in other_cli("restore", tmp_path / "b", "--if-empty").refusal()
    assert list(other) == []


@on_one_path
def test_a_restore_that_does_not_fit_changes_nothing(cli, store, tmp_path, directory):
    store.put_group("small", {"a": GRID})
    store.ones(4 * MiB, name="large")
    cli("backup", tmp_path)
    with tw.open(directory, capacity="8MiB") as other:
        assert "capacity" in invoke("restore", tmp_path, "--dir", directory).refusal()
        assert (list(other), other.list_groups()) == ([], [])
    assert "nothing in memory" in invoke("backup", tmp_path, "--dir", directory).refusal()


@on_one_path
def test_only_a_store_that_had_the_data_removes_its_backup(cli, store, tmp_path, new_store):
    def backups():
        return sorted(path.name for path in (tmp_path / "b").iterdir())

    other, other_cli = new_store
    store.put("x", 1)
    for _ in range(2):
        cli("backup", tmp_path / "b")
    assert backups() == ["backup-000002"]
    other.put("y", 2)
    assert "so it is kept" in other_cli("backup", tmp_path / "b").errors
    assert backups() == ["backup-000002", "backup-000003"]
    other.delete("y")
    other_cli("restore", tmp_path / "b/backup-000002")
    other_cli("backup", tmp_path / "b")
    assert (backups(), list(other)) == (["backup-000004"], ["x"])
    assert json.loads((tmp_path / "b/backup-000004/manifest.json").read_text())["format"] == 2


def test_the_disk_device_is_newer_than_any_backup(tmp_path, directory):
    flags = ("--disk-dir", tmp_path / "disk", "--dir")
    with tw.open(directory, disk_dir=tmp_path / "disk") as store:
        for name in ("changed", "deleted"):
            store.put(name, 1, device="disk")
        store.put("memory", 1)
        store.put("moved", 1)
        assert invoke("backup", tmp_path / "b", *flags, directory).status == 0
        assert (
            invoke("backup", tmp_path / "c", "--skip-disk", "--json", *flags, directory).json[
                "names"
            ]
            == 2
        )
        store.put("changed", 2, device="disk")
        store.put("moved", 2, device="disk")
        store.delete("deleted")
    rebooted = directory.with_name("rebooted")
    assert (
        "taken 1 name" in invoke("restore", tmp_path / "b", "--if-empty", *flags, rebooted).errors
    )
    with tw.open(rebooted) as store:
        assert {name: store.read(name) for name in store} == {"changed": 2, "memory": 1, "moved": 2}


@pytest.mark.parametrize("through", ["dir", "url"])
def test_tokens_work_again_and_only_their_hashes_are_kept(serve, directory, tmp_path, through):
    old = directory.with_name("old")
    with tw.open(old) as store:
        store.put("team/x", 1)
    token = invoke("token", "create", "--prefix", "team/", "--dir", old, "--json").json["token"]
    invoke("backup", tmp_path / "a", "--dir", old)
    assert token not in (tmp_path / "a/backup-000001/manifest.json").read_text()

    server = serve()
    flags = (
        ["--url", server.url, "--token", server.token] if through == "url" else ["--dir", directory]
    )
    assert invoke("restore", tmp_path / "a", *flags).status == 0
    with tw.connect(server.url, token, shared_memory=False) as store:
        assert store.read("team/x") == 1
        with pytest.raises(tw.Unauthorized):
            store.put("other", 1)
    assert invoke("backup", tmp_path / "b", *flags).status == 0
    manifests = [json.loads(file.read_text()) for file in tmp_path.glob("*/*/manifest.json")]
    assert manifests[0]["tokens"] == manifests[1]["tokens"]
    assert (
        "token" in invoke("backup", tmp_path / "b", "--url", server.url, "--token", token).refusal()
    )


@on_one_path
def test_limits_hold_again(cli, store, tmp_path, directory):
    limits = {"cache/": (4 * MiB, True), "team/": (8 * MiB, False)}
    try:
        for prefix, (size, evict) in limits.items():
            store.set_limit(prefix, size, evict=evict)
            for n in range(4):
                store.zeros(MiB, dtype="uint8", name=f"{prefix}{n}")
        cli("backup", tmp_path)
    finally:
        for prefix in limits:
            store.set_limit(prefix, None)
    invoke("restore", tmp_path, "--dir", directory)
    with tw.open(directory) as other:
        assert {it.prefix: (it.size, it.evict) for it in other.limits()} == limits
        assert list(other) == list(store)
        with pytest.raises(tw.OutOfMemory, match="team/"):
            other.zeros(5 * MiB, dtype="uint8", name="team/more")


@on_one_path
def test_a_table_that_there_is_no_room_to_copy(cli, store, tmp_path, new_store, monkeypatch):
    no_room = SimpleNamespace(memory_room=lambda: SimpleNamespace(free=0))
    monkeypatch.setattr("tensorwell._files.tables.host", no_room)
    table = store.table("t", {"n": "int64", "frame": ("uint8", (MiB,))}, rows=10)
    store.table("empty", {"n": "int64", "none": ("uint8", (0,))}, rows=1)

    def add(n):
        table.add({"n": n, "frame": np.full(MiB, n, "uint8")}, priority=n)

    for n in range(14):
        add(n)
    assert cli("backup", tmp_path / "b").status == 0

    def add_while_writing(_):
        add(0)

    with monkeypatch.context() as patch:
        patch.setattr(backing_up, "progress_bar", lambda *_: nullcontext(add_while_writing))
        overtaken = cli("backup", tmp_path / "b")
    assert overtaken.status == 1
    assert "pause its writers" in overtaken.errors

    other, other_cli = new_store
    other_cli("restore", tmp_path / "b/backup-000001")
    rows = other.table("t").latest(10)
    assert (
        rows.ids.tolist() == rows["n"].tolist() == rows["frame"][:, -1].tolist() == [*range(4, 14)]
    )


def test_a_full_store_fits_again(tmp_path, directory):
    with tw.open(directory, capacity="16MiB") as store:
        store.link("turned", store.ones(1024, 2048).t())
        for size in (MiB, 4096):
            with suppress(tw.OutOfMemory):
                for n in count():
                    store.ones(size, dtype="uint8", name=f"{size}/{n}")
        names = list(store)
    invoke("backup", tmp_path, "--dir", directory)
    other = directory.with_name("other")
    assert invoke("restore", tmp_path, "--dir", other, "--capacity", "16MiB").status == 0
    with tw.open(other) as store:
        assert list(store) == names
