"""Four workers share one copy of weights that loading has made private.

Transformers maps its files, so the kernel already shares a model that is loaded as it is stored.
Here it is converted to bfloat16, which gives every worker a copy of its own, as torch.load would.

pip install torch transformers
python examples/share_model.py           # or another model's name or folder
python examples/share_model.py --tiny    # a generated model: no download, no transformers
"""

import gc
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import tensorwell as tw

WORKERS = 4
MODEL = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"


def load() -> torch.nn.Module:
    if MODEL == "--tiny":
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(30_000, 128), torch.nn.Linear(128, 128))
    from transformers import AutoModel

    return AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)


@torch.inference_mode()
def serve(model: torch.nn.Module) -> list[float]:
    for parameter in model.parameters():
        parameter.sum()  # a long-running worker comes to touch every page
    return model(torch.arange(100, 132)[None])[0].flatten().tolist()


def pss() -> float:
    """This process's MiB once all workers are ready, a page that n of them map counting 1/n."""
    gc.collect()
    together.wait()
    kib = re.search(r"Pss:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]
    together.wait()
    return int(kib) / 1024


def worker(store: tw.Store) -> tuple[float, float]:
    model = store.share_module("examples/model", load)
    output, shared = serve(model), pss()

    model = load()
    assert serve(model) == output
    return shared, pss()


def start(barrier: "multiprocessing.synchronize.Barrier") -> None:
    global together  # noqa: PLW0603
    together = barrier
    torch.set_num_threads(1)


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(WORKERS, timeout=600)
    with tw.open() as store, ProcessPoolExecutor(WORKERS, spawn, start, (barrier,)) as pool:
        shared, private = map(sum, zip(*pool.map(worker, [store] * WORKERS), strict=True))
        weights = store.get_group("examples/model").nbytes / 2**20
        store.delete_group("examples/model")
    print(f"{WORKERS} workers, {weights:.0f} MiB of weights, outputs equal to a normal load")
    print(f"combined PSS with one shared copy: {shared:.0f} MiB")
    print(f"combined PSS with private copies:  {private:.0f} MiB")
