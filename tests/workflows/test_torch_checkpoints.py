"""`load` of what `torch.save` wrote."""

import json
import os
import sys

import numpy as np
import pytest

import tensorwell as tw
from workflows.values import assert_same

torch = pytest.importorskip("torch")


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)).to(torch.bfloat16)
    model[1].weight = model[0].weight
    model.register_buffer("row", model[0].weight.data[1])
    return model


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_state_dict_becomes_a_group(store, tmp_path, is_zip):
    weights = tied_model().state_dict()
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    loaded = store.load(tmp_path, "m").torch()
    torch.testing.assert_close(loaded, dict(weights))
    assert loaded["0.weight"] is loaded["1.weight"]


def test_one_tensor_becomes_a_tensor(store, tmp_path):
    torch.save(torch.arange(6).view(2, 3).t(), tmp_path / "x.pt")
    assert store.load(tmp_path / "x.pt", "x").tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_training_checkpoint_becomes_state_and_survives_files(store, tmp_path):
    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    model(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    checkpoint["phase"] = torch.tensor([1j], dtype=torch.complex128)
    torch.save(checkpoint, tmp_path / "last.ckpt")
    store.load(tmp_path / "last.ckpt", "first")
    for name in ("a.safetensors", "b.safetensors.index.json"):
        store.save("first", tmp_path / name, shard_size=40)
        store.load(tmp_path / name, "again")
        torch.testing.assert_close(store.get_state("again"), checkpoint, rtol=0, atol=0)


def test_shards(store, tmp_path):
    weight_map = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for key, name in weight_map.items():
        torch.save({key: torch.full((2,), ord(key))}, tmp_path / name)
    torch.save({"lr": 0.1}, tmp_path / "training_args.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    group = store.load(tmp_path, "m")
    assert {key: group[key].tolist() for key in group} == {"a": [97, 97], "b": [98, 98]}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("path", ["embedded"])
def test_no_code_is_run_and_damage_is_named(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"a": Trap(tmp_path / "sprung")}, tmp_path / "trap.pt")
    torch.save(tied_model(), tmp_path / "module.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "trap.pt").read_bytes()[:-30])
    (tmp_path / "empty.pt").touch()
    causes = {"trap": "mkdir", "module": "state_dict", "cut": "cannot read", "empty": "cannot read"}
    for name, cause in causes.items():
        with pytest.raises(tw.InvalidArgument, match=f"{name}.pt: .*{cause}"):
            store.load(tmp_path / f"{name}.pt", "m")
    assert (list(store), (tmp_path / "sprung").exists()) == ([], False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tw.InvalidArgument, match="needs torch"):
        store.load(tmp_path / "trap.pt", "m")


@pytest.mark.parametrize("is_zip", [True, False])
def test_numpys_values_in_a_checkpoint(store, tmp_path, is_zip):
    checkpoint = {
        "random": np.random.RandomState(1).get_state(),
        "best": np.float64(0.25),
        "counts": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "none": np.zeros((0, 2), "f4"),
        "classes": np.array(["cat", "naïve"]),
    }
    swapped = {"swapped": np.arange(3, dtype=">i2")}
    torch.save(checkpoint | swapped, tmp_path / "last.pt", _use_new_zipfile_serialization=is_zip)
    allowed = torch.serialization.get_safe_globals()
    store.load(tmp_path / "last.pt", "run")
    state = store.get_state("run")
    assert state.pop("swapped").tolist() == [0, 1, 2]
    assert_same(state, checkpoint)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("path", ["embedded"])
def test_numpys_objects_in_a_checkpoint_are_refused(store, tmp_path):
    for array in (np.array([None]), np.zeros(1, [("a", "O")])):
        torch.save({"a": array}, tmp_path / "objects.pt")
        with pytest.raises(tw.InvalidArgument, match="only NumPy's numbers and strings"):
            store.load(tmp_path / "objects.pt", "run")
