"""Workers and ranks that have a token for one prefix, perhaps a read-only one."""

import importlib
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import tensorwell as tw

torch = pytest.importorskip("torch")
checkpoint = importlib.import_module("torch.distributed.checkpoint")
dcp = importlib.import_module("tensorwell.dcp")


@pytest.fixture(params=[True, False], ids=["mapped", "http"])
def stores(request, serve):
    server = serve()

    def connect(read_only):
        with server.http() as http:
            token = http.post("/v1/tokens", json={"prefix": "a/", "read_only": read_only}).json()
        return server.connect(token=token["token"], shared_memory=request.param)

    with connect(False) as writing, connect(True) as reading:
        yield writing, reading


def build():
    return torch.nn.Linear(3, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_reader_follows_shares_and_loads_what_a_writer_makes(stores):
    writing, reading = stores
    with pytest.raises(tw.Unauthorized):
        reading.follow_module("a/m", build)
    first, second = build(), build()
    version = writing.publish_module("a/m", first, keep=2).version
    live = reading.follow_module("a/m", build)
    checkpoint.save(second.state_dict(), storage_writer=dcp.Writer(writing, "a/m"))
    with live.current() as model:
        assert torch.equal(model.weight, second.weight)
    checkpoint.load(second.state_dict(), storage_reader=dcp.Reader(reading, "a/m", version=version))
    assert torch.equal(second.weight, first.weight)

    old = reading.get_group("a/m", version)
    assert pickle.loads(ForkingPickler.dumps(old)).torch()["bias"].equal(first.bias)
    for store, name in ((reading, "a/m"), (writing, "b/m")):
        with pytest.raises(tw.Unauthorized):
            store.link(name, old)
    writing.link("a/m", writing.get_group("a/m", version))
    with live.current() as model:
        assert torch.equal(model.weight, first.weight)

    shared = writing.share_module("a/shared", build, key="v1")
    assert torch.equal(reading.share_module("a/shared", build, key="v1").weight, shared.weight)
    with pytest.raises(tw.Unauthorized):
        reading.share_module("a/shared", build, key="v2")
    assert pickle.loads(ForkingPickler.dumps(writing.ones(2))).tolist() == [1, 1]
