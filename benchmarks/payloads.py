"""The data that contestants are given, and the checks on what they give back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array

# A prime, so that a chunk that lands in the wrong place cannot hold the right values by chance.
_PERIOD = 262_139
_STEP = 1 << 20
_ROUNDING = 0.02  # how far bfloat16 may move a mean, in deviations


class WrongBytes(Exception):
    """A contestant's result is not what it should be, so its time means nothing."""


def payload(nbytes: int, seed: int = 0) -> Array:
    """Random float32 values in [0, 1). They are the same in every process."""
    array = np.empty(nbytes // 4, np.float32)
    block = np.random.default_rng(seed).random(min(array.size, _PERIOD), np.float32)
    for start in range(0, array.size, _PERIOD):
        array[start : start + _PERIOD] = block[: array.size - start]
    return array


def model(count: int, nbytes: int) -> dict[str, Array]:
    """Like a network's parameters: every other tensor is 1 KiB, and the rest share the bytes."""
    weight = (nbytes - count // 2 * 1024) // (count - count // 2)
    return {f"p{n}": payload(1024 if n % 2 else weight, n) for n in range(count)}


def stamp(*arrays: Array) -> None:
    """Change both ends of a payload, so that an earlier copy cannot pass for a later one."""
    for array in arrays:
        array[0] = array[-1] = array[0] + 1


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise WrongBytes(problem)


def expect_same(actual: Any, expected: Any) -> None:
    """Arrays, also inside mappings, must agree bit for bit. Anything else must be equal."""
    if isinstance(expected, Mapping):
        expect(list(actual) == list(expected), "the keys differ")
        for key in expected:
            expect_same(actual[key], expected[key])
    elif isinstance(expected, np.ndarray):
        _expect_form(actual, expected)
        ours, theirs = _bytes(actual), _bytes(expected)
        for start in range(0, ours.size, _STEP):
            differs = ours[start : start + _STEP] != theirs[start : start + _STEP]
            expect(not differs.any(), f"byte {start + differs.argmax()} of {ours.size} differs")
    else:
        expect(actual == expected, f"got {actual!r:.80}, not {expected!r:.80}")


def expect_close(actual: Array, expected: Array) -> None:
    """For arithmetic, which libraries round differently."""
    _expect_form(actual, expected)
    expect(np.allclose(actual, expected, rtol=1e-4, atol=1e-6), "the values differ")


def expect_same_distribution(actual: Array, expected: Array) -> None:
    """For random values: at both ends, the mean and deviation agree within six standard errors."""
    _expect_form(actual, expected)
    for end in (slice(_STEP), slice(-_STEP, None)):
        ours, theirs = (array.reshape(-1)[end].astype(np.float64) for array in (actual, expected))
        tolerance = theirs.std() * (6 / math.sqrt(ours.size) + _ROUNDING)
        expect(abs(ours.mean() - theirs.mean()) <= tolerance * math.sqrt(2), "the mean is off")
        expect(abs(ours.std() - theirs.std()) <= tolerance, "the deviation is off")


def _expect_form(actual: object, expected: Array) -> None:
    if not isinstance(actual, np.ndarray):
        raise WrongBytes(f"got {type(actual).__name__}, not an array")
    ours, theirs = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
    expect(ours == theirs, f"got {ours}, not {theirs}")


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
