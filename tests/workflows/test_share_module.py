import copy
import functools
import importlib.util
import io
import os
import pickle
import threading
import time
from pathlib import Path

import pytest

import tensorwell as tw

torch = pytest.importorskip("torch")
models = importlib.import_module("workflows.models")
safetensors = importlib.import_module("safetensors.torch")
nn = torch.nn


def seeded(build, seed):
    def run():
        torch.manual_seed(seed)
        return build().eval()

    return run


# A path only carries the group, and these two between them have every kind of member.
@pytest.mark.parametrize(
    ("path", "name"),
    [("embedded", name) for name in models.BUILDS]
    + [(path, name) for path in ("shared_memory", "http") for name in ("awkward", "nosy")],
)
def test_first_and_later_modules_equal_a_normal_one(store, name):
    build = models.BUILDS[name]
    normal = seeded(build, 0)()
    # With another seed, a later module can have the right values only from the store.
    for seed in (0, 1):
        shared = store.share_module("m", seeded(build, seed))
        with torch.no_grad():
            assert torch.equal(shared(), normal())
        assert getattr(shared, "facts", None) == getattr(normal, "facts", None)
        torch.testing.assert_close(shared.state_dict(), normal.state_dict(), rtol=0, atol=0)


def test_ties_flags_classes_and_strides(store):
    normal = models.Awkward()
    for model in [store.share_module("m", models.Awkward) for _ in range(2)]:
        assert model.head.weight is model.embedding.weight
        assert (type(model.tagged), model.tagged.note) == (models.Tagged, "kept")
        assert [(type(p), p.requires_grad, p.stride()) for p in model.parameters()] == [
            (type(p), p.requires_grad, p.stride()) for p in normal.parameters()
        ]
        assert list(model.state_dict()) == list(normal.state_dict())
        assert model.part.data_ptr() == model.plain[8].data_ptr()
        model().sum().backward()
        assert (model.head.weight.grad.shape, model.frozen.grad) == ((200, 64), None)


def is_in_a_store(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return "/storages/" in line
    return False


@pytest.mark.parametrize("path", ["embedded", "shared_memory"])
def test_every_tensor_is_the_shared_copy(store):
    for model in [store.share_module("m", models.Awkward) for _ in range(2)]:
        tensors = [*model.parameters(), *model.buffers(), model.part, *model.contained["scales"]]
        assert all(is_in_a_store(tensor) for tensor in tensors if tensor.numel())
    assert [key for key in store.get_group("m") if key.startswith("#")] == []


def test_a_write_stays_in_its_module(store):
    first, later = (store.share_module("m", lambda: nn.Linear(100, 100)) for _ in range(2))
    weight = store.read("m/weight")
    nn.init.zeros_(first.weight)
    assert later.weight.tolist() == store["m/weight"].tolist() == weight.tolist()


def test_a_state_dict_in_the_store_serves_as_it_is(store):
    model = nn.Linear(100, 100)
    store.put_group("m", model.state_dict())
    assert torch.equal(store.share_module("m", lambda: nn.Linear(100, 100)).weight, model.weight)


def pair(*, tied=False, width=100, bias=True):
    model = nn.Sequential(nn.Linear(width, 100, bias), nn.Linear(100, 100))
    if tied:
        model[1].weight = model[0].weight
    return model


def looking():
    model = pair()
    model.largest = model[0].weight.max().item()
    return model


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        (pair, lambda: pair(width=90), r"'0.weight' is float32\[100, 90\] here and .*100\] there"),
        (pair, lambda: pair().double(), "float64.* here and float32.*, and 1 more"),
        (pair, lambda: pair(bias=False), "the module lacks '0.bias'"),
        (lambda: pair(bias=False), pair, "the group lacks '0.bias'"),
        (pair, lambda: pair(tied=True), "'1.weight' is tied to '0.weight' only in the module"),
        (lambda: pair(tied=True), pair, "'1.weight' is tied to '0.weight' only in the group"),
        (pair, looking, "only this build needs the values"),
    ],
)
@pytest.mark.parametrize("path", ["embedded"])
def test_another_structure_needs_another_key(store, first, later, cause):
    store.share_module("m", first)
    with pytest.raises(tw.Conflict, match=f"stored as 'm': .*{cause}.*pass a new key"):
        store.share_module("m", later)
    store.share_module("m", later, key="v2")
    assert store.get_group("m").key == "v2"


def sparse():
    model = nn.Module()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model


@pytest.mark.parametrize("path", ["embedded"])
def test_what_cannot_be_shared_is_refused(store):
    for build, cause in [
        (nn.Linear(1, 1), "build must be a function"),
        (dict, "must return a torch.nn.Module, not dict"),
        (lambda: nn.Linear(1, 1, device="meta"), "'weight' is on the meta device"),
        (lambda: nn.LazyLinear(1), "'weight' is still lazy"),
        (sparse, "'graph' is not a dense tensor"),
        (lambda: store.share_module("m", pair), "cannot call share_module"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=cause):
            store.share_module("m", build)
    assert store.list_groups() == []


@pytest.mark.parametrize("path", ["embedded"])
def test_a_failing_build_leaves_torch_as_it_was(store, tmp_path):
    store.share_module("m", pair)
    with pytest.raises(ZeroDivisionError):
        store.share_module("m", lambda: 1 / 0)
    torch.save(torch.ones(100, 100), tmp_path / "ones.pt")
    assert torch.load(tmp_path / "ones.pt").sum() == 10_000


@pytest.mark.parametrize("path", ["embedded"])
def test_what_a_failed_build_left_in_a_cache_is_never_published(store, tmp_path):
    saved = pair(width=90).state_dict()
    torch.save(saved, tmp_path / "weights.pt")
    weights = functools.cache(lambda: torch.load(tmp_path / "weights.pt"))

    def build():
        model = pair(width=90)
        model.load_state_dict(weights())
        return model

    store.share_module("m", pair)
    with pytest.raises(tw.Conflict):
        store.share_module("m", build)
    assert weights()["0.weight"].isnan().any()
    with pytest.raises(tw.InvalidArgument, match="clear the cache"):
        store.share_module("m", build, key="v2")
    weights.cache_clear()
    torch.testing.assert_close(store.share_module("m", build, key="v2").state_dict(), saved)


def drawn_from(state):
    generator = torch.Generator()
    generator.set_state(state)
    return generator.initial_seed()


READS = {
    "Tensor": lambda loaded: torch.Tensor(list(loaded["at"] * 2)).tolist(),
    "LongTensor": lambda loaded: torch.LongTensor(list(loaded["at"] * 2)).tolist(),
    "new_tensor": lambda loaded: torch.ones(1).new_tensor(list(loaded["at"] * 2)).tolist(),
    "data=": lambda loaded: torch.tensor(data=list(loaded["at"] * 2)).tolist(),
    "tensor_split": lambda loaded: [len(p) for p in torch.ones(99).tensor_split(loaded["at"])],
    "to_dlpack": lambda loaded: torch.from_dlpack(torch.to_dlpack(loaded["at"])).tolist(),
    "a size": lambda loaded: loaded["at"].new(torch.Size([3, 4])).shape,
    "set_state": lambda loaded: drawn_from(loaded["state"]),
}


@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("path", ["embedded"])
def test_reads_without_an_operator_see_true_values(store, tmp_path, read, is_archive):
    state = torch.Generator().manual_seed(7).get_state()
    extras = {"at": torch.tensor([3, 50]), "state": state} | {n: torch.ones(5000) for n in range(6)}
    torch.save(extras, tmp_path / "extras.pt", _use_new_zipfile_serialization=is_archive)

    def build():
        model = pair()
        model.fact = READS[read](torch.load(tmp_path / "extras.pt"))
        return model

    assert [store.share_module("m", build).fact for _ in range(2)] == [build().fact] * 2


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage).*")
@pytest.mark.parametrize("path", ["embedded"])
def test_quantizing_is_refused_in_the_first_worker_and_loading_is_a_look(store, tmp_path):
    def quantized():
        return torch.quantize_per_tensor(torch.randn(200, 200), 0.1, 0, torch.qint8)

    def from_a_checkpoint():
        model = pair()
        model.total = torch.load(tmp_path / "quantized.pt")["used"].dequantize().sum().item()
        return model

    with pytest.raises(tw.InvalidArgument, match="quantized or sparse"):
        store.share_module("m", lambda: nn.ParameterList([quantized().dequantize()]))
    assert store.list_groups() == []

    torch.save({"used": quantized(), "unused": quantized()}, tmp_path / "quantized.pt")
    totals = [store.share_module("m", from_a_checkpoint).total for _ in range(2)]
    assert totals == [from_a_checkpoint().total] * 2


@pytest.mark.parametrize("path", ["embedded"])
def test_a_failed_build_spares_the_tensors_that_it_only_read(store):
    table = torch.arange(6.0)

    def build(width):
        model = pair(width=width)
        model.register_buffer("table", copy.copy(table).clone())
        return model

    store.share_module("m", lambda: build(100))
    with pytest.raises(tw.Conflict):
        store.share_module("m", lambda: build(90))
    assert table.tolist() == store.share_module("m", lambda: build(100)).table.tolist()
    assert table.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("path", ["embedded"])
def test_builds_on_two_threads_leave_the_process_as_it_was(store):
    def share(prefix, seconds):
        store.share_module(prefix, lambda: (time.sleep(seconds), pair())[1])

    environment = dict(os.environ)
    threads = [threading.Thread(target=share, args=each) for each in (("a", 0.1), ("b", 0.2))]
    for thread in threads:
        thread.start()
        time.sleep(0.03)
    for thread in threads:
        thread.join()
    assert [group.name for group in store.list_groups()] == ["a", "b"]
    assert dict(os.environ) == environment
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def saving(save, file):
    def build():
        model = pair()
        save(model, file)
        return model

    return build


def save_scripted(model, file):
    with pytest.warns(DeprecationWarning, match="torch.jit"):
        scripted = torch.jit.script(model)
    scripted.save(file)


SAVERS = {
    "torch.save": lambda model, file: torch.save(model.state_dict(), file),
    "legacy": lambda model, file: torch.save(model, file, _use_new_zipfile_serialization=False),
    "save_file": lambda model, file: safetensors.save_file(model.state_dict(), file),
    "save_model": safetensors.save_model,
    "torchscript": save_scripted,
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=list(SAVERS))
@pytest.mark.parametrize("path", ["embedded"])
def test_a_later_build_is_refused_before_it_damages_a_checkpoint(store, tmp_path, save):
    file = tmp_path / "checkpoint"
    store.share_module("m", saving(save, file))
    saved = file.read_bytes()
    assert store["m/0.weight"].tobytes() in saved
    assert len(store.get_group("m")) == 4  # saving stored no second copy
    with pytest.raises(tw.InvalidArgument, match="build saves a checkpoint"):
        store.share_module("m", saving(save, file))
    assert file.read_bytes() == saved
    save(store.share_module("m", pair), file)
    assert store["m/0.weight"].tobytes() in file.read_bytes()


@pytest.mark.parametrize(
    "save",
    [torch.save, pickle.dump, lambda model, file: file.write(safetensors.save(model.state_dict()))],
    ids=["torch.save", "pickle", "safetensors"],
)
@pytest.mark.parametrize("path", ["embedded"])
def test_every_build_saves_true_values_to_an_open_file(store, save):
    for file in (io.BytesIO(), io.BytesIO()):
        store.share_module("m", saving(save, file))
        for name in pair().state_dict():
            assert store[f"m/{name}"].tobytes() in file.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("path", ["embedded"])
def test_a_refused_save_pretrained_keeps_the_earlier_shards(store, tmp_path):
    from transformers import BertConfig, BertModel

    def build(shard_size):
        model = BertModel(BertConfig(vocab_size=500, hidden_size=48, num_hidden_layers=1))
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        return model

    store.share_module("m", lambda: build("1MB"))
    saved = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(tw.InvalidArgument, match="build saves a checkpoint"):
        store.share_module("m", lambda: build("1GB"))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == saved
