import importlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorwell as tw
from workflows.peers import is_in_a_store

torch = pytest.importorskip("torch")
models = importlib.import_module("workflows.models")
nn = torch.nn


def seeded(build, seed):
    def run():
        torch.manual_seed(seed)
        return build().eval()

    return run


# A path only carries the group, and this one has every kind of member.
@pytest.mark.parametrize(
    ("path", "name"),
    [("embedded", name) for name in models.BUILDS]
    + [("shared_memory", "awkward"), ("http", "awkward")],
)
def test_first_and_later_modules_equal_a_normal_one(store, name):
    build = models.BUILDS[name]
    normal = seeded(build, 0)()
    # With another seed, a later module can have the right values only from the store.
    for seed in (0, 1):
        shared = store.share_module("m", seeded(build, seed), key="v1")
        with torch.no_grad():
            assert torch.equal(shared(), normal())
        torch.testing.assert_close(shared.state_dict(), normal.state_dict(), rtol=0, atol=0)


def test_ties_flags_classes_and_strides(store):
    normal = models.Awkward()
    for model in [store.share_module("m", models.Awkward, "v1") for _ in range(2)]:
        assert model.head.weight is model.embedding.weight
        assert (type(model.tagged), model.tagged.note) == (models.Tagged, "kept")
        assert [(type(p), p.requires_grad, p.stride()) for p in model.parameters()] == [
            (type(p), p.requires_grad, p.stride()) for p in normal.parameters()
        ]
        assert list(model.state_dict()) == list(normal.state_dict())
        assert model.part.data_ptr() == model.plain[8].data_ptr()
        model().sum().backward()
        assert (model.head.weight.grad.shape, model.frozen.grad) == ((200, 64), None)


@pytest.mark.parametrize("path", ["embedded", "shared_memory"])
def test_every_tensor_is_the_shared_copy(store):
    for model in [store.share_module("m", models.Awkward, "v1") for _ in range(2)]:
        tensors = [*model.parameters(), *model.buffers(), model.part, *model.contained["scales"]]
        assert all(is_in_a_store(tensor) for tensor in tensors if tensor.numel())


def test_a_write_stays_in_its_module(store):
    first, later = (store.share_module("m", pair, "v1")[0] for _ in range(2))
    weight = store.read("m/0.weight")
    nn.init.zeros_(first.weight)
    assert later.weight.tolist() == store["m/0.weight"].tolist() == weight.tolist()


def pair(*, tied=False, width=100, bias=True):
    model = nn.Sequential(nn.Linear(width, 100, bias), nn.Linear(100, 100))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        (
            pair,
            lambda: pair(width=90),
            r"'0.weight' is float32\[100, 90.* and .*100\] in",
        ),
        (pair, lambda: pair().double(), "float64.* module and float32.*, and 1 more"),
        (pair, lambda: pair(bias=False), "the module lacks '0.bias'"),
        (lambda: pair(bias=False), pair, "the group lacks '0.bias'"),
        (pair, lambda: pair(tied=True), "'1.weight' is tied to '0.weight' only in the module"),
        (lambda: pair(tied=True), pair, "'1.weight' is tied to '0.weight' only in the group"),
    ],
)
@pytest.mark.parametrize("path", ["embedded"])
def test_another_structure_needs_another_key(store, first, later, cause):
    store.share_module("m", first, key="v1")
    with pytest.raises(tw.Conflict, match=f"stored as 'm': .*{cause}.*pass a new key"):
        store.share_module("m", later, key="v1")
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
        (lambda: store.share_module("m", pair), "would never end"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=cause):
            store.share_module("m", build)
    assert store.list_groups() == []


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_without_a_key_a_changed_checkpoint_replaces_the_group(store):
    old = store.share_module("m", seeded(pair, 0))
    new = store.share_module("m", seeded(pair, 1))
    version = store.get_group("m").version
    again = store.share_module("m", seeded(pair, 1))
    assert_same(old, seeded(pair, 0)())
    for model in (new, again):
        assert_same(model, seeded(pair, 1)())
        assert all(is_in_a_store(each) == store.shared_memory for each in model.parameters())
    assert store.get_group("m").version == version


def with_a_fresh_head(seed):
    body = seeded(pair, 0)()
    return nn.Sequential(body, seeded(lambda: nn.Linear(100, 2), seed)())


def test_a_few_tensors_that_differ_stay_private(store):
    store.share_module("m", lambda: with_a_fresh_head(1))
    version = store.get_group("m").version
    model = store.share_module("m", lambda: with_a_fresh_head(2))
    assert_same(model, with_a_fresh_head(2))
    shared = [is_in_a_store(parameter) for parameter in model.parameters()]
    assert shared == [store.shared_memory] * 4 + [False] * 2
    assert store.get_group("m").version == version


@pytest.mark.parametrize("path", ["embedded"])
def test_one_changed_bit_is_a_difference(store):
    def build(last):
        model = seeded(lambda: nn.Sequential(pair(), nn.Linear(1100, 1000), pair()), 0)()
        model[1].weight.data[-1, -1] = last
        return model

    store.share_module("m", lambda: build(0.0))
    assert store.share_module("m", lambda: build(-0.0))[1].weight[-1, -1].signbit()


@pytest.mark.parametrize("path", ["embedded"])
def test_equal_tensors_are_not_tied_by_the_group(store):
    tied = seeded(lambda: pair(tied=True), 0)()
    store.share_module("m", lambda: tied)
    untied = pair()
    untied.load_state_dict(tied.state_dict())
    store.share_module("m", lambda: untied)
    nn.init.zeros_(untied[0].weight)
    assert torch.equal(untied[1].weight, tied[1].weight)


@pytest.mark.parametrize("key", [None, "v1"])
def test_a_trainers_group_is_never_replaced(store, key):
    version = store.put_group("m", seeded(pair, 0)().state_dict()).version
    with pytest.raises(tw.Conflict, match="not replaced. Use another name, or .* follow_module"):
        store.share_module("m", seeded(pair, 1), key)
    model = store.share_module("m", seeded(pair, 0))
    assert is_in_a_store(model[0].weight) == store.shared_memory
    assert store.get_group("m").version == version


def test_nor_is_one_that_is_put_during_the_build(store):
    def build():
        store.put_group("m", {"trained": 1})
        return pair()

    with pytest.raises(tw.Conflict, match="not replaced"):
        store.share_module("m", build, key="v1")
    assert list(store.get_group("m")) == ["trained"]


def test_builds_take_turns(store):
    building, seen = [], []

    def build():
        building.append(None)
        time.sleep(0.03)
        seen.append(len(building))
        building.pop()
        return pair()

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: store.share_module("m", build, "v1"), range(3))
    assert seen == [1, 1, 1]
    for model in others:
        assert_same(model, first)


@pytest.mark.parametrize("path", ["embedded"])
def test_a_build_may_do_anything_with_its_weights(store, tmp_path):
    def build():
        model = nn.Sequential(store.share_module("inner", seeded(pair, 0)))
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        return model

    for _ in range(2):
        model = store.share_module("m", build)
        torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), model.state_dict())
