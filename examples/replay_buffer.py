"""Actors play CartPole into one table, while a learner draws from it by priority.

One actor is killed on the way, and the others go on. This needs `pip install gymnasium`.
"""

import multiprocessing

import gymnasium
import numpy as np

import tensorwell as tw

ACTORS, UPDATES, BATCH = 3, 3000, 128
DISCOUNT, EXPLORATION, RATE = 0.95, 0.1, 0.5
FIELDS = {
    "obs": ("float32", (4,)),
    "action": "int64",
    "reward": "float32",
    "next_obs": ("float32", (4,)),
    "done": "bool",
}
# The action values are a grid over the pole's angle and how fast it turns.
ANGLES, TURNS = np.linspace(-0.15, 0.15, 7), np.linspace(-1.5, 1.5, 7)


def cell(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.digitize(obs[..., 2], ANGLES), np.digitize(obs[..., 3], TURNS)


def act(table: tw.Table, values: tw.Tensor, seed: int) -> None:
    """Tables and tensors pickle by reference, so this process sees the learner's."""
    env, random, live = gymnasium.make("CartPole-v1"), np.random.default_rng(seed), values.numpy()
    obs, _ = env.reset(seed=seed)
    while True:
        action = random.integers(2) if random.random() < EXPLORATION else live[cell(obs)].argmax()
        next_obs, reward, done, truncated, _ = env.step(action)
        table.add(
            {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}
        )
        obs = env.reset()[0] if done or truncated else next_obs


def learn(table: tw.Table, values: np.ndarray) -> None:
    """One step of Q-learning. A row that surprised it is drawn more often from now on."""
    batch = table.sample(BATCH, prioritized=True)
    chosen = (*cell(batch["obs"]), batch["action"])
    future = np.where(batch["done"], 0, values[cell(batch["next_obs"])].max(-1))
    errors = batch["reward"] + DISCOUNT * future - values[chosen]
    weights = batch.probabilities.min() / batch.probabilities
    np.add.at(values, chosen, RATE * weights * errors / np.sqrt(BATCH))
    table.set_priorities(batch.ids, np.sqrt(abs(errors)) + 0.1)


def steps_balanced(values: np.ndarray) -> float:
    env, steps = gymnasium.make("CartPole-v1"), 0
    for seed in range(5):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            obs, _, done, truncated, _ = env.step(values[cell(obs)].argmax())
            steps, over = steps + 1, done or truncated
    return steps / 5


if __name__ == "__main__":
    store = tw.open()
    table = store.table("examples/replay", FIELDS, rows=50_000)
    shared = store.zeros(len(ANGLES) + 1, len(TURNS) + 1, 2)
    values = shared.numpy(writable=True)
    values[...] = 1 / (1 - DISCOUNT)  # hopeful, so that the actors try everything
    print(f"before learning, the pole stays up for {steps_balanced(values):.0f} steps")

    actors = [
        multiprocessing.Process(target=act, args=(table, shared, seed), daemon=True)
        for seed in range(ACTORS)
    ]
    for actor in actors:
        actor.start()
    seen = table.latest(timeout=60).ids[-1]
    for update in range(UPDATES):
        seen = table.latest(newer_than=seen + 4, timeout=60).ids[-1]  # keep pace with the actors
        learn(table, values)
        if update == UPDATES // 3:
            actors[0].kill()
            killed_at = seen

    for actor in actors:
        actor.kill()
    print(f"an actor was killed at row {killed_at}, and the others went on to row {seen}")
    print(f"after learning, the pole stays up for {steps_balanced(values):.0f} steps")
    store.delete(table.name)
