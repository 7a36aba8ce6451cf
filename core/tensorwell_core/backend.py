"""What a store needs from whatever carries out its operations: the engine, or a service."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import TensorwellError, Timeout
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.context import Access
from tensorwell_core.rules.indexing import Index
from tensorwell_core.stream import Stream

T = TypeVar("T")

__all__ = ["Access", "Backend", "Outcome", "waited_in_vain"]


@dataclass(slots=True)
class Outcome:
    """The results of a batch's steps, up to the one that failed."""

    results: list[Any]
    error: TensorwellError | None = None

    def raise_error(self) -> None:
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None  # a cycle through the traceback would keep the operands alive

    def only(self) -> Any:
        """The result of a batch of one."""
        self.raise_error()
        return self.results[0]


class Backend(Protocol):
    @property
    def store_id(self) -> str: ...

    @property
    def maps_memory(self) -> bool: ...

    def run(self, operation: Operation[T]) -> T: ...

    def run_batch(self, operations: Iterable[Operation[Any]]) -> Outcome: ...

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        """A private copy of one version."""

    def reading(self, source: Handle | str) -> AbstractContextManager[Stream]:
        """One version, in pieces."""

    def array(self, handle: Handle, access: Access) -> Array:
        """The elements without a copy, or else a snapshot of them."""

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int: ...

    def claim(self, name: str) -> AbstractContextManager[bool]:
        """Try to be the only one with this claim. It also ends if the process does."""

    def close(self) -> None: ...


def waited_in_vain(name: str, newer_than: int, timeout: float | None) -> Timeout:
    return Timeout(f"{name!r} had no version newer than {newer_than} within {timeout:g} s")
