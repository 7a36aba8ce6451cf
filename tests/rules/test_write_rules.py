import itertools
import random

import numpy as np
import pytest

from tensorwell_core.dtypes import FLOAT32, INT64
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import contiguous, strided
from tensorwell_core.rules import overlap
from tensorwell_core.rules.memory_formats import formatted
from tensorwell_core.rules.resizing import appended, for_out, resized

MATRIX = contiguous(FLOAT32, (2, 3))
TRANSPOSED = strided(FLOAT32, (3, 2), (1, 3), 4)
EMPTY = contiguous(FLOAT32, (0,), 4)


@pytest.mark.parametrize("dynamism", ["unbounded", "bounded", "static"])
def test_resizing_to_the_same_shape_keeps_the_strides(dynamism):
    assert resized(TRANSPOSED, (3, 2), None, dynamism, 24) == TRANSPOSED


def test_an_unbounded_tensor_grows_contiguously_from_its_offset():
    grown = resized(TRANSPOSED, (5, 6, 7), None, "unbounded", 24)
    assert grown == contiguous(FLOAT32, (5, 6, 7), 4)


def test_restriding_an_expanded_tensor_asks_for_room_for_every_element():
    expanded = strided(FLOAT32, (4,), (0,))
    assert resized(expanded, (4,), "contiguous_format", "unbounded", 0).end == 16


@pytest.mark.parametrize("fmt", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 4, 1)])
def test_a_bounded_tensor_keeps_its_dimension_order(fmt, shape):
    layout = formatted(FLOAT32, shape, fmt)
    wanted = formatted(FLOAT32, (5, 4, 3, 2), fmt)
    assert resized(layout, wanted.shape, None, "bounded", 480) == wanted


def test_a_bounded_tensor_regrows_from_nothing():
    nothing = resized(MATRIX, (0, 0), None, "bounded", 24)
    assert resized(nothing, (1, 6), None, "bounded", 24) == contiguous(FLOAT32, (1, 6))


@pytest.mark.parametrize(
    ("shape", "fmt", "dynamism", "message"),
    [
        ((0, -2), None, "unbounded", "negative"),
        ((-1,), None, "unbounded", "negative"),
        ((2**62, 4, 0), None, "unbounded", "overflows"),
        ((2, 3), "preserve_format", "unbounded", "preserve_format"),
        ((7, 1), None, "bounded", "24 bytes.*needs 28"),
        ((6,), None, "bounded", "rank of 2"),
        ((3, 2), None, "static", r"\(2, 3\), not \(3, 2\)"),
    ],
)
def test_refused_resizes(shape, fmt, dynamism, message):
    with pytest.raises(InvalidArgument, match=message):
        resized(MATRIX, shape, fmt, dynamism, 24)


@pytest.mark.parametrize(("rows", "length"), [((3,), 3), ((4, 3), 6), ((0, 3), 2)])
def test_appended_rows_follow_the_last_element(rows, length):
    grown, region = appended(contiguous(FLOAT32, (2, 3), 5), rows)
    assert grown == contiguous(FLOAT32, (length, 3), 5)
    assert region == contiguous(FLOAT32, rows, 11)


def test_a_scalar_is_a_row_of_a_vector():
    assert appended(EMPTY, ()) == (contiguous(FLOAT32, (1,), 4), contiguous(FLOAT32, (), 4))


@pytest.mark.parametrize(
    ("layout", "rows", "message"),
    [
        (contiguous(FLOAT32, ()), (), "at least one"),
        (TRANSPOSED, (2,), "contiguous"),
        (MATRIX, (2, 2), "row of shape"),
        (MATRIX, (), "row of shape"),
        (MATRIX, (-1, 3), "negative"),
    ],
)
def test_refused_appends(layout, rows, message):
    with pytest.raises(InvalidArgument, match=message):
        appended(layout, rows)


def test_out_is_used_as_it_is_or_resized_from_nothing():
    assert for_out(TRANSPOSED, contiguous(FLOAT32, (3, 2)), "static", 0) == TRANSPOSED
    assert for_out(EMPTY, MATRIX, "unbounded", 0) == contiguous(FLOAT32, (2, 3), 4)
    assert for_out(contiguous(FLOAT32, (0, 3)), MATRIX, "bounded", 24) == MATRIX


@pytest.mark.parametrize(
    ("out", "dynamism", "message"),
    [
        (TRANSPOSED, "unbounded", r"resize_\(0\)"),
        (contiguous(INT64, (2, 3)), "unbounded", "dtype int64"),
        (EMPTY, "static", "static"),
        (contiguous(FLOAT32, (0, 3)), "bounded", "up to 0 bytes"),
    ],
)
def test_refused_outs(out, dynamism, message):
    with pytest.raises(InvalidArgument, match=message):
        for_out(out, MATRIX, dynamism, 0)


@pytest.mark.parametrize("listed", [1 << 20, 0], ids=["by listing", "by solving"])
def test_overlap_agrees_with_counting_offsets(listed, monkeypatch):
    monkeypatch.setattr(overlap, "_MAX_LISTED_ELEMENTS", listed)
    rng = random.Random(0)
    for _ in range(3000):
        shape = tuple(rng.choices([0, 1, 2, 2, 3, 3, 4, 5], k=rng.randrange(5)))
        strides = tuple(rng.randrange(30) for _ in shape)
        offsets = [np.dot(at, strides) for at in itertools.product(*map(range, shape))]
        repeats = len(set(offsets)) < len(offsets)
        assert overlap.overlaps_itself(strided(FLOAT32, shape, strides)) == repeats


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((2**20, 2**20), (1, 2**20), False),
        ((2**40, 8), (4, 1), True),
        ((2**50,), (0,), True),
        ((10**6, 10**6), (10**6 + 1, 10**6), False),
        ((10**6 + 1, 10**6 + 2), (10**6 + 1, 10**6), True),
    ],
)
def test_overlap_of_huge_layouts(shape, strides, expected):
    assert overlap.overlaps_itself(strided(FLOAT32, shape, strides)) == expected


def test_a_layout_that_defeats_the_solver_is_refused():
    rng = random.Random(0)
    strides = tuple(rng.randrange(2**53, 2**54) for _ in range(40))
    with pytest.raises(InvalidArgument, match="too intricate"):
        overlap.overlaps_itself(strided(FLOAT32, (2,) * 40, strides))


def test_scalar_fills_skip_repeats():
    expanded = strided(FLOAT32, (2**40, 3), (0, 1), 2)
    assert overlap.without_repeats(expanded) == strided(FLOAT32, (1, 3), (0, 1), 2)
    assert overlap.without_repeats(strided(FLOAT32, (0, 3), (0, 1))).numel == 0


def test_assignment_drops_leading_ones_and_copy_does_not():
    assert overlap.assigned_shape((1, 1, 3), (3,)) == (3,)
    assert overlap.assigned_shape((1,), (2, 0)) == (1,)
    with pytest.raises(InvalidArgument, match="broadcast"):
        overlap.check_broadcast((1, 3), (3,))
    with pytest.raises(InvalidArgument, match="broadcast"):
        overlap.assigned_shape((2, 3), (3,))
