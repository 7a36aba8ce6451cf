"""Making float32 tensors, and the copies that the spine is held against."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from benchmarks.payloads import expect_same, expect_same_distribution, payload, stamp
from benchmarks.processes import Place
from benchmarks.systems.local import Segments
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Timed, Trial

Factory = Literal["empty", "rand", "randn"]


def in_store(client: Tensorwell, factory: Factory, nbytes: int) -> Iterator[Trial]:
    yield _trial(client.store, factory, nbytes // 4)


def in_torch(place: Place, factory: Factory, nbytes: int) -> Iterator[Trial]:
    import torch

    yield _trial(torch, factory, nbytes // 4)


def empty_segment(segments: Segments, nbytes: int) -> Iterator[Trial]:
    count = nbytes // 4
    yield Timed(lambda: segments.empty(count), partial(_check, "empty", count))


def copy_between_warm_arrays(place: Place, nbytes: int) -> Iterator[Trial]:
    source, target = payload(nbytes), payload(nbytes, seed=1)
    yield Timed(
        lambda: np.copyto(target, source),
        lambda _: expect_same(target, source),
        lambda: stamp(source),
    )


def _trial(library: Any, factory: Factory, count: int) -> Trial:
    make = getattr(library, factory)
    return Timed(lambda: make(count), lambda tensor: _check(factory, count, tensor.numpy()))


def _check(factory: Factory, count: int, array: Any) -> None:
    if factory == "empty":
        expect_same(array, np.full(count, np.nan, np.float32))
        return
    generator = np.random.default_rng(0)
    draw = generator.random if factory == "rand" else generator.standard_normal
    expect_same_distribution(array, np.resize(draw(1 << 20, np.float32), count))
