"""A training run that is killed, and goes on from its last checkpoint bit for bit.

The checkpoint is in shared memory, so it is cheap enough to take at every step, and it outlives
the process. `device="disk"` would make it outlive the machine.
"""

import multiprocessing
import os
import random
import signal

import numpy as np
import torch

import tensorwell as tw

STEPS = 40


def train(name: str, killed_at: int | None = None) -> None:
    torch.manual_seed(0)
    random.seed(0)
    data = np.random.default_rng(0)
    layers = (torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1))
    model = torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 30])
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    store, done = tw.open(), 0
    try:
        state = store.get_state(name)
    except tw.NotFound:
        pass
    else:
        for key, part in parts.items():
            part.load_state_dict(state[key])
        torch.set_rng_state(state["torch"])
        random.setstate(state["python"])
        data.bit_generator.state, done = state["numpy"], state["done"]
        print(f"{name} goes on after step {done}", flush=True)

    for step in range(done + 1, STEPS + 1):
        inputs = torch.from_numpy(data.standard_normal((random.randint(8, 16), 8), np.float32))
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        schedule.step()
        if step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        state = {key: part.state_dict() for key, part in parts.items()}
        state |= {"torch": torch.get_rng_state(), "python": random.getstate(), "done": step}
        store.put_state(name, state | {"numpy": data.bit_generator.state})


if __name__ == "__main__":
    doomed = multiprocessing.get_context("spawn").Process(
        target=train, args=("examples/killed", 25)
    )
    doomed.start()
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL
    train("examples/killed")
    train("examples/whole")

    with tw.open() as store:
        resumed, whole = store.get_group("examples/killed"), store.get_group("examples/whole")
        assert all(resumed[key].tobytes() == whole[key].tobytes() for key in whole)
        print(f"all {len(whole)} tensors equal those of a run that was never killed")
        store.delete_group("examples/killed")
        store.delete_group("examples/whole")
