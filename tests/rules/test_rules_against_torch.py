"""Each rule beside real PyTorch: the same layout or bits, or the same kind of refusal."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rules.arguments import FORMATS, VIEW_ARGUMENTS, basic_index, dims, sizes
from tensorwell_core.dtypes import BUILT_IN, FLOAT32, resolve
from tensorwell_core.errors import InvalidArgument, InvalidIndex
from tensorwell_core.layout import Layout, strided
from tensorwell_core.rules import indexing, memory_formats, overlap, resizing, scalars, views

torch = pytest.importorskip("torch")

# Hypothesis supplies a generator, and each example spends it on many cases: drawing every size
# through a strategy would take far longer than the rules do.
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=20)
CASES = 50
generators = st.randoms(use_true_random=True)

STORAGE = torch.zeros(1 << 16)


def random_layout(rng):
    shape = sizes(rng)
    order = list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    elif rng.random() < 0.4:
        order = order[:1] + order[2:] + order[1:2]
    strides = list(memory_formats.permuted(FLOAT32, shape, tuple(order)).strides)
    for dim in range(len(shape)):
        if rng.random() < 0.2:
            strides[dim] = rng.choice([0, 1, 2, 6, strides[dim] * 2])
    return strided(FLOAT32, shape, tuple(strides), rng.randrange(3))


def tensor_of(layout, storage=STORAGE):
    return storage.as_strided(layout.shape, layout.strides, layout.offset)


def outcome(call, *arguments, refusals, **keywords):
    try:
        result = call(*arguments, **keywords)
    except refusals as error:
        return "out of range" if isinstance(error, IndexError) else "refused"
    if isinstance(result, torch.Tensor):
        dtype = resolve(result.dtype)
        return strided(dtype, tuple(result.shape), result.stride(), result.storage_offset())
    return result


def ours(call, *arguments):
    return outcome(call, *arguments, refusals=InvalidArgument)


def theirs(call, *arguments, **keywords):
    return outcome(call, *arguments, refusals=(RuntimeError, IndexError, ValueError), **keywords)


@pytest.mark.parametrize("name", VIEW_ARGUMENTS)
@SEEDED
@given(rng=generators)
def test_views(name, rng):
    for _ in range(CASES):
        layout = random_layout(rng)
        arguments = VIEW_ARGUMENTS[name](rng, layout)
        expected = theirs(getattr(tensor_of(layout), name), *arguments)
        assert ours(getattr(views, name), layout, *arguments) == expected, (layout, arguments)


def flatten(layout, start, end):
    shape = views.flattened_shape(layout, start, end)
    if shape is None:
        return layout
    return views.try_view(layout, shape) or memory_formats.formatted(layout.dtype, shape, None)


@SEEDED
@given(generators)
def test_flatten_and_dtype_views(rng):
    for _ in range(CASES):
        layout = random_layout(rng)
        tensor, span = tensor_of(layout), dims(rng, layout, 2)
        assert ours(flatten, layout, *span) == theirs(tensor.flatten, *span), (layout, span)
        for name in ("uint8", "int32", "float64"):
            expected = theirs(tensor.view, getattr(torch, name))
            assert ours(views.view_dtype, layout, resolve(name)) == expected, layout


@SEEDED
@given(generators)
def test_as_strided(rng):
    for _ in range(CASES):
        wanted, offset = random_layout(rng), rng.choice([None, -1, 0, 5])
        source = strided(FLOAT32, (2,), (1,), 3)
        arguments = (wanted.shape, wanted.strides, offset)
        expected = theirs(tensor_of(source, torch.zeros(16)).as_strided, *arguments)
        assert ours(views.as_strided, source, *arguments, 64) == expected, arguments


@SEEDED
@given(generators)
def test_basic_indexing(rng):
    for _ in range(3 * CASES):
        layout = random_layout(rng)
        index = basic_index(rng, layout)
        expected = theirs(tensor_of(layout).__getitem__, index)
        assert ours(indexing.basic, layout, index) == expected, (layout, index)


@pytest.mark.parametrize("fmt", FORMATS)
@SEEDED
@given(rng=generators)
def test_memory_formats_and_resizing(fmt, rng):
    keyword = {"memory_format": getattr(torch, fmt)}
    assert memory_formats.parse(getattr(torch, fmt)) == fmt
    for _ in range(CASES):
        layout = random_layout(rng)
        tensor, shape = tensor_of(layout), rng.choice([layout.shape, sizes(rng)])
        assert memory_formats.is_contiguous(layout, fmt) == tensor.is_contiguous(**keyword), layout
        expected = theirs(torch.empty, shape, **keyword)
        assert ours(memory_formats.formatted, FLOAT32, shape, fmt) == expected
        expected = theirs(torch.empty_like, tensor, **keyword)
        assert ours(memory_formats.like, layout, FLOAT32, fmt, True) == expected, layout
        expected = theirs(tensor_of(layout).resize_, shape, **keyword)
        assert ours(resizing.resized, layout, shape, fmt, "unbounded", 0) == expected
        expected = theirs(tensor.resize_, shape)
        assert ours(resizing.resized, layout, shape, None, "unbounded", 0) == expected


@SEEDED
@given(generators)
def test_suggested_and_permuted(rng):
    for _ in range(4 * CASES):
        layout = random_layout(rng)
        resize_as = torch.empty(0).resize_as_
        expected = theirs(resize_as, tensor_of(layout), memory_format=torch.preserve_format)
        fmt = memory_formats.suggested(layout)
        assert memory_formats.formatted(FLOAT32, layout.shape, fmt) == expected, layout
        order = tuple(rng.sample(range(layout.ndim), layout.ndim))
        expected = theirs(torch.empty_permuted, layout.shape, order)
        assert ours(memory_formats.permuted, FLOAT32, layout.shape, order) == expected


@SEEDED
@given(generators)
def test_broadcasting(rng):
    for _ in range(CASES):
        source, target = sizes(rng, rng.randrange(4)), sizes(rng, rng.randrange(4))
        copied = theirs(torch.zeros(target).copy_, torch.zeros(source))
        accepted = ours(overlap.check_broadcast, source, target) is None
        assert accepted == isinstance(copied, Layout), (source, target)
        assigned = theirs(torch.zeros(target).__setitem__, ..., torch.zeros(source))
        accepted = ours(overlap.assigned_shape, source, target) != "refused"
        assert accepted == (assigned is None), (source, target)


def fill_values(rng):
    yield from (True, False, 0, 0.0, -0.0, math.nan, math.inf, -math.inf, 1j, 2 + 0j)
    for _ in range(CASES // 5):
        sign = rng.choice([1, -1])
        yield max(sign * 2 ** rng.choice([7, 8, 15, 16, 31, 32, 63]) + rng.randint(-2, 2), -(2**63))
        yield sign * rng.getrandbits(rng.randint(1, 63))
        # Few significant bits, so that ties are common, and sometimes a nudge off the tie.
        significand = 1 + rng.randrange(16) / 2 ** rng.choice([4, 9, 12]) + rng.choice([0, 2**-30])
        exponent = rng.choice([rng.randint(-26, 17), rng.randint(-150, -124), 127, 128])
        yield sign * math.ldexp(significand, exponent)
        yield complex(rng.uniform(-9, 9), sign * math.ldexp(significand, exponent))


def filled_bytes(value, dtype):
    """PyTorch's element, through the sizes at which it does check the range."""
    if dtype.name == "float8_e8m0fnu" and isinstance(value, int) and value < 0:
        raise ValueError("PyTorch drops the sign")
    if dtype.name == "float8_e8m0fnu" and isinstance(value, complex) and not value.imag:
        value = value.real  # PyTorch holds even the zero imaginary part to a range with no zero
    length = 1 if dtype.name == "complex32" else 2
    tensor = torch.empty(length, dtype=getattr(torch, dtype.name)).fill_(value)
    return bytes(tensor[:1].view(torch.uint8).tolist())


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize("dtype", BUILT_IN, ids=str)
@SEEDED
@given(rng=generators)
def test_scalar_bits(dtype, rng):
    for value in fill_values(rng):
        assert ours(scalars.encode, value, dtype) == theirs(filled_bytes, value, dtype), value


def test_tensors_as_indices_and_scalars():
    position, positions = indexing.normalize((torch.tensor(3), torch.tensor([1])))
    assert (position, positions.tolist()) == (3, [1])
    assert scalars.parse(torch.tensor(1.5, dtype=torch.bfloat16)) == 1.5
    for refused in (torch.tensor(True), torch.tensor([True]), torch.ones(2, dtype=torch.bfloat16)):
        with pytest.raises(InvalidIndex):
            indexing.normalize(refused)
    with pytest.raises(InvalidArgument):
        scalars.parse(torch.empty((), device="meta"))
