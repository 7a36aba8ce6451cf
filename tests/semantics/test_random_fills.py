"""The same bits for a seed, on every path. tests/kernels has the statistical checks."""

import json
from pathlib import Path

import pytest

from semantics.support import refused

SHAPE = (601, 1001)  # more than one thread's share
RECORDED = json.loads(Path(__file__).with_name("recorded_digests.json").read_text())
FILLS = {
    "uniform_ float32": (),
    "uniform_ bfloat16": (-2, 3),
    "normal_ float32": (),
    "normal_ complex128": (1, 2),
    "random_ int64": (-5, 10**15),
    "random_ uint8": (),
    "bernoulli_ bool": (0.3,),
}


def digests(store, allocate):
    found = {}
    for call, arguments in FILLS.items():
        name, dtype = call.split()
        found[call] = getattr(allocate(dtype), name)(*arguments, seed=7).digest()
    line = allocate("int32")[:, 0]
    return found | {
        "short randperm": store.randperm(len(line), out=line, seed=7).digest(),
        "long randperm": store.randperm(600_001, seed=7).digest(),
    }


def test_every_path_gives_the_recorded_bits(store):
    assert digests(store, lambda dtype: store.empty(SHAPE, dtype=dtype)) == RECORDED


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize(("threads", "strides"), [(1, (1, 601)), (3, (2003, 2)), (4, (1001, 1))])
def test_threads_and_strides_change_no_bit(store, monkeypatch, threads, strides):
    monkeypatch.setenv("TENSORWELL_THREADS", str(threads))
    found = digests(store, lambda dtype: store.empty_strided(SHAPE, strides, dtype=dtype))
    assert found == RECORDED


def test_factories_draw_what_the_fills_draw(store):
    for x, call in [
        (store.rand(SHAPE, seed=7), "uniform_ float32"),
        (store.randn(SHAPE, seed=7, device="disk"), "normal_ float32"),
        (store.randint(-5, 10**15, SHAPE, seed=7), "random_ int64"),
    ]:
        assert x.digest() == RECORDED[call]


def test_every_64_bit_seed_is_its_own(store):
    seeds = [0, 1, 2**53 + 1, 2**63, 2**64 - 1]
    tensors = [store.rand(4, seed=seed, name=str(seed)) for seed in seeds]
    assert [store[str(seed)].seed for seed in seeds] == seeds
    assert len({x.tobytes() for x in tensors}) == 5
    assert store.rand(4, seed=-1).tobytes() == tensors[-1].tobytes()


def test_bounds_go_as_in_pytorch(store):
    x = store.empty(200, dtype="int8")
    for draw, values in [
        (lambda: x.random_(2, seed=0), {0, 1}),
        (lambda: x.random_(to=2, seed=0), {0, 1}),
        (lambda: x.random_(-1, 1, seed=0), {-1, 0}),
        (lambda: x.random_(126, None, seed=0), {126, 127}),
        (lambda: x.random_(126, to=None, seed=0), {126, 127}),
        (lambda: store.randint(2, (200,), seed=0), {0, 1}),
        (lambda: store.randint(high=2, size=(200,), seed=0), {0, 1}),
        (lambda: store.randint(3, 5, (200,), seed=0), {3, 4}),
    ]:
        assert set(draw().tolist()) == values


def test_a_refused_draw_changes_nothing(store):
    x = store.rand(3, seed=1)
    before = (x.tobytes(), x.seed, x.version)
    for draw, cause in [
        (lambda: x.uniform_(2, 1), "low <= high"),
        (lambda: x.normal_(0, -1), "std >= 0"),
        (lambda: x.random_(3, 3), "less than high"),
        (lambda: x.bernoulli_(1.5), r"\[0, 1\]"),
        (lambda: x.uniform_(seed=1.5), "not an integer"),
        (lambda: x.view("int32").normal_(), "not available for int32"),
    ]:
        with refused(cause):
            draw()
    assert (x.refresh().tobytes(), x.seed, x.version) == before
