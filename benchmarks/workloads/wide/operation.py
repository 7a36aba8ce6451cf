"""One operation in each library's words. NumPy's result is what the others must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from benchmarks.payloads import expect_same
from benchmarks.workloads.wide.scenes import EVERY, Input

Call: TypeAlias = Callable[[Any], Any]
"""Takes a scene."""


class Way(NamedTuple):
    """Only `call` is timed."""

    call: Call
    setup: Call = lambda scene: None
    """Runs once."""
    before: Call = lambda scene: None
    """Runs before every call."""
    outcome: Callable[[Any, Any], Any] = lambda scene, result: result
    """What to check, given the scene and the result."""


@dataclass(frozen=True)
class Operation:
    name: str
    ours: Call | Way
    numpy: Call | Way
    torch: Call | Way | None = None
    inputs: tuple[Input, ...] = EVERY
    check: Callable[[Any, Any], None] = expect_same
    needs_torch: bool = False
    """Whether Tensorwell's own call does. If so, NumPy only says what the result must be."""

    def way(self, library: str) -> Way:
        way: Call | Way = getattr(self, library)
        return way if isinstance(way, Way) else Way(way)


def mirrored(
    name: str, both: Call | Way, numpy: Call | Way, inputs: tuple[Input, ...] = EVERY, **rest: Any
) -> Operation:
    """An operation that Tensorwell and torch spell alike."""
    return Operation(name, both, numpy, both, inputs, **rest)
