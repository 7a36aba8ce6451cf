"""Actors append to a replay buffer while a learner samples from it over HTTP.

Start `tensorwell serve` first. The learner could be on any machine that has its URL and token.
"""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorwell as tw

ACTORS, EPISODES, STEPS, WIDTH = 3, 40, 25, 16
BUFFER = "examples/replay"


def act(seed: int) -> None:
    """A row is an observation, and then its reward: the observation's sum."""
    random = np.random.default_rng(seed)
    with tw.connect() as store:
        buffer = store[BUFFER]
        for _ in range(EPISODES):
            observations = random.standard_normal((STEPS, WIDTH), np.float32)
            buffer.append_(np.column_stack([observations, observations.sum(1)]))
            time.sleep(0.005)


def learn(version: int) -> np.ndarray:
    random = np.random.default_rng(0)
    weights, batch = np.zeros(WIDTH), np.empty((64, WIDTH + 1), np.float32)
    with tw.connect(shared_memory=False) as store:
        rows = 0
        while rows < ACTORS * EPISODES * STEPS:
            version = store.wait(BUFFER, newer_than=version, timeout=60)
            rows = len(store[BUFFER])
            for _ in range(10):
                store.read(BUFFER, random.integers(rows, size=64), out=batch)  # 64 rows move
                observations, rewards = batch[:, :-1], batch[:, -1]
                weights += np.linalg.lstsq(observations, rewards - observations @ weights)[0] / 2
    return weights


if __name__ == "__main__":
    with tw.connect() as store, ProcessPoolExecutor(ACTORS) as pool:
        empty = store.put(BUFFER, np.empty((0, WIDTH + 1), np.float32))
        actors = pool.map(act, range(ACTORS))
        weights = learn(empty.version)
        list(actors)
        print(f"{ACTORS} actors appended {len(store[BUFFER])} rows")
        print(f"the learner's weights, which should be 1, average {weights.mean():.2f}")
        store.delete(BUFFER)
