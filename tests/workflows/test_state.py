"""`put_state` and `get_state`."""

import collections
import datetime as dt
import enum
import math
import pickle
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from msgspec import msgpack

import tensorwell as tw
from tensorwell import _codec
from tensorwell_core import limits
from workflows.values import PLAIN, assert_same


def test_every_type_comes_back(store):
    store.put_state("state", PLAIN)
    assert_same(store.get_state("state"), PLAIN)


@pytest.mark.parametrize("value", [None, 5, "", (), np.arange(3), np.float32(2)], ids=repr)
def test_a_state_need_not_be_a_dict(store, value):
    store.put_state("state", value)
    assert_same(store.get_state("state"), value)


def test_on_the_disk_device(store):
    state = {"__metadata__": np.arange(3), "rest": PLAIN, "texts": tw.records(["a", "bc"])}
    store.put_state("state", state, device="disk")
    got = store.get_state("state")
    assert list(got.pop("texts")) == ["a", "bc"]
    assert_same(got, {"__metadata__": np.arange(3), "rest": PLAIN})


_TEXT = st.text(st.characters(exclude_categories=()), max_size=5)
_KEYS = _TEXT | st.integers() | st.sampled_from(["0", 0, "..", "~state", "a/b", "é" * 300])
_LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    _TEXT,
    st.binary(max_size=5),
    st_numpy.arrays(
        st.sampled_from(["?", "i1", "u4", "f2", "f8", "c8"]),
        st_numpy.array_shapes(min_dims=0, min_side=0, max_side=2),
    ),
)
_VALUES = st.recursive(
    _LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(_KEYS, inner),
        st.dictionaries(_KEYS, inner).map(OrderedDict),
    ),
    max_leaves=12,
)


def test_any_nesting_comes_back_as_state_and_as_a_record(directory):
    with tw.open(directory) as store:

        @settings(max_examples=150, derandomize=True, deadline=None, database=None)
        @given(_VALUES)
        def check(value):
            store.put_state("state", [value, tw.records([value])])
            as_state, [as_record] = store.get_state("state")
            assert_same(as_state, value)
            assert_same(as_record, value)

        check()


def test_arrays_are_members_under_their_paths(store):
    keys = ["layer.0.weight", 7, "7", "a/b", "", "..", "é\n~", "x" * 600, "x" * 601]
    state = {"model": {key: np.array([n]) for n, key in enumerate(keys)}, "l": [0, np.ones(1)]}
    group = store.put_state("run", state)
    parts = ["layer.0.weight", "7", "7~n2", "a~2Fb", "~", "~2E~2E", "é~0A~7E"]
    assert [store[f"run/model/{part}"].item() for part in parts] == list(range(7))
    assert store["run/l/1"].tolist() == [1]
    assert len(group) == len(group.numpy()) == len(keys) + 1
    assert_same(store.get_state("run"), state)


def test_arrays_are_read_only_and_ties_stay_tied(store):
    table = np.ones(1 << 16)
    group = store.put_state("state", {"a": table, "b": [table, table[:]], "c": table.copy()})
    state = store.get_state("state")
    assert state["a"] is state["b"][0] is state["b"][1] is not state["c"]
    assert not state["a"].flags.writeable
    assert group.nbytes < 2.1 * table.nbytes


def test_it_is_a_group(store):
    first = store.put_state("state", {"step": 1}, key="a", ttl=60, if_version=0)
    assert (first.key, store.wait("state")) == ("a", first.version)
    with pytest.raises(tw.Conflict):
        store.put_state("state", {"step": 2}, if_version=0)
    store.put_group("copy", first)
    store.delete_group("state")
    assert store.get_state("copy") == {"step": 1}
    with pytest.raises(tw.NotFound):
        store.get_state("state")


def test_a_plain_group_is_a_dict_of_arrays(store):
    store.put_group("group", {"x": np.arange(2)})
    assert_same(store.get_state("group"), {"x": np.arange(2)})


def test_the_stores_own_tensors_come_back_as_members(store):
    store.put_state("state", {"x": store.arange(3)})
    member = store.get_state("state")["x"]
    assert (member.name, member.tolist()) == ("state/x", [0, 1, 2])


def test_it_survives_a_file(store, tmp_path):
    store.put_state("state", {"rest": PLAIN["nested"], "texts": tw.records(["a"])})
    store.save("state", tmp_path / "state.safetensors")
    store.load(tmp_path / "state.safetensors", "loaded")
    loaded = store.get_state("loaded")
    assert_same(loaded["rest"], PLAIN["nested"])
    assert list(loaded["texts"]) == ["a"]


class Colour(enum.IntEnum):
    RED = 1


UNSTORABLE = [
    object(),
    {1},
    1j,
    bytearray(1),
    Colour.RED,
    dt.date(2020, 1, 1),
    collections.namedtuple("Point", "x")(1),
    collections.defaultdict(list),
    type("Text", (str,), {})(),
    np.array([None]),
    np.ma.masked_array([1], [True]),
    {1.5: 0},
    {True: 0},
    {(1, 2): 0},
]


def test_another_type_raises_with_its_path_and_changes_nothing(store):
    store.put_state("state", "before")
    for value in UNSTORABLE:
        for odd in (0, 1 << 70):
            with pytest.raises(tw.InvalidArgument, match=r"state\['a'\]\[2\]\[3\] cannot be"):
                store.put_state("state", {"odd": odd, "a": [np.ones(3), 0, {3: value}]})
    assert store.get_state("state") == "before"


def nested(depth):
    value = 0
    for level in range(depth):
        value = ([value], (value,), {"k": value}, OrderedDict(k=value))[level % 4]
    return value


def test_the_limit_of_nesting(store):
    store.put_state("state", nested(limits.MAX_VALUE_DEPTH))
    assert store.get_state("state") == nested(limits.MAX_VALUE_DEPTH)
    circle = []
    circle.append(circle)
    for value in (nested(limits.MAX_VALUE_DEPTH + 1), circle):
        with pytest.raises(tw.InvalidArgument, match="nested past 100"):
            store.put_state("state", value)


@pytest.mark.parametrize(
    "item", ["x" * 2**20, [0] * 2**16, {"k": b"x" * 2**20}], ids=["text", "numbers", "bytes"]
)
def test_the_limit_of_size_holds_for_lists_that_repeat_an_item(item):
    with pytest.raises(tw.InvalidArgument, match="at most 1073741824 bytes"):
        _codec.encode([[item] * 4096] * 4096)


def test_a_list_that_doubles_at_each_level_is_refused_or_kept_whole():
    levels = [[0]]
    for level in range(60):
        levels.append([levels[-1]] * 2 if level % 2 else {"a": levels[-1], "b": (levels[-1],)})
    assert _codec.decode(_codec.encode(levels[13])) == levels[13]
    with pytest.raises(tw.InvalidArgument, match="at most 1073741824 bytes"):
        _codec.encode(levels[60])


def ext(tag, contents):
    return msgpack.encode(msgpack.Ext(int(tag), msgpack.encode(contents)))


def test_a_wrong_encoding_is_only_an_error(store):
    tags = _codec.Tag
    for data in [
        b"",
        b"\xc1",
        b"\x01\x01",
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\x81\x80\x00",
        b"\xa1\xff",
        pickle.dumps(print),
        ext(99, 0),
        ext(tags.TUPLE, 0),
        ext(tags.ARRAY, ["object", [1], bytes(8)]),
        ext(tags.ARRAY, ["int64", [1 << 50], bytes(8)]),
        ext(tags.ARRAY, ["int64", [-1], bytes(8)]),
        ext(tags.ARRAY_MEMBER, 0),
        ext(tags.MEMBER, 0),
    ]:
        store.put_group("state", {"~state": np.frombuffer(data, np.uint8)})
        with pytest.raises(tw.InvalidArgument, match="the state 'state' cannot be decoded"):
            store.get_state("state")


def test_any_damage_to_an_encoding_gives_a_value_or_that_error():
    whole, random = _codec.encode(PLAIN), np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        data = bytearray(whole)
        data[random.integers(len(data))] = random.integers(256)
        try:
            _codec.decode(data)
        except tw.InvalidArgument:
            refused += 1
        except ImportError:  # it now says that it is a torch tensor
            pass
    assert 100 < refused < 1500


def test_a_model_with_its_optimizer_and_scheduler(store):
    torch = pytest.importorskip("torch")

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model.append(torch.nn.Linear(4, 4))[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    parts = build()
    parts[0](torch.randn(3, 4)).sum().backward()
    parts[1].step()
    saved = [part.state_dict() for part in parts]
    store.put_state("run", saved)
    state = store.get_state("run")
    assert_same(state, saved)
    assert state[0]._metadata["1"] == {"version": 2}
    assert state[0]["0.weight"] is state[0]["2.weight"]
    assert type(state[2]["milestones"]) is Counter
    for part, loaded in zip(build(), state, strict=True):
        part.load_state_dict(loaded)
    state[0]["0.weight"].zero_()
    assert_same(store.get_state("run"), saved)


def test_torchs_own_types(store):
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    tensors = [grid.t(), grid.bfloat16(), grid.to(torch.float8_e5m2), grid[0, 1], grid[:0]]
    value = [tensors, (grid * 1j).conj(), grid.shape, grid.dtype, grid.device, math.nan]
    store.put_state("state", [value, tw.records([value]), torch.nn.Parameter(grid)])
    as_state, [as_record], parameter = store.get_state("state")
    assert_same([as_state, as_record, parameter], [value, value, grid])
    for tensor in (grid.to_sparse(), grid.to("meta")):
        with pytest.raises(
            tw.InvalidArgument, match=r"state\['x'\] cannot be stored: only a dense"
        ):
            store.put_state("state", {"x": tensor})


def test_a_tensordict(store):
    torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
    items = {"obs": torch.ones(2, 3), "next": {"done": torch.zeros(2) > 0}, "task": "walk"}
    batch = tensordict.TensorDict(items, [2], device="cpu", names=["time"])
    store.put_state("state", {"batch": batch, "many": tw.records([batch])})
    state = store.get_state("state")
    for got in (state["batch"], state["many"][0]):
        assert type(got) is type(got["next"]) is tensordict.TensorDict
        assert (got.batch_size, got.names, got.device) == (batch.batch_size, ["time"], batch.device)
        assert got["task"] == "walk"
        assert (got == batch).all()
    assert store["state/batch/next/done"].tolist() == [False, False]


def test_bfloat16_needs_no_torch(store):
    value = [np.ones(2, ml_dtypes.bfloat16), ml_dtypes.bfloat16(1.5)]
    store.put_state("state", value)
    assert_same(store.get_state("state"), value)
