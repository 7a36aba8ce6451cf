"""A trainer publishes weights while readers wait for them. No reader ever sees a mix of steps."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorwell as tw

STEPS, READERS = 50, 3


def train(store: tw.Store) -> None:
    weights = {f"layer{n}.weight": np.zeros((256, 256), np.float32) for n in range(8)}
    for step in range(1, STEPS + 1):
        for name in weights:
            weights[name] += 1
        store.put_group("examples/policy", weights | {"step": step})
        time.sleep(0.01)


def follow(store: tw.Store) -> int:
    """A reader that falls behind skips to the newest version."""
    version = step = versions = 0
    while step < STEPS:
        store.wait("examples/policy", newer_than=version, timeout=60)
        group = store.get_group("examples/policy")
        version, weights = group.version, group.numpy()
        step = weights.pop("step")
        assert all((layer == step).all() for layer in weights.values())
        versions += 1
    return versions


if __name__ == "__main__":
    with tw.open() as store, ProcessPoolExecutor(READERS) as pool:
        store.put_group("examples/policy", {"step": 0})
        readers = [pool.submit(follow, store) for _ in range(READERS)]
        train(store)
        for number, reader in enumerate(readers):
            print(f"reader {number} reached step {STEPS} through {reader.result()} whole versions")
        store.delete_group("examples/policy")
