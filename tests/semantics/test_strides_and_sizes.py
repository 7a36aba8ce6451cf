"""Ask a device before striding, and count in 64 bits."""

import numpy as np
import pytest

import tensorwell as tw
from harness import GiB, MiB
from semantics.support import DTYPES, layout, refused
from tensorwell_core import dtypes
from tensorwell_core.layout import contiguous, strided


@pytest.mark.parametrize(
    ("device", "strides"), [("shm", (1, 3)), ("meta", (1, 3)), ("disk", (2, 1))]
)
def test_strides_are_preserved_where_the_device_has_them(store, path, device, strides):
    for dtype in DTYPES if path == "embedded" else ["bfloat16"]:
        x = store.tensor([[1, 2, 4], [8, 16, 32]], dtype).t()
        copies = [x.clone(device=device), x.to(device, copy=True)]
        for result in (store.empty_like(x, device=device), *copies):
            assert (result.device, result.dtype, result.stride()) == (device, x.dtype, strides)
        assert device == "meta" or {copy.tobytes() for copy in copies} == {x.tobytes()}


def test_a_device_without_strides_refuses_explicit_ones(store):
    for call in (
        lambda: store.empty_strided((2, 3), (1, 2), device="disk"),
        lambda: store.empty_permuted((2, 3), (1, 0), device="disk"),
        lambda: store.empty(2, 3, 4, 5, memory_format="channels_last", device="disk"),
        lambda: store.empty(2, 3, 4, 5).to("disk", memory_format="channels_last"),
    ):
        with refused("strides|row-major"):
            call()


def test_256_to_the_fourth_reshapes(store):
    for dtype in DTYPES:
        x = store.empty((256,) * 4, dtype=dtype, device="meta")
        assert (x.numel(), x.nbytes) == (2**32, 2**32 * np.dtype(dtype).itemsize)
        assert layout(x.reshape(-1)) == ((2**32,), (1,), 0)
        assert layout(x.reshape(-1, 2**31)[1]) == ((2**31,), (1,), 2**31)
        assert layout(x.transpose(0, 3).reshape(2, -1)) == ((2, 2**31), (2**31, 1), 0)
        assert store.ones(1, dtype=dtype).expand(x.shape).reshape(-1)[2**32 - 1].item() == 1


def test_sizes_at_the_edge_of_64_bits(store):
    for size in [(2**62, 2, 0), (2**62, 0, 2**62)]:
        assert store.empty(size).shape == size
    for size in [(2**62, 4, 0), (0, 2**62, 2), (2**63,), (2**32, 2**32), (10**100,), (2**56 + 1,)]:
        for device in ("shm", "meta"):
            with refused("overflows"):
                store.empty(size, device=device)
    with refused("overflows"):
        store.empty_strided(2, 2**61, device="meta")


@pytest.mark.parametrize("number", [True, 1.0])
def test_a_size_is_an_integer_whatever_was_asked_before(number):
    assert contiguous(dtypes.BOOL, (1,), 1).shape == (1,)
    for call in (
        lambda: contiguous(dtypes.BOOL, (number,), 1),
        lambda: contiguous(dtypes.BOOL, (1,), number),
        lambda: strided(dtypes.BOOL, (1,), (number,)),
    ):
        with refused("not an integer"):
            call()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_more_than_four_gibibytes_allocate_fill_and_stream(serve):
    server, length = serve("--capacity", "9GiB"), 2**32 + 3 * MiB + 5
    with server.connect(shared_memory=False) as remote, tw.open(server.directory) as local:
        x = remote.empty(length, dtype="uint8", name="x")
        assert x.stats() == tw.Stats(length, 255, 255, 255, length, 0)
        x.random_(200, seed=1)[2**32 :] = 201
        x[: 2**32].view(256, 256, 256, 256)[-1, -1, -1, -1] = 202
        array = local["x"].numpy()
        assert array[2**32 - 1 : 2**32 + 1].tolist() == [202, 201]
        assert array[3 * GiB : 2**32 - 1].max() == 199

        received = 0
        with server.http() as http, http.stream("GET", "/v1/data/x") as response:
            for chunk in response.iter_raw():
                assert chunk == array[received : received + len(chunk)].tobytes()
                received += len(chunk)
        assert received == length

        assert remote.put("y", array).digest() == local["x"].digest()
        assert remote["y"].resize_(length + 2)[-3:].tolist() == [201, 255, 255]
