"""A training checkpoint: a transformer's weights with its AdamW state."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import tensorwell as tw
from benchmarks.payloads import expect
from benchmarks.processes import Place, scratch
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Timed, Trial

_LAYERS = 12


def put_state(client: Tensorwell, width: int) -> Iterator[Trial]:
    store, state = client.store, _checkpoint(width)
    yield Timed(
        lambda: store.put_state("run", state),
        lambda _: _expect_same(store.get_state("run"), state),
        lambda: state["optimizer"]["state"][0]["step"].add_(1),
    )


def get_state(client: Tensorwell, width: int) -> Iterator[Trial]:
    store, state = client.store, _checkpoint(width)
    store.put_state("run", state)
    yield Timed(lambda: store.get_state("run"), lambda got: _expect_same(got, state))


def torch_save(place: Place, width: int) -> Iterator[Trial]:
    import torch

    state = _checkpoint(width)
    with scratch(place) as fresh:
        path = fresh.memory / "run.pt"
        yield Timed(
            lambda: torch.save(state, path), lambda _: _expect_same(torch.load(path), state)
        )


def torch_load(place: Place, width: int) -> Iterator[Trial]:
    import torch

    state = _checkpoint(width)
    with scratch(place) as fresh:
        torch.save(state, path := fresh.memory / "run.pt")
        yield Timed(lambda: torch.load(path, mmap=True), lambda got: _expect_same(got, state))


def early_put_state(place: Place, width: int, earlier: int) -> Iterator[Trial]:
    """In a new store, which has no memory to reuse."""
    state = _checkpoint(width)

    def take() -> float:
        with scratch(place) as fresh, tw.open(fresh.memory / "store") as store:
            seconds = _last_of(earlier + 1, lambda: store.put_state("run", state))
            _expect_same(store.get_state("run"), state)
            return seconds

    yield Probed(take)


def early_torch_save(place: Place, width: int, earlier: int) -> Iterator[Trial]:
    import torch

    state = _checkpoint(width)

    def take() -> float:
        with scratch(place) as fresh:
            seconds = _last_of(earlier + 1, lambda: torch.save(state, fresh.memory / "run.pt"))
            _expect_same(torch.load(fresh.memory / "run.pt", mmap=True), state)
            return seconds

    yield Probed(take)


def _last_of(times: int, call: Callable[[], object]) -> float:
    for _ in range(times):
        start = perf_counter()
        call()
    return perf_counter() - start


def _checkpoint(width: int) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)
    layers = (torch.nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(_LAYERS))
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 1, width)).square().sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def _expect_same(got: Any, expected: Any) -> None:
    expect(type(got) is type(expected), f"a {type(expected)} came back as a {type(got)}")
    if isinstance(expected, dict):
        expect(list(got) == list(expected), "the keys differ")
        for key, value in expected.items():
            _expect_same(got[key], value)
    else:
        is_same = expected.equal(got) if hasattr(expected, "equal") else got == expected
        expect(is_same, "a value differs")
