"""Attributes and a group's key through `save` and `load`, and other tools' metadata."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save, save_file

import tensorwell as tw

GRID = np.arange(6.0).reshape(2, 3)
INDEX = "model.safetensors.index.json"
ATTRS = [
    {},
    {"unit": "µm"},
    {"format": "pt"},
    {"step": 10**30, "lr": 3e-4, "dims": ["y", "x"], "note": "'3L' }  # \n", "tensorwell.key": "k"},
]


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", INDEX])
@pytest.mark.parametrize("members", [{"a": GRID, "b": -GRID}, {}], ids=["two", "none"])
def test_a_group_keeps_its_attributes_and_key(store, tmp_path, name, members):
    for attrs, key in zip(ATTRS, ("v1", None, "", "v2"), strict=True):
        store.put_group("g", members, attrs=attrs, key=key)
        store.save("g", tmp_path / name, shard_size=1)
        loaded = store.load(tmp_path / name, "h")
        assert (loaded.attrs, loaded.key) == (attrs, key)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_a_tensor_keeps_its_attributes(store, tmp_path, name):
    for attrs in ATTRS:
        store.put("x", GRID, attrs=attrs)
        store.save("x", tmp_path / name)
        assert store.load(tmp_path / name, "y").attrs == attrs
    if name == "a.npy":
        np.testing.assert_array_equal(np.load(tmp_path / name, mmap_mode="r"), GRID)
    assert store.load(tmp_path / name, "y", attrs={"mine": 1}).attrs == {"mine": 1}


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_attributes_that_numpys_formats_cannot_hold_are_not_dropped(store, tmp_path, name):
    store.put("x", GRID, attrs={"text": "a" * 70_000})
    with pytest.raises(tw.InvalidArgument, match="use safetensors"):
        store.save("x", tmp_path / name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("metadata", [{"format": "pt"}, {"format": "np", "config": '{"a": 1}'}])
def test_foreign_metadata_are_attributes_and_are_saved_as_they_were(store, tmp_path, metadata):
    save_file({"a": GRID}, tmp_path / "theirs.safetensors", metadata)
    assert store.load(tmp_path / "theirs.safetensors", "g").attrs == metadata
    store.save("g", tmp_path / "ours.safetensors")
    assert metadata_of(tmp_path / "ours.safetensors") == metadata


def test_strings_that_name_no_format_are_saved_beside_one(store, tmp_path):
    save_file({"a": GRID}, tmp_path / "theirs.safetensors", {"epoch": "3"})
    assert store.load(tmp_path / "theirs.safetensors", "g").attrs == {"epoch": "3"}
    store.save("g", tmp_path / "ours.safetensors")
    added = {"format": "pt", "tensorwell.format": "added"}
    assert metadata_of(tmp_path / "ours.safetensors") == {"epoch": "3"} | added
    assert store.load(tmp_path / "ours.safetensors", "g").attrs == {"epoch": "3"}


def test_metadata_that_another_tool_has_edited(store, tmp_path):
    path = tmp_path / "a.safetensors"
    store.put_group("g", {"a": GRID}, attrs={"stage": "draft", "step": 7})
    store.save("g", path)
    save_file({"a": GRID}, path, metadata_of(path) | {"stage": "final", "by": "me"})
    attrs = {"stage": "final", "step": 7, "by": "me"}
    assert store.load(path, "g").attrs == attrs
    save_file({"a": GRID}, path, metadata_of(path) | {"format": "np"})
    assert store.load(path, "g").attrs == attrs | {"format": "np"}


def test_how_a_header_is_spaced_means_nothing(store, tmp_path):
    header = b'{"__metadata__" :{"format":"pt"}}'
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert store.load(tmp_path / "a.safetensors", "g").attrs == {"format": "pt"}


def test_a_models_config(store, tmp_path):
    save_file({"a": GRID}, tmp_path / "model.safetensors", {"format": "pt", "by": "me"})
    config = {"model_type": "mamba2", "limit": [0.0, float("inf")]}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    attrs = {"format": "pt", "by": "me", "config": config | {"limit": [0.0, "inf"]}}
    assert store.load(tmp_path, "m").attrs == attrs
    store.save("m", tmp_path / "again.safetensors")
    assert metadata_of(tmp_path / "again.safetensors").items() > {("format", "pt"), ("by", "me")}
    assert store.load(tmp_path / "again.safetensors", "m").attrs == attrs
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(tw.InvalidArgument, match="config.json is not valid JSON"):
        store.load(tmp_path, "m")


def test_in_rest(http):
    body = save({"a": GRID}, {"format": "np"})
    assert http.put("/v1/groups/g", content=body).json()["attrs"] == {"format": "np"}
    assert http.get("/v1/groups/g").content.count(b'"__metadata__":{"format":"np"}') == 1
    replaced = http.put("/v1/groups/g", params={"attrs": '{"step": 1}'}, content=body)
    assert replaced.json()["attrs"] == {"step": 1}


def test_a_tensors_files_in_rest(http, server, tmp_path):
    with server.connect() as store:
        store.put("x", GRID, attrs={"step": 1})
        store.save("x", tmp_path / "x.npy")
        store.save("x", tmp_path / "x.safetensors")
    stored = http.put("/v1/data/y", content=(tmp_path / "x.npy").read_bytes())
    assert stored.json()["attrs"] == {"step": 1}
    file = http.get("/v1/data/x?format=safetensors").content
    assert file == (tmp_path / "x.safetensors").read_bytes()
