import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorwell as tw
from harness import eventually, run_python


def describe(store, things):
    return [
        thing["a"].tolist() if isinstance(thing, tw.Group) else thing.tolist() for thing in things
    ]


def test_handles_travel_by_reference(store, peer):
    large = store.arange(1 << 18, name="x")
    group = store.put_group("g", {"pad": [0], "a": [1, 2]})
    things = [
        large[5:9:2],
        large.view(2, -1).t()[1],
        store.ones(2),
        group,
        group["a"],
        group["a"][1],
    ]
    assert len(pickle.dumps(large)) < 2000
    expected = [[5, 7], [1, 1 + (1 << 17)], [1, 1], [1, 2], [1, 2], 2]
    assert peer(describe, things).result() == expected
    assert describe(store, pickle.loads(pickle.dumps(things))) == expected


def write_through(store, view, named):
    view.fill_(1)
    named.append_(2)
    return named.name, store.shared_memory


def test_an_unpickled_handle_is_the_same_tensor(store, peer):
    tensor = store.zeros(3, name="x")
    assert peer(write_through, tensor[1:], tensor).result() == ("x", store.shared_memory)
    assert tensor.refresh().tolist() == [0, 1, 1, 2]


def test_a_pickle_names_a_storage_and_keeps_nothing_alive(store):
    tensor = store.put("x", [1])
    pickled = pickle.dumps(tensor)
    store.put("x", [2])
    assert pickle.loads(pickled).tolist() == [1]
    del tensor

    def is_gone():
        try:
            assert pickle.loads(pickled).tolist() == [1]
        except tw.NotFound:
            return True

    eventually(is_gone)


def test_members_stay_immutable(store):
    member = copy.deepcopy(store.put_group("g", {"a": [1]}))["a"]
    with pytest.raises(tw.Conflict):
        pickle.loads(pickle.dumps(member)).fill_(0)


@pytest.mark.parametrize("path", ["shared_memory", "http"])
def test_an_ordinary_pickle_has_no_token(store, server):
    tensor, group = store.put("x", [1]), store.put_group("g", {"a": 1})
    for thing in (store, tensor, tensor[0], group, tw.AsyncStore(store), tw.AsyncTensor(tensor)):
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            assert server.token.encode() not in pickle.dumps(thing, protocol)
        assert server.token not in repr(thing)


@pytest.mark.parametrize("path", ["http"])
def test_a_stranger_brings_its_own_token(store, server):
    code = """
        import os, pickle
        try:
            pickle.loads(bytes.fromhex(sys.argv[1]))
        except tw.Unauthorized:
            os.environ["TENSORWELL_TOKEN"] = sys.argv[2]
            print(pickle.loads(bytes.fromhex(sys.argv[1])).tolist())
    """
    assert run_python(code, pickle.dumps(store.put("x", [1, 2])).hex(), server.token) == "[1, 2]"


LOADER = """
import multiprocessing, sys
import torch
from torch.utils.data import DataLoader, Dataset
import tensorwell as tw

class Rows(Dataset):
    def __init__(self, stores):
        self.stores = stores
        self.views = [store["x"][:, 1] for store in stores]
        self.temporaries = [store.arange(8) for store in stores]
        self.groups = [store.put_group(f"g{n}", {"a": range(8)}) for n, store in enumerate(stores)]

    def __len__(self):
        return 8

    def __getitem__(self, n):
        values = [store.read("x", (n, 1)).item() for store in self.stores]
        values += [tensor[n].torch().item() for tensor in self.views + self.temporaries]
        return torch.tensor(values + [group["a"][n].item() for group in self.groups])

if __name__ == "__main__":
    folder, url, token = sys.argv[1:]
    multiprocessing.set_forkserver_preload(["torch", "tensorwell"])
    connected = [tw.connect(url, token, shared_memory=maps) for maps in (True, False)]
    dataset = Rows([tw.open(folder), *connected])
    for method, workers in (("fork", 2), ("forkserver", 2), ("spawn", 1), ("fork", 2)):
        loader = DataLoader(dataset, 2, num_workers=workers, multiprocessing_context=method)
        assert torch.equal(torch.cat(list(loader)), torch.arange(8)[:, None].expand(8, 12)), method
        assert dataset[3].tolist() == [3] * 12  # the workers' exit took nothing from the parent
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize("path", ["http"])
def test_data_loaders_on_every_path_under_every_start_method(store, server, tmp_path):
    pytest.importorskip("torch")
    store.put("x", np.stack([np.zeros(8, int), np.arange(8)], 1))
    (tmp_path / "loader.py").write_text(LOADER)
    arguments = [tmp_path / "loader.py", server.directory, server.url, server.token]
    subprocess.run([sys.executable, *arguments], check=True)


def test_a_deep_copy_is_a_clone(store):
    x = store.ones(2, name="x")
    copied = copy.deepcopy({"x": x})["x"].fill_(5)
    assert (x.tolist(), copied.tolist(), copied.name) == ([1, 1], [5, 5], None)
