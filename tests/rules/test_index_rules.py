import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensorwell_core.dtypes import INT64
from tensorwell_core.errors import InvalidArgument, InvalidIndex
from tensorwell_core.layout import contiguous, strided
from tensorwell_core.limits import MAX_INDEX_ELEMENTS, MAX_INT64
from tensorwell_core.rules import indexing

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
CUBE = contiguous(INT64, (2, 3, 4))


def comparable(index):
    return [
        (item.shape, item.dtype, item.tolist()) if isinstance(item, np.ndarray) else repr(item)
        for item in index
    ]


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("", ()),
        ("0:10,::2", np.s_[0:10, ::2]),
        (" ... , None , -1 ,", np.s_[..., None, -1]),
        ("[1, 5, 7], : ", np.s_[np.array([1, 5, 7]), :]),
        ("[[1],[2]],[3,4](1, 2)", (np.array([[1], [2]]), np.array([[3, 4]]))),
    ],
)
def test_parse(text, index):
    assert comparable(indexing.parse(text)) == comparable(index)


@pytest.mark.parametrize(
    "text",
    [
        *(",", "1,,2", "1.5", "1:2:3:4", "True", "1_0", "\N{ARABIC-INDIC DIGIT ONE}"),
        *("[true]", "[1.0]", "[1e3]", "[1,[2]]", "[[1],2]", "[1", "[1]2", "[1](2)"),
        "[](0,9223372036854775807,9223372036854775807)",
        "[](0," + "9" * 30 + ")",
        "[1](" + "1," * 64 + "1)",
        pytest.param("9" * 10**6, id="long integer"),
        pytest.param("[" + "9" * 10**6 + "]", id="long entry"),
        pytest.param("[" * 10**5 + "]" * 10**5, id="deep"),
        pytest.param("0," * 10**6, id="many items"),
        pytest.param(" " * 10**6 + ".", id="many spaces"),
        pytest.param("[" + "0," * MAX_INDEX_ELEMENTS + "0]", id="many entries"),
    ],
)
def test_malformed_text(text):
    with pytest.raises(InvalidArgument):
        indexing.parse(text)


integers = st.integers(-MAX_INT64, MAX_INT64)
bounds = st.none() | integers
items = st.one_of(
    integers,
    st.sampled_from([None, ...]),
    st.builds(slice, bounds, bounds, bounds),
    arrays.arrays(np.int64, arrays.array_shapes(min_side=0, max_side=3)),
)


@SEEDED
@given(st.lists(items, max_size=5).map(tuple))
def test_parse_undoes_render(index):
    assert comparable(indexing.parse(indexing.render(index))) == comparable(index)


def test_the_longest_array_survives_as_text():
    positions = np.arange(MAX_INDEX_ELEMENTS).reshape(-1, 1, 1)
    assert np.array_equal(indexing.parse(indexing.render((positions,)))[0], positions)


@SEEDED
@given(st.lists(st.sampled_from([*"[](),: -.01\nx", "...", "None", "[1]", "9" * 20])).map("".join))
def test_any_text_is_an_index_or_one_of_our_errors(text):
    with contextlib.suppress(InvalidArgument):
        index = indexing.parse(text)
        assert comparable(indexing.parse(indexing.render(index))) == comparable(index)
        indexing.select(CUBE, index)


def test_normalize_gives_plain_values():
    given = (np.int8(1), np.array(2), slice(np.int64(1), 10**30), range(2), [np.uint8([3])], [])
    plain = (1, 2, slice(1, MAX_INT64), np.arange(2), np.array([[3]]), np.arange(0))
    assert comparable(indexing.normalize(given)) == comparable(plain)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (True, "masks"),
        (np.True_, "masks"),
        ([1, True], "masks"),
        (np.ones(2, bool), "masks"),
        (1.0, "made of integers"),
        ("0", "made of integers"),
        (slice(0.5), "made of integers"),
        (np.ones(2), "float64"),
        ([[1], [1, 2]], "equal lengths"),
        (2**63, "out of range"),
        ([2**63], "out of range"),
        (np.uint64([2**64 - 1]), "out of range"),
        (range(10**30), "at most"),
        ([[0] * 10**5] * 10**5, "at most"),
        (np.broadcast_to(0, (2**40,)), "at most"),
        ((np.zeros(MAX_INDEX_ELEMENTS, int), [0]), "at most"),
    ],
)
def test_refused_indices(index, message):
    with pytest.raises(InvalidArgument, match=message):
        indexing.normalize(index)


def test_basic_indexing():
    assert indexing.basic(CUBE, (-1,)) == contiguous(INT64, (3, 4), 12)
    assert indexing.basic(CUBE, np.s_[1, None, ..., 1::2]) == strided(
        INT64, (1, 3, 2), (12, 4, 2), 13
    )
    assert indexing.select(CUBE, (...,)) == (CUBE, None, (2, 3, 4))


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (np.s_[::-1,], InvalidArgument, "positive"),
        (np.s_[::0,], InvalidArgument, "positive"),
        ((np.arange(1),), InvalidArgument, "store.read"),
        ((0, 3), InvalidIndex, "dim 1 of size 3"),
        ((0, 0, 0, 0), InvalidIndex, "too many"),
    ],
)
def test_refused_views(index, error, message):
    with pytest.raises(error, match=message):
        indexing.basic(CUBE, index)


def test_a_huge_gather_is_measured_without_being_made():
    rows = np.zeros((2**19, 1), np.int64)
    assert indexing.select(CUBE, (rows, rows.T)).shape == (2**19, 2**19, 4)


def test_gathers_agree_with_numpy():
    rng = random.Random(0)
    choices = [None, ..., 0, -1, 2, slice(None), slice(1, None), slice(None, None, 2)]
    choices += [np.array(rows) for rows in ([0], [1, -2], [0, 2, 1], [[0], [1]])]
    for _ in range(5000):
        layout = contiguous(INT64, tuple(rng.choices([2, 3, 4], k=rng.randrange(6))))
        storage = np.arange(layout.numel)
        index = tuple(rng.choices(choices, k=rng.randrange(1, 6)))
        if sum(item is ... for item in index) > 1:
            continue
        try:
            expected = storage.reshape(layout.shape)[index]
        except IndexError:
            with pytest.raises(InvalidIndex):
                indexing.select(layout, index)
            continue
        view, gather, shape = indexing.select(layout, index)
        strides = [stride * 8 for stride in view.strides]
        window = np.ndarray(view.shape, np.int64, storage, view.offset * 8, strides)
        assert shape == expected.shape
        assert np.array_equal(window if gather is None else window[gather], expected)
