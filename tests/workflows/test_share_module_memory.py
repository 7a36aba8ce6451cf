"""How much private memory `share_module` leaves in a worker."""

import importlib.util
import json
from pathlib import Path

import pytest

from harness import run_python

pytest.importorskip("torch")

# Each worker is a fork, so that it has a heap of its own without importing torch again.
MEASURE = """
    import ctypes, gc, json, os, pathlib, traceback
    import torch
    sys.path.insert(0, sys.argv[1])
    from workflows.peers import status
    torch.set_num_threads(1)
    folder = pathlib.Path(sys.argv[3])

    def in_a_fork(work):
        if not (pid := os.fork()):
            try:
                work()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

    def measure(build, call):
        store = tw.open(sys.argv[2])
        build()  # a first load imports and caches things, which are no copy of the weights
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        before = status("RssAnon")
        model = store.share_module(name, build)
        kept = status("RssAnon") - before
        with torch.no_grad():
            is_equal = torch.equal(call(model), call(build()))
        print(json.dumps([name, kept / (store.get_group(name).nbytes >> 10), is_equal]), flush=True)
"""


def assert_one_copy(program, directory, folder):
    output = run_python(MEASURE + program, Path(__file__).parent.parent, directory, folder)
    workers = [json.loads(line) for line in output.splitlines()]
    assert workers
    for name, kept, is_equal in workers:
        assert is_equal, name
        assert kept < 0.05, name


def test_no_worker_keeps_a_private_copy(directory, tmp_path):
    program = """
    from safetensors.torch import save_file
    from workflows.models import LOADERS, layers

    def save():
        state = layers().state_dict()
        torch.save(state, folder / "weights.pt")
        torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
        save_file(state, folder / "weights.safetensors")

    in_a_fork(save)
    for name, load in LOADERS.items():
        for _ in range(2):
            in_a_fork(lambda: measure(lambda: load(folder), lambda model: model(torch.ones(1024))))
    """
    assert_one_copy(program, directory, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_a_real_model_is_not_kept_private(directory, tmp_path, monkeypatch):
    # It loads on threads, and malloc_trim leaves the free end of a thread's own heap alone.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    program = """
    from transformers import AutoModel, BertModel

    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    for name in ("float32", "bfloat16"):
        for _ in range(2):
            in_a_fork(lambda: measure(
                lambda: AutoModel.from_pretrained(model_name, dtype=name),
                lambda model: model(torch.arange(100, 110)[None])[0],
            ))
    """
    assert_one_copy(program, directory, tmp_path)
