"""How much private memory `share_module` takes, in the first worker and in later ones."""

import importlib.util
import json
from pathlib import Path

import pytest

from harness import run_python

pytest.importorskip("torch")

# Each worker is a fork, so that it has a peak of its own without importing torch again.
MEASURE = """
    import json, os, pathlib, threading, traceback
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

    def sample_private_memory(samples, done):
        while not done.wait(0.0005):
            samples.append(status("RssAnon"))

    def measure(build, call, maps_a_checkpoint=False):
        store = tw.open(sys.argv[2])
        before = status("RssAnon"), status("VmHWM"), status("RssFile")
        samples, done = [], threading.Event()
        if maps_a_checkpoint:  # the high-water mark would count the file's cached pages
            threading.Thread(target=sample_private_memory, args=(samples, done)).start()
        model = store.share_module("m", build, key=name)
        done.set()
        kept = status("RssAnon") - before[0]
        # The code that a fork pages in again is no copy of anything.
        peak = status("VmHWM") - before[1] - (status("RssFile") - before[2])
        if maps_a_checkpoint:
            peak = max(samples) - before[0]
        with torch.no_grad():
            is_equal = torch.equal(call(model), call(build()))
        weights = store.get_group("m").nbytes >> 10
        print(json.dumps([name, kept / weights, peak / weights, is_equal]), flush=True)
"""


def assert_one_copy(program, directory, folder):
    output = run_python(MEASURE + program, Path(__file__).parent.parent, directory, folder)
    workers = [json.loads(line) for line in output.splitlines()]
    assert workers
    for first, later in zip(workers[::2], workers[1::2], strict=True):
        (_, first_kept, _, first_equal), (_, _, later_peak, later_equal) = first, later
        assert (first_equal, later_equal) == (True, True), first
        assert first_kept < 0.25, first
        assert later_peak < 0.25, later
    return workers


def test_no_worker_keeps_a_private_copy_and_later_ones_never_have_one(directory, tmp_path):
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
def test_a_real_model_is_never_private_in_later_workers(directory, tmp_path):
    program = """
    from transformers import AutoModel, BertModel

    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    for name in ("float32", "bfloat16"):
        for _ in range(2):
            in_a_fork(lambda: measure(
                lambda: AutoModel.from_pretrained(model_name, dtype=name),
                lambda model: model(torch.arange(100, 110)[None])[0],
                maps_a_checkpoint=True,
            ))
    """
    *_, (_, _, converting_peak, _), _ = assert_one_copy(program, directory, tmp_path)
    assert converting_peak > 0.75  # so the samples do show a private copy
