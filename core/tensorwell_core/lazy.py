"""Doing things on first use, such that a fork by another thread leaves the child no lock taken."""

import os
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorwell_core.mutex import Mutex

T = TypeVar("T")

importing = Mutex()
"""Held around an import inside a function, which a fork then waits for."""

if sys.platform != "win32":
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )


class cached_attribute(Generic[T]):  # noqa: N801
    """`functools.cached_property` without the lock that it has in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
