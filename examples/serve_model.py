"""A FastAPI app whose three workers follow a running trainer, and roll back with it.

pip install torch transformers uvicorn
python examples/serve_model.py           # or another model's name or folder
python examples/serve_model.py --tiny    # a generated model: no download, no transformers

The app is the first part of this file. The rest starts it, trains, and checks every answer against
what the trainer computed with the version that the answer names.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from threading import Event
from typing import Any

import torch
from fastapi import FastAPI

import tensorwell as tw

NAME = "examples/live"
WORKERS = 3
STEPS = 4

torch.set_num_threads(1)


def build() -> torch.nn.Module:
    if os.environ["MODEL"] == "--tiny":
        return torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 64)).eval()
    from transformers import AutoModel

    return AutoModel.from_pretrained(os.environ["MODEL"])


def embed(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens]))[0].flatten()[:16]


@asynccontextmanager
async def follow(app: FastAPI) -> AsyncIterator[None]:
    with tw.open() as store:
        app.state.live = store.follow_module(NAME, build)
        yield


app = FastAPI(lifespan=follow)


@app.post("/embed")
def answer(tokens: list[int]) -> dict[str, Any]:
    live = app.state.live
    with live.current() as model, torch.inference_mode():
        embedding = embed(model, tokens).tolist()
        return {"embedding": embedding, "version": live.version, "worker": os.getpid()}


# The demonstration.

TOKENS = [101, 102, 103, 104]


@contextmanager
def serving() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "serve_model:app", "--log-level", "warning"]
        command += ["--workers", str(WORKERS), "--fd", str(listener.fileno())]
        command += ["--timeout-worker-healthcheck", "120"]  # torch is slow to import
        folder = Path(__file__).parent
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as server:
            try:
                yield listener.getsockname()[1]
            finally:
                server.terminate()


def keep_asking(port: int, answers: list[dict[str, Any]], done: Event) -> None:
    while not done.wait(0.005):
        with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            headers = {"content-type": "application/json"}
            connection.request("POST", "/embed", json.dumps(TOKENS), headers)
            answers.append(json.load(connection.getresponse()))


def await_every_worker(answers: list[dict[str, Any]], version: int) -> None:
    deadline = time.monotonic() + 300
    while len({each["worker"] for each in answers if each["version"] == version}) < WORKERS:
        assert time.monotonic() < deadline, f"not every worker came to version {version}"
        time.sleep(0.05)


def train(store: tw.Store, expected: dict[int, torch.Tensor]) -> Iterator[int]:
    """Yields each version as it is published, and notes what that one should answer."""
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        embedding = embed(model, TOKENS)
        version = store.publish_module(NAME, model, keep=3, attrs={"step": step}).version
        expected[version] = embedding.detach()
        print(f"published step {step}")
        yield version
        optimizer.zero_grad()
        embedding.square().sum().backward()
        optimizer.step()

    previous = store.history(NAME)[1]
    version = store.link(NAME, store.get_group(NAME, version=previous.version)).version
    expected[version] = expected[previous.version]
    print(f"rolled back to step {previous.attrs['step']}")
    yield version


def main() -> None:
    os.environ["MODEL"] = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
    answers: list[dict[str, Any]] = []
    expected: dict[int, torch.Tensor] = {}
    done = Event()
    with tw.open() as store, ThreadPoolExecutor() as pool:
        versions = train(store, expected)
        first = next(versions)
        with serving() as port:
            clients = [pool.submit(keep_asking, port, answers, done) for _ in range(2 * WORKERS)]
            try:
                await_every_worker(answers, first)
                for version in versions:
                    await_every_worker(answers, version)
            finally:
                done.set()
                store.delete_group(NAME)
            for client in clients:
                client.result()

    for each in answers:
        torch.testing.assert_close(torch.tensor(each["embedding"]), expected[each["version"]])
    distinct = len({tuple(embedding.tolist()) for embedding in expected.values()})
    print(f"{WORKERS} workers served {len(expected)} versions of {distinct} different models")
    print(f"all {len(answers)} answers match their version")


if __name__ == "__main__":
    main()
