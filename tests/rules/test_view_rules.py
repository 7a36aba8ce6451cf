import pytest

from tensorwell_core.dtypes import FLOAT32, FLOAT64, UINT8, resolve
from tensorwell_core.errors import InvalidArgument, InvalidIndex
from tensorwell_core.layout import contiguous, strided
from tensorwell_core.rules import memory_formats, views


def packed(*shape):
    return contiguous(FLOAT32, shape)


def laid(shape, strides, offset=0):
    return strided(FLOAT32, shape, strides, offset)


SCALAR, MATRIX, CUBE, EMPTY = packed(), packed(2, 3), packed(2, 3, 4), packed(0, 3)
TRANSPOSED = laid((3, 2), (1, 3))
ENORMOUS = 10**5000


@pytest.mark.parametrize(
    ("rule", "arguments", "expected"),
    [
        (views.view, (CUBE, (-1, 4)), packed(6, 4)),
        (views.view, (SCALAR, (1, 1)), packed(1, 1)),
        (views.view, (EMPTY, (-1, 5)), packed(0, 5)),
        (views.view, (laid((0, 3), (7, 7)), (0, 3)), laid((0, 3), (7, 7))),
        (views.view, (TRANSPOSED, (3, 1, 2)), laid((3, 1, 2), (1, 6, 3))),
        (views.view, (packed(256, 256, 256, 256), (-1,)), packed(2**32)),
        (views.view_dtype, (MATRIX, resolve("int32")), contiguous(resolve("int32"), (2, 3))),
        (views.view_dtype, (laid((2, 3), (3, 1), 1), UINT8), contiguous(UINT8, (2, 12), 4)),
        (views.view_dtype, (packed(3, 4), FLOAT64), contiguous(FLOAT64, (3, 2))),
        (views.unflatten, (CUBE, -1, (2, -1)), packed(2, 3, 2, 2)),
        (views.squeeze, (packed(1, 2, 1), None), packed(2)),
        (views.squeeze, (packed(1, 2, 1), (0, 1)), packed(2, 1)),
        (views.unsqueeze, (MATRIX, 1), packed(2, 1, 3)),
        (views.permute, (CUBE, (2, 0, -2)), laid((4, 2, 3), (1, 12, 4))),
        (views.transpose, (SCALAR, 0, -1), SCALAR),
        (views.t, (MATRIX,), TRANSPOSED),
        (views.movedim, (CUBE, (0,), (-1,)), laid((3, 4, 2), (4, 1, 12))),
        (views.expand, (packed(3, 1), (2, -1, 4)), laid((2, 3, 4), (0, 1, 0))),
        (views.expand, (MATRIX, (1, 2, 3)), packed(1, 2, 3)),
        (views.narrow, (MATRIX, 1, -2, 2), laid((2, 2), (3, 1), 1)),
        (views.select, (CUBE, 1, -2), laid((2, 4), (12, 1), 4)),
        (views.diagonal, (MATRIX, -1, 0, 1), laid((1,), (4,), 3)),
        (views.diagonal, (MATRIX, 7, 0, 1), laid((0,), (4,))),
        (views.unfold, (packed(7), 0, 3, 2), laid((3, 3), (2, 1))),
        (views.as_strided, (laid((1,), (1,), 2), (4,), (1,), None, 24), laid((4,), (1,), 2)),
        (views.as_strided, (MATRIX, (0,), (1,), 99, 24), laid((0,), (1,), 99)),
        (views.try_view, (TRANSPOSED, (6,)), None),
        (views.flattened_shape, (CUBE, 1, -1), (2, 12)),
        (views.flattened_shape, (CUBE, 1, 1), None),
        (views.flattened_shape, (SCALAR, 0, -1), (1,)),
    ],
)
def test_views(rule, arguments, expected):
    assert rule(*arguments) == expected


@pytest.mark.parametrize(
    ("rule", "arguments", "message"),
    [
        (views.view, (TRANSPOSED, (6,)), "use reshape"),
        (views.try_view, (MATRIX, (5,)), "invalid for 6"),
        (views.view, (MATRIX, (-1, -1)), "only one"),
        (views.view, (EMPTY, (-1, 0)), "ambiguous"),
        (views.view, (EMPTY, (0, -2)), "negative"),
        (views.view, (EMPTY, (0, 2**62, 2**62)), "overflows"),
        (views.view, (MATRIX, (-1, ENORMOUS)), "overflows"),
        (views.view_dtype, (TRANSPOSED, UINT8), "last stride"),
        (views.view_dtype, (packed(2, 0), FLOAT64), "multiple of 8"),
        (views.flattened_shape, (CUBE, 2, 1), "comes after"),
        (views.unflatten, (EMPTY, 1, (2, 2)), "invalid for 3"),
        (views.unsqueeze, (packed(*[1] * 64), 0), "at most 64"),
        (views.permute, (MATRIX, (0, -2)), "more than once"),
        (views.t, (CUBE,), "at most 2"),
        (views.expand, (MATRIX, (4, 3)), "only 1s"),
        (views.expand, (MATRIX, (-1, 2, 3)), "leading"),
        (views.expand, (SCALAR, (2**62,)), "limit"),
        (views.expand, (MATRIX, (ENORMOUS, 3)), "overflows"),
        (views.narrow, (MATRIX, 1, 2, ENORMOUS), "exceeds"),
        (views.unfold, (MATRIX, 0, 1, 0), "positive"),
        (views.as_strided, (MATRIX, (7,), (1,), 0, 24), "need 28 bytes.*has 24"),
        (views.as_strided, (MATRIX, (0, -2), (1, 1), 0, 24), "negative"),
        (views.as_strided, (MATRIX, (1,), (-1,), 0, 24), "negative"),
        (memory_formats.formatted, (FLOAT32, (2, 3), "channels_last"), "needs 4"),
        (memory_formats.formatted, (FLOAT32, (2, 3), "preserve_format"), "needs a tensor"),
        (memory_formats.permuted, (FLOAT32, (2, 3), (0, -1)), "once"),
        (memory_formats.like, (packed(2, 3, 4, 5), FLOAT32, "channels_last", False), "row-major"),
        (memory_formats.parse, ("fortran",), "unknown memory format"),
        (memory_formats.parse, ([],), "unknown memory format"),
    ],
)
def test_refusals_name_their_cause(rule, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        rule(*arguments)


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        (views.wrap_dim, (1, 0)),
        (views.wrap_dim, (-ENORMOUS, 2)),
        (views.select, (SCALAR, 0, 0)),
        (views.select, (MATRIX, 0, 2)),
        (views.select, (EMPTY, 0, 0)),
        (views.narrow, (MATRIX, 1, 4, 0)),
    ],
)
def test_out_of_range_is_an_index_error(rule, arguments):
    with pytest.raises(InvalidIndex):
        rule(*arguments)


def test_format_names():
    assert memory_formats.parse("Torch.Channels_Last_3D") == "channels_last_3d"
    assert memory_formats.parse("contiguous") == "contiguous_format"
    assert memory_formats.parse("preserve_format") == "preserve_format"


def test_packed_strides():
    assert memory_formats.formatted(FLOAT32, (2, 0, 3), None).strides == (3, 3, 1)
    assert memory_formats.formatted(FLOAT32, (2, 0, 4, 5), "channels_last").strides == (0, 1, 0, 0)
    assert memory_formats.permuted(FLOAT32, (2, 3, 4), (2, 0, 1)).strides == (3, 1, 6)


def test_channels_last_is_dense_and_recognised():
    images = memory_formats.formatted(FLOAT32, (2, 3, 4, 5), "channels_last")
    assert images.strides == (60, 1, 15, 3)
    assert memory_formats.is_dense(images)
    assert memory_formats.is_contiguous(images, "channels_last")
    assert not memory_formats.is_contiguous(images)
    assert memory_formats.suggested(images) == "channels_last"
    assert memory_formats.suggested(packed(2, 3, 4, 5)) == "contiguous_format"


@pytest.mark.parametrize(
    ("strides", "preserved"),
    [((1, 3), (1, 3)), ((2, 6), (1, 3)), ((0, 1), (4, 1)), ((1, 0), (4, 1))],
)
def test_strides_are_preserved_only_where_the_device_has_them(strides, preserved):
    source = laid((3, 4), strides, 5)
    assert memory_formats.like(source, UINT8, None, True) == strided(UINT8, (3, 4), preserved)
    assert memory_formats.like(source, UINT8, None, False) == contiguous(UINT8, (3, 4))
