"""Our torch tensors and calls, in programs that go on to start other processes."""

import copy
import io
import multiprocessing

import pytest

from harness import run_python

torch = pytest.importorskip("torch")


def write(whole, view, parameter, halves, ordinary):
    whole[0] = 1
    view[0] = 2
    parameter.data[2] = 3
    halves[1] = 4
    ordinary[0] = 6


@pytest.mark.parametrize("path", ["shared_memory"])
def test_a_writable_tensor_stays_the_stores_memory_in_another_process(store):
    x, y = store.zeros(5), store.zeros(3, dtype="uint16")
    whole = x.torch(writable=True).share_memory_()
    arguments = whole, whole[1:], torch.nn.Parameter(whole), y[1:].torch(writable=True)
    ordinary = torch.zeros(1)
    process = multiprocessing.get_context("spawn").Process(
        target=write, args=(*arguments, ordinary)
    )
    process.start()
    process.join()
    whole[3] = 5
    assert (x.tolist(), y.tolist()) == ([1, 2, 3, 5, 0], [0, 0, 4])
    assert (whole.is_shared(), ordinary.item()) == (True, 6)


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize("dtype", ["float32", "uint16", "float8_e4m3fn"])
def test_a_copy_of_a_writable_tensor_is_an_ordinary_one(store, dtype):
    x, file = store.ones(2, dtype=dtype), io.BytesIO()
    torch.save(x.torch(writable=True), file)
    file.seek(0)
    for copied in (torch.load(file), copy.deepcopy(x.torch(writable=True))):
        assert (copied.dtype, copied.tolist()) == (getattr(torch, dtype), [1, 1])
        assert not copied.zero_().is_shared()
    assert x.tolist() == [1, 1]


FORK_AFTERWARDS = """
    import os, signal, types, torch, warnings
    from torch.distributed import checkpoint
    from tensorwell import dcp
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    store = tw.open(sys.argv[1])

    def large(dtype):  # above the size at which torch uses its threads
        return torch.from_numpy(np.ones((512, 512), dtype))

    def build():
        model = torch.nn.Linear(1024, 1024)
        model.turned = large("complex64").conj().t()
        return model

    for key in (None, None, "v1", "v1"):
        model = store.share_module("m", build, key)

    def build_in_halves():
        halved = torch.nn.Linear(1024, 1024, dtype=torch.bfloat16)
        halved.helper = types.SimpleNamespace(table=large("float32"))
        return halved

    live = store.follow_module("live", build_in_halves)
    store.publish_module("live", torch.nn.Linear(1024, 1024))
    with live.current():
        assert live.error is None
    state = {"weight": large("float32").t(), "step": 1}
    store.put_state("state", state)
    store.get_state("state")
    torch.save(state, sys.argv[2])
    store.load(sys.argv[2], "loaded")
    checkpoint.save(state, storage_writer=dcp.Writer(store, "run"))
    checkpoint.load(state, storage_reader=dcp.Reader(store, "run"))
    waves = large("complex64").conj()
    halves = large("int16").view(torch.bfloat16)
    small_waves = large("int32").view(torch.complex32).conj()
    for data in (waves, waves.imag, small_waves, halves.t(), [halves, halves]):
        store.put_group("g", {"data": data}).torch()
        store.put("x", data).torch(writable=True)
    store.read("x", 0, out=halves.t())

    if not (child := os.fork()):
        signal.alarm(20)
        model(torch.ones(256, 1024)).add_(1)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
"""


def test_no_call_starts_the_threads_that_hang_a_forked_child(directory, tmp_path):
    assert run_python(FORK_AFTERWARDS, directory, tmp_path / "state.pt") == "0"
