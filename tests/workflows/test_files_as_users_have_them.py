"""Files as other tools write them, and folders with a past."""

import io
import json
import os
import stat
import tempfile
import threading
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

import tensorwell as tw

GRID = np.arange(12.0).reshape(3, 4)
INDEX = "model.safetensors.index.json"


def shard_by_hand(folder, index, shards):
    for name, members in shards.items():
        save_file(members, folder / name)
    weight_map = {key: name for name, members in shards.items() for key in members}
    (folder / index).write_text(json.dumps({"metadata": {"best": "a"}, "weight_map": weight_map}))


def test_metadata_are_not_ties(store, tmp_path):
    save_file({"3": GRID}, tmp_path / "a.safetensors", {"epoch": "3"})
    assert list(store.load(tmp_path / "a.safetensors", "g")) == ["3"]


def test_a_slice_that_save_model_dropped_is_not_invented(store, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    module = torch.nn.Module()
    module.register_buffer("qkv", torch.arange(6.0))
    module.register_buffer("k", module.qkv[2:4])
    save_model(module, str(tmp_path / "a.safetensors"))
    assert list(store.load(tmp_path / "a.safetensors", "g")) == ["qkv"]


def test_a_single_file_counts_for_more_than_an_older_index(store, tmp_path):
    store.put_group("g", {"a": GRID})
    store.save("g", tmp_path / INDEX)
    store.put_group("g", {"a": -GRID})
    store.save("g", tmp_path / "model.safetensors")
    assert store.load(tmp_path, "h")["a"].tolist() == (-GRID).tolist()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.safetensors", INDEX),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_save_that_an_older_file_would_hide_is_refused(store, tmp_path, old, new):
    store.put_group("g", {"a": GRID})
    store.save("g", tmp_path / old)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(tw.InvalidArgument, match=f"would take {old} instead"):
        store.save("g", tmp_path / new)
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("is_ours", [True, False])
def test_new_shards_get_the_old_ones_mode(store, tmp_path, is_ours):
    store.put_group("g", {"a": GRID, "b": -GRID})
    if is_ours:
        store.save("g", tmp_path / INDEX)
    else:
        shard_by_hand(tmp_path, INDEX, {"theirs.safetensors": {"a": GRID}})
    for file in tmp_path.iterdir():
        file.chmod(0o640 if file.name == INDEX else 0o600)
    store.save("g", tmp_path / INDEX, shard_size=1)
    modes = {file.suffix: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {".json": 0o640, ".safetensors": 0o600}
    assert len({file.stat().st_mode for file in tmp_path.glob("*.safetensors")}) == 1


def test_a_variant_in_shards(store, tmp_path):
    index = "model.safetensors.index.fp16.json"
    shards = {f"model.fp16-0000{n}-of-00002.safetensors": {"ab"[n - 1]: GRID} for n in (1, 2)}
    shard_by_hand(tmp_path, index, shards)
    assert list(store.load(tmp_path, "g")) == list(store.load(tmp_path / index, "g")) == ["a", "b"]
    store.save("g", tmp_path / index)
    assert list(store.load(tmp_path, "h")) == ["a", "b"]


def test_side_files_in_an_archive_are_left_out(store, tmp_path):
    np.savez(tmp_path / "a.npz", a=GRID)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        for name in ("README.txt", "meta.pkl", "__MACOSX/._a.npy", ".DS_Store"):
            archive.writestr(name, b"\0\5\26\7")
        archive.comment = b"made by hand"
    assert list(store.load(tmp_path / "a.npz", "g")) == ["a"]


def test_keys_that_are_paths(store, tmp_path):
    members = {"/encoder/weight": GRID, "./a//b/": -GRID}
    np.savez(tmp_path / "a.npz", **members)
    save_file(members, tmp_path / "a.safetensors")
    shard_by_hand(tmp_path, INDEX, {"shard.safetensors": members})
    for name in ("a.npz", "a.safetensors", INDEX):
        assert sorted(store.load(tmp_path / name, "g")) == ["a/b", "encoder/weight"]
        assert store["g/encoder/weight"].tolist() == GRID.tolist()
    save_file({"/a": GRID, "a": -GRID}, tmp_path / "a.safetensors")
    with pytest.raises(tw.InvalidArgument, match="would both be 'a'"):
        store.load(tmp_path / "a.safetensors", "g")


def written(write, *arrays, **members):
    file = io.BytesIO()
    write(file, *arrays, **members)
    return file.getvalue()


@pytest.mark.parametrize("has_suffix", [True, False])
def test_a_pipe(store, tmp_path, has_suffix):
    large = np.arange(300_000.0).reshape(600, 500)
    files = {
        ".npy": written(np.save, np.asfortranarray(large)),
        ".npz": written(np.savez_compressed, x=large, y=GRID),
        ".safetensors": save({"y": GRID.astype("f2"), "x": large}),
    }
    for suffix, data in files.items():
        pipe = tmp_path / (f"pipe{suffix}" if has_suffix else suffix[1:])
        os.mkfifo(pipe)
        writer = threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True)
        writer.start()
        loaded = store.load(pipe, suffix[1:])
        writer.join()
        np.testing.assert_array_equal((loaded if suffix == ".npy" else loaded["x"]).numpy(), large)


def test_fortran_order_needs_no_temporary_folder(store, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.asfortranarray(GRID))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert store.load(tmp_path / "a.npy", "x").tolist() == GRID.tolist()


def test_nor_does_the_service(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import tempfile\ntempfile.tempdir = '/missing'")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    large = np.arange(3_000_000.0).reshape(1000, 3000)
    body = written(np.save, np.asfortranarray(large))
    with serve(env=os.environ | {"PYTHONPATH": path}).http() as http:
        for method in ("PUT", "PATCH", "POST"):
            assert http.request(method, "/v1/data/x", content=body).is_success
        assert http.get("/v1/data/x").content == large.tobytes() * 2


def test_rest_gives_the_file_that_save_writes(http, server, tmp_path):
    with server.connect() as store:
        store.put_group("g", {"a": GRID, "tied": GRID, "day": np.array(3, "M8[D]")}, key="v1")
        store.save("g", tmp_path / "g.safetensors")
        data = http.get("/v1/groups/g").content
        assert data == (tmp_path / "g.safetensors").read_bytes()
        assert b'"format":"pt"' in data
        assert http.put("/v1/groups/h", content=data).json()["key"] == "v1"


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", INDEX])
def test_dates_strings_and_structures(store, tmp_path, name):
    table = np.zeros(3, [("day", ">M8[D]"), ("name", "U4"), ("box", ">f4", (2,))])
    table[1] = ("2024-01-05", "año", (1, 2))
    members = {"table": table, "day": table["day"], "name": table["name"], "code": np.array(b"ab")}
    np.savez(tmp_path / "theirs.npz", **members)
    store.load(tmp_path / "theirs.npz", "g")
    store.save("g", tmp_path / name)
    np.testing.assert_equal(store.load(tmp_path / name, "h").numpy(), members)
    store.save("h/table", tmp_path / "a.npy")
    np.testing.assert_equal(np.load(tmp_path / "a.npy"), table)
    if name == "a.safetensors":
        assert load_file(tmp_path / name)["day"].shape == (3, 8)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", INDEX])
def test_state_and_records_survive(store, tmp_path, name):
    store.put_state("state", {"lr": 3e-4, 0: (None, b"x"), "a/b": GRID})
    store.put_group("data", {"text": tw.records(["año", "", "b"]), "n": 3})
    for group in ("state", "data"):
        store.save(group, tmp_path / name, shard_size=20)
        store.load(tmp_path / name, f"loaded {group}")
    np.testing.assert_equal(store.get_state("loaded state"), store.get_state("state"))
    assert list(store.get_group("loaded data")["text"]) == ["año", "", "b"]
