"""torch, DLPack and other libraries' arrays."""

import array as typed
import collections
import gc

import numpy as np
import pytest

import tensorwell as tw
from tensorwell_core.dtypes import BUILT_IN


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldDLPack:
    """From before the protocol had versions."""

    def __init__(self, source):
        self._source = source

    def __dlpack__(self, stream=None):
        return self._source.__dlpack__()


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype=np.int8)


def sample(dtype):
    raw = np.arange(12 * dtype.itemsize, dtype=np.uint8) % (2 if dtype.name == "bool" else 100)
    return raw.view(dtype.numpy).reshape(3, 4)


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize("dtype", BUILT_IN, ids=str)
def test_every_dtype_goes_to_torch_and_back(store, torch, dtype):
    data = sample(dtype)
    tensor = store.put("x", data)
    for index in (np.s_[:], np.s_[1:, ::2], np.s_[2, 1], np.s_[:0]):
        view = tensor[index]
        for theirs in (view.torch(), view.torch(copy=True), torch.from_dlpack(view)):
            assert (theirs.dtype, theirs.shape) == (getattr(torch, dtype.name), view.shape)
            for given in (theirs, OnlyDLPack(theirs)):
                back = store.put("y", given)
                assert (back.dtype, back.tobytes()) == (dtype.numpy, data[index].tobytes())
    if store.shared_memory:
        mapped = [tensor.torch(), tensor.torch(writable=True), torch.from_dlpack(tensor)]
        tensor.numpy(writable=True).view(np.uint8)[0, 0] = 1
        assert [each.view(torch.uint8)[0, 0].item() for each in mapped] == [1, 1, 1]


@pytest.mark.parametrize("wrapper", [OnlyDLPack, OldDLPack])
def test_dlpack_needs_no_torch(store, wrapper):
    for dtype in BUILT_IN:
        back = store.put("y", wrapper(store.put("x", sample(dtype)).t()))
        assert (back.dtype, back.tobytes()) == (dtype.numpy, sample(dtype).T.tobytes())


def test_a_complex_element_is_a_python_number(store):
    assert complex(store.put("x", [1 + 2j])) == 1 + 2j


def test_dlpack_options(store):
    tensor = store.put("x", [1, 2])
    private = np.from_dlpack(tensor, copy=True, device="cpu")
    tensor.fill_(0)
    assert private.tolist() == [1, 2]
    if store.shared_memory:
        assert np.from_dlpack(tensor, copy=False).tolist() == [0, 0]
    else:
        with pytest.raises(BufferError, match="always a copy"):
            np.from_dlpack(tensor, copy=False)


def total(store):
    return store["x"].numpy().sum()


def test_a_torch_write_reaches_nobody_else(store, peer, torch):
    tensor = store.zeros(1 << 20, name="x")
    earlier = tensor.numpy()
    for theirs in (tensor.torch(), torch.from_dlpack(tensor)):
        assert theirs.sum() == 0
        assert theirs.add_(1).sum() == 1 << 20
    assert earlier.sum() == tensor.torch().sum() == peer(total).result() == 0


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_ignoring_the_read_only_flag_neither_crashes_nor_stores(store, peer, torch):
    array = store.zeros(1 << 20, name="x").numpy()
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    torch.from_numpy(array).add_(1)
    assert store.read("x").sum() == peer(total).result() == 0


def test_a_writable_tensor_is_the_shared_memory(store, peer, torch):
    tensor = store.zeros(8, name="x")
    with pytest.raises(tw.InvalidArgument, match="not both"):
        tensor.torch(writable=True, copy=True)
    if store.shared_memory:
        tensor[::2].torch(writable=True).add_(1)
        assert peer(total).result() == 4
    else:
        with pytest.raises(tw.InvalidArgument, match="needs shared memory"):
            tensor.torch(writable=True)


def test_a_torch_tensor_outlives_its_name_and_store(open_store, torch):
    with open_store() as store:
        theirs = store.full((1 << 18,), 3.0, name="x").torch()
        store.delete("x")
    gc.collect()
    open_store().zeros(1 << 18)
    assert theirs.unique().tolist() == [3]


def test_put_takes_torch_tensors_as_they_come(store, torch):
    square = torch.arange(6.0).reshape(2, 3)
    with torch.inference_mode():
        inferred = square + 1
    for given in (
        square.t(),
        square[:, ::2].bfloat16().t(),
        square[0].expand(4, 3),
        torch.nn.Parameter(square),
        torch.nn.Parameter(square.bfloat16()) * 2,
        torch.complex(square, square).conj(),
        torch.complex(square, square).conj().imag,
        torch.arange(24).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
        inferred,
    ):
        stored = store.put("x", given)
        assert stored.is_contiguous()
        assert torch.equal(stored.torch(), given)
        assert torch.equal(store.zeros_like(given).copy_(given).torch(), given)


def test_torch_tensors_without_plain_values_are_refused(store, torch):
    for given in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(tw.InvalidArgument, match="dense torch tensor with data"):
            store.put("x", given)
    with pytest.raises(tw.InvalidArgument, match="bits8"):
        store.put("x", torch.empty(2, dtype=torch.bits8))


def test_put_takes_other_arrays(store):
    for given in (OnlyArray(), typed.array("h", [0, 1, 2]), memoryview(b"\0\1\2"), range(3)):
        assert store.put("x", given).tolist() == [0, 1, 2]
    with pytest.raises(tw.InvalidArgument, match="mask"):
        store.put("x", np.ma.array([1, 2], mask=[0, 1]))


def test_a_tensor_of_another_store_is_copied(store, directory):
    with tw.open(directory) as other:
        foreign = other.put("x", [[1, 2], [3, 4]])
        assert store.put("x", foreign.t()).tolist() == [[1, 3], [2, 4]]
        group = store.put_group("g", other.put_group("g", {"a": foreign, "b": foreign})).numpy()
        assert group["a"] is group["b"]
        with pytest.raises(tw.InvalidArgument, match="another store"):
            store.link("y", foreign)


def test_lists_of_torch_tensors(store, torch):
    row = torch.tensor([1.5, 2], dtype=torch.bfloat16, requires_grad=True)
    for tensor in (store.put("x", [[row], [row]]), store.put_group("g", {"a": [[row]] * 2})["a"]):
        assert torch.equal(tensor.torch(), torch.stack([row, row])[:, None])
    assert store.tensor([row[0], 3]).tolist() == [1.5, 3]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_lazily_conjugated_and_negated_tensors(store, torch):
    waves = torch.tensor([[1 + 2j, 3 - 4j]])
    for dtype in (torch.complex32, torch.complex64):
        lazy = waves.to(dtype).conj().t()
        assert store.put("x", lazy).torch().tolist() == [[1 - 2j], [3 + 4j]]
        assert store.put("x", lazy.imag).tolist() == [[-2], [4]]


def test_a_boolean_tensor_is_no_integer(store, torch):
    x = store.arange(4)
    assert x.narrow(0, torch.tensor(1), 1).tolist() == [1]
    for flag in (torch.tensor(True), np.array(True), store.tensor(True)):
        with pytest.raises(tw.InvalidArgument, match="not an integer"):
            x.narrow(0, flag, 1)


def test_a_nested_tensordict_is_refused_with_the_remedy(store, torch):
    tensordict = pytest.importorskip("tensordict")
    nested = tensordict.TensorDict({"a": torch.ones(2), "next": {"b": torch.ones(2)}}, [2])
    with pytest.raises(tw.InvalidArgument, match="'next': a TensorDict is not one .* put_state"):
        store.put_group("g", nested)
    with pytest.raises(tw.InvalidArgument, match="a TensorDict is not one tensor"):
        store.put("x", nested)
    assert list(store.put_group("g", nested.flatten_keys())) == ["a", "next.b"]


def test_a_series_of_strings_is_refused_for_what_it_holds(store):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(tw.InvalidArgument, match="Series holds Python objects, such as strings"):
        store.put("x", pandas.Series(["a", "b"]))
    assert store.put("x", pandas.Series([1, 2])).tolist() == [1, 2]


ODD = 2**53 + 1  # the first integer that float64 lacks


@pytest.mark.parametrize(
    "mixed",
    [
        [ODD, 0.5],
        [[float("nan"), 1], [-ODD, float("inf")]],
        (1j, np.int64(ODD)),
        [2**64 - 1, 0.5],
        [np.array([ODD]), np.array([0.5])],
        [np.array([ODD]), np.array([1], np.uint64)],
        [np.array(ODD), 0.5],
        collections.deque([ODD, 0.5]),
    ],
    ids=str,
)
def test_integers_that_the_floats_beside_them_would_round_are_refused(store, mixed):
    target = store.zeros(np.shape(mixed), dtype="int64")
    table = store.table("t", {"a": ("int64", np.shape(mixed))}, rows=1)
    for call in (
        lambda: store.put("x", mixed),
        lambda: store.put_group("g", {"a": mixed}),
        lambda: target.copy_(mixed),
        lambda: table.add({"a": mixed}),
    ):
        with pytest.raises(tw.InvalidArgument, match="would become"):
            call()


def test_large_integers_are_kept_where_a_dtype_holds_them_all(store):
    for values in ([2**53, 0.5], [2**63, 1e300], [np.uint64(ODD), -1], [np.int8(1), 2**63 + 1]):
        assert store.put("x", values).tolist() == [np.asarray(it).item() for it in values]
    assert store.tensor([ODD, 0.5]).tolist() == [2.0**53, 0.5]  # as in PyTorch
    assert store.tensor([ODD, 0.5], "float64").tolist() == [2.0**53, 0.5]


def test_a_frames_integers_are_not_rounded(store):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": [ODD, 1], "price": [0.5, 1e18]})
    unsigned = frame.astype({"price": "uint64"})
    missing = pandas.Series([ODD, None], dtype="Int64")
    for mixed in (frame, unsigned, missing, [frame["id"], frame["price"]]):
        with pytest.raises(tw.InvalidArgument, match=f"{ODD} would become {ODD - 1}"):
            store.put("x", mixed)
    assert store.put_group("g", dict(frame))["id"].tolist() == [ODD, 1]
    assert store.put("x", frame[1:]).tolist() == [[1, 1e18]]


def test_a_torch_tensor_need_not_come_first_in_its_list(store, torch):
    loss = torch.tensor(0.5, requires_grad=True)
    assert store.put("log", [[1798876812.345, loss]]).tolist() == [[1798876812.345, 0.5]]
    assert store["log"].append_([2, loss.bfloat16()])[1].tolist() == [2, 0.5]


def test_what_a_mask_hides_in_a_list_is_not_stored(store):
    whole, masked = np.ma.array([1, 2]), np.ma.array([1, -9999], mask=[0, 1])
    assert store.put("x", [whole, whole]).tolist() == [[1, 2], [1, 2]]
    for call in (lambda rows: store.put("x", rows), store.tensor, store["x"].append_):
        with pytest.raises(tw.InvalidArgument, match="filled"):
            call([whole, masked])
