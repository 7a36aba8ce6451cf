"""What PyTorch does and Tensorwell must not, in the order of docs/differences.md."""

import math

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB
from semantics.support import DTYPES, fill_of, layout, refused, storage_bytes

NAN = fill_of("float32")


@pytest.mark.parametrize(
    ("size", "memory_format", "error"),
    [
        ((2**62, 4), None, "overflows"),
        ((2**40,), None, "capacity|memory"),
        ((2, -3), None, "negative"),
        ((4, 5), "channels_last", "needs 4 dimensions"),
    ],
)
def test_a_failed_resize_changes_nothing(store, size, memory_format, error):
    x = store.tensor([[1, 2], [3, 4]], name="x")
    before = (layout(x), x.capacity, x.version, x.tolist(), store.usage().used)
    with pytest.raises(tw.TensorwellError, match=error):
        x.resize_(size, memory_format=memory_format)
    for seen in (x, store["x"]):
        assert (layout(seen), seen.capacity, seen.version, seen.tolist()) == before[:-1]
    assert store.usage().used == before[-1]


def test_restriding_an_expanded_tensor_makes_room_for_every_element(store):
    x = store.ones(1).expand(4).resize_(4, memory_format="contiguous_format")
    assert (x.stride(), x.capacity) == ((1,), 16)
    assert x.tobytes() == np.float32(1).tobytes() + NAN * 3


def test_a_storage_grows_under_a_live_array(store):
    x = store.arange(4)
    array = x.numpy()
    x.resize_(MiB)[-1] = 9
    x.resize_(0)
    assert array.tolist() == [0, 1, 2, 3]
    x.resize_(MiB)[0] = 7
    assert (x[0].item(), x[-1].item()) == (7, 9)
    assert array[0] == (7 if store.shared_memory else 0)


def test_a_storage_never_shrinks_beneath_a_view(store):
    x = store.zeros(MiB)
    tail = x[-2:]
    x.resize_(0).reserve_(0)
    assert x.capacity == 4 * MiB
    assert tail.fill_(5).tolist() == [5, 5]


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("length", [1000, MiB])
def test_new_memory_never_shows_old_bytes(store, deterministic, length):
    options = {"deterministic": deterministic}
    for make in (
        lambda: store.empty(length, **options),
        lambda: store.empty_strided(2, length - 1, **options),
        lambda: store.empty(length - 100, **options).resize_(length, **options),
        lambda: store.empty(length - 100, **options).reserve_(4 * length, **options),
        lambda: store.empty(length, deferred=True, **options).reserve_(0),
    ):
        store.full(length, 1234.5, name="secret")
        store.delete("secret")
        store.usage()  # over HTTP, this request carries the release of the handle
        assert storage_bytes(make()) == (NAN if deterministic else bytes(4)) * length


def test_growth_keeps_the_bytes_of_a_partial_element(store):
    x = store.tensor([1, 2, 3, 4, 5, 6], "uint8")[:4].view("int32").resize_(3)
    assert x.tobytes() == bytes([1, 2, 3, 4, 5, 6, 0xFF, 0x7F]) + fill_of("int32")


def test_stale_values_come_only_from_the_tensors_own_storage(store):
    x = store.arange(4, dtype="int8")
    assert x[1:2].as_strided(4, 1, 0).tolist() == [0, 1, 2, 3]
    assert x.resize_(2).resize_(6).tolist() == [0, 1, 2, 3, 127, 127]
    group = store.put_group("g", {"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    assert group["b"][1:].as_strided(2, 1, 0).tolist() == [3, 4]
    with refused("out of bounds"):
        group["b"].as_strided(3, 1, 0)
    with pytest.raises(tw.Conflict):
        group["b"][:1].resize_(100)


def test_one_validator_refuses_every_bad_size(store):
    x = store.empty(0)
    for size, cause in [((-2, 0), "negative"), ((0, 2**62, 2**62), "overflows")]:
        for call in (store.empty, store.zeros, x.new_empty, x.resize_, x.view, x.reshape):
            with refused(cause):
                call(size)
    for call in (x.expand, lambda size: x.as_strided(size, (1, 1))):
        with refused("negative"):
            call((-2, 0))
    with refused("stride that is negative"):
        store.empty_strided((1,), (-1,))


def test_zero_strides_and_offsets_cannot_outgrow_the_capacity(store):
    with refused(r"2\*\*56"):
        store.ones(1).expand(2**62)
    vast, far = store.ones(1).expand(2**50), store.ones(1).as_strided(0, 1, 2**50)
    reads = [vast.tobytes, vast.digest, vast.stats, lambda: vast.numpy(copy=True)]
    for call in (*reads, vast.clone, vast.contiguous, lambda: far.resize_(1)):
        with pytest.raises(tw.OutOfMemory):
            call()
    assert vast.fill_(3)[-1].item() == 3


@pytest.mark.parametrize("side", [4, 700])
def test_an_overlapping_copy_reads_its_whole_source_first(store, side):
    values = np.arange(side * side).reshape(side, side)
    x = store.tensor(values)
    assert np.array_equal(x.copy_(x.t()), values.T)
    x[1:] = x[:-1]
    assert np.array_equal(x[1:], values.T[:-1])
    x[:] = x.numpy()[::-1]
    assert np.array_equal(x[:-1], values.T[-2::-1])


def test_only_a_scalar_fill_writes_a_target_that_overlaps_itself(store):
    for x in (store.zeros(1).expand(4), store.zeros(3).unfold(0, 2, 1)):
        for write in (
            lambda x: x.copy_(np.ones(x.shape)),
            lambda x: x.fill_(np.array(1.0)),
            lambda x: x.uniform_(),
            lambda x: store.rand(x.shape, out=x),
        ):
            with refused("share one memory location"):
                write(x)
        assert x.stats().max == 0
        assert x.fill_(2).stats().min == 2
    with refused("share one memory location"):
        store.randperm(4, out=store.zeros(1).expand(4))


@pytest.mark.parametrize("length", [0, 1, 2])
def test_one_range_check_at_every_size(store, length):
    for dtype, value in [
        ("float16", 65519),
        ("bfloat16", 3.4e38),
        ("float8_e4m3fn", 449),
        ("complex32", 1e5j),
        ("int64", 2.0**63),
        ("float8_e8m0fnu", -4),
    ]:
        with refused("overflows"):
            store.full(length, value, dtype=dtype)
        with refused("overflows"):
            store.empty(length, dtype=dtype).fill_(value)


def test_randperm_refuses_a_dtype_that_would_repeat_values(store):
    assert sorted(store.randperm(257, dtype="bfloat16").tolist()) == list(range(257))
    with refused("257"):
        store.randperm(258, dtype="bfloat16")


def test_sequences_are_exact_or_refused(store):
    for dtype in ("int32", "int64"):
        assert store.arange(0, 2.5, dtype=dtype).tolist() == [0, 1, 2]
    assert store.arange(-(2**63), 2**63 - 1, 2**62).tolist() == [-(2**63), -(2**62), 0, 2**62]
    assert store.linspace(-3e38, 3e38, 3).tolist() == np.float32([-3e38, 0, 3e38]).tolist()
    with refused("whole start and step"):
        store.arange(0, 3, 0.5, dtype="int32")
    with refused("overflows int8"):
        store.arange(200, dtype="int8")


def test_each_sequence_has_one_formula(store):
    index = np.arange(600_001)
    for dtype in ("float32", "float64"):
        ramp = store.arange(0.1, 60_000.15, 0.1, dtype=dtype)
        assert np.array_equal(ramp, (0.1 + index * 0.1).astype(dtype))
        step = (7 - 0.3) / 600_000
        line = np.where(index < 300_000, 0.3 + step * index, 7 - step * index[::-1])
        assert np.array_equal(store.linspace(0.3, 7, 600_001, dtype=dtype), line.astype(dtype))


@pytest.mark.parametrize("device", ["shm", "meta"])
def test_meta_skips_no_check(store, device):
    x = store.empty(4, dtype="int8", device=device)
    for call, cause in [
        (lambda: x.as_strided(5, 1), "out of bounds"),
        (lambda: x.resize_(2**62, 4), "overflows"),
        (lambda: x.fill_(128), "overflows int8"),
        (lambda: x.copy_([1, 2, 3, 128]), "overflows int8"),
        (lambda: x[:1].expand(4).copy_(x), "share one memory location"),
        (lambda: store.randperm(129, dtype="int8", device=device), "128"),
    ]:
        with refused(cause):
            call()


@pytest.mark.parametrize("device", ["shm", "meta", "disk"])
def test_out_of_the_wrong_shape_is_refused(store, device):
    out = store.zeros(2, 3, device=device)
    for factory in (store.empty, store.ones, store.arange, store.randperm, store.rand):
        with refused(r"resize_\(0\)"):
            factory(6, out=out)
    assert out.shape == (2, 3)
    assert store.ones(2, 3, out=out) is out


def test_an_unbounded_tensor_grows_up_to_the_capacity(store):
    x = store.empty(1, dtype="uint8")
    assert (x.dynamism, x.resize_(8, MiB).capacity) == ("unbounded", 8 * MiB)
    with pytest.raises(tw.OutOfMemory):
        x.resize_(store.usage().capacity + 1)


def test_a_deferred_tensor_raises_until_its_first_write(store):
    x = store.empty(3, deferred=True)
    with refused("first write"):
        x.numpy()
    x[0] = 0
    assert x.tobytes() == bytes(4) + NAN * 2


def test_deterministic_is_one_option_and_on_by_default(open_store):
    default, lax = open_store(), open_store(deterministic=False)
    assert default.empty(1).tobytes() == lax.empty(1, deterministic=True).tobytes() == NAN
    assert lax.empty(1).tobytes() == default.empty(1, deterministic=False).tobytes() == bytes(4)
    assert default.empty(0).resize_(1).tobytes() == NAN
    assert lax.empty(0).resize_(1).tobytes() == bytes(4)
    assert lax.empty(0).resize_(1, deterministic=True).tobytes() == NAN


def test_rank_is_at_most_64(store):
    x = store.ones((1,) * 64)
    assert x.numpy().ndim == 64
    for call in (lambda: store.empty((1,) * 65), lambda: x.unsqueeze(0), lambda: x[None]):
        with refused("at most 64"):
            call()


def test_a_seed_is_drawn_and_reported(store):
    x = store.randn(8, name="x")
    assert store["x"].seed == x.seed < 2**53
    assert store.randn(8, seed=x.seed).tobytes() == x.tobytes() != store.randn(8).tobytes()
    first = x.seed
    assert x.uniform_().seed != first
    assert store.rand(8, seed=x.seed).tobytes() == x.tobytes()
    assert store.zeros(1).seed is None


def test_a_nan_of_either_sign_is_the_fill(store):
    for dtype in DTYPES[DTYPES.index("float16") :]:
        assert store.full(1, -math.nan, dtype=dtype).tobytes() == fill_of(dtype)


def test_a_real_complex_number_fills_e8m0(store):
    assert store.full(1, 2 + 0j, dtype="float8_e8m0fnu").item() == 2


def test_written_out_numbers_must_fit_where_arrays_wrap(store):
    x = store.zeros(1, dtype="uint8")
    for write in (x.copy_, x.append_, lambda value: x.assign_(..., value)):
        for value in (300, [300], [np.int64(300)], [math.nan], [1j]):
            with refused("overflows|imaginary"):
                write(value)
    assert x.tolist() == [0]
    assert x.copy_(np.array([300])).tolist() == [44]


def test_indices_are_basic(store):
    x = store.arange(6, name="x")
    for index in (True, np.ones(6, bool), 1.0, (..., ..., slice(None), slice(0, None))):
        with pytest.raises(IndexError):
            x[index]
    with refused("step must be positive"):
        x[::-1]
    with refused("store.read"):
        x[[0, 1]]
    assert store.read("x", np.array([5, 0], np.uint8)).tolist() == [5, 0]


def test_a_layout_too_intricate_to_check_is_not_written(store):
    strides = [2**40 + 3 ** (dim + 2) * 7919 % 2**38 for dim in range(30)]
    x = store.empty_strided((2,) * 30, strides, device="meta")
    with refused("too intricate"):
        x.uniform_()


def test_uniform_needs_a_value_between_its_bounds(store):
    with refused("no value"):
        store.empty(2, dtype="float16").uniform_(1.0001, 1.0002)


def test_comparing_with_a_number_raises(store):
    x = store.ones(2)
    for compare in (lambda: x[0] == 1, lambda: x[0] != 1.0, lambda: 1 in x):
        with pytest.raises(TypeError, match=r"item\(\)"):
            compare()
    assert (x == np.ones(2)).all()
    assert {x: "found"}[x] == "found"
