"""A trainer publishes its weights, and a worker in another process answers with them."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import workers
from benchmarks.cases import Opener
from benchmarks.payloads import expect, expect_same
from benchmarks.processes import Place, proc_bytes, scratch
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Timed, Trial

_LAYERS = 75


def publish_and_follow(client: Tensorwell, nbytes: int) -> Iterator[Trial]:
    trained = network(nbytes)
    client.store.publish_module("model", trained)
    with workers.worker() as server:
        server.call(_follow, client.reopen, nbytes)
        yield _until_answered(
            trained, lambda: client.store.publish_module("model", trained), server
        )


def rename_and_reload(place: Place, nbytes: int) -> Iterator[Trial]:
    from safetensors.torch import save_file

    trained = network(nbytes)
    with scratch(place) as fresh, workers.worker() as server:
        path = fresh.memory / "model.safetensors"

        def publish() -> None:
            save_file(trained.state_dict(), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

        server.call(_reload, path, nbytes)
        yield _until_answered(trained, publish, server)


def nothing_new(client: Tensorwell) -> Iterator[Trial]:
    live = client.store.follow_module("model", lambda: network(1 << 20))

    def enter() -> int:
        with live.current():
            return live.version

    yield Timed(enter, lambda got: expect_same(got, client.store.get_group("model").version))


def memory_of_a_swap(client: Tensorwell, nbytes: int) -> Iterator[Trial]:
    trained = network(nbytes)

    def take() -> float:
        before = server.call(_private_memory)
        swap.take()
        return float(max(server.call(_private_memory) - before, 0))

    client.store.publish_module("model", trained)
    with workers.worker() as server:
        server.call(_follow, client.reopen, nbytes)
        swap = _until_answered(
            trained, lambda: client.store.publish_module("model", trained), server
        )
        yield Probed(take)


def network(nbytes: int) -> Any:
    import torch

    torch.manual_seed(0)
    width = int((nbytes / 4 / _LAYERS) ** 0.5)
    layers = (torch.nn.Linear(width, width) for _ in range(_LAYERS))
    return torch.nn.Sequential(*layers).requires_grad_(False)


def _until_answered(trained: Any, publish: Callable[[], object], server: workers.Worker) -> Probed:
    """The request reads every weight, so the clock runs until all of them have been mapped."""

    def take() -> float:
        bias = trained[-1].bias.numpy()
        bias += 1
        start = time.monotonic()
        publish()
        answer, end = server.call(_request)
        expect(abs(answer - bias[0]) < 0.5, "the answer is that of older weights")
        return float(end - start)

    for _ in range(3):
        take()
    return Probed(take)


# The rest runs in the worker. The monotonic clock is the same in every process.

_handlers: list[Callable[[], float]] = []


def _follow(opener: Opener[Tensorwell], nbytes: int) -> None:
    live = workers.open_as_guest(opener).store.follow_module("model", lambda: _on_meta(nbytes))

    def handle() -> float:
        with live.current() as model:
            return _run(model)

    _handlers.append(handle)


def _reload(path: Path, nbytes: int) -> None:
    from safetensors.torch import load_file

    model = _on_meta(nbytes)

    def handle() -> float:
        model.load_state_dict(load_file(path), assign=True)
        return _run(model)

    _handlers.append(handle)


def _on_meta(nbytes: int) -> Any:
    import torch

    with torch.device("meta"):
        return network(nbytes)


def _run(model: Any) -> float:
    import torch

    return float(model(torch.ones(model[0].in_features))[0])


def _request() -> tuple[float, float]:
    return _handlers[0](), time.monotonic()


def _private_memory() -> int:
    return proc_bytes("self/status", "RssAnon")
