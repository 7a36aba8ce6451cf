"""Who is asking, as the store's parts see it. The engine is the one implementation."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple

from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.context import Context
from tensorwell_core.store.journal import Journal
from tensorwell_core.store.local import LocalStore

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Caller(Context, Protocol):
    store: LocalStore
    journal: Journal | None

    def run(self, operation: Operation[T]) -> T: ...

    def within(self, journal: Journal) -> Self: ...

    def write(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """As a part of the open transaction, or else as one that makes room if it must."""

    def record(self, result: Handle | int) -> None: ...

    def settle(self, *names: str | None) -> None: ...

    def receipt_elsewhere(self, operation: Operation[Any]) -> Handle | None: ...

    def may_reach(self, storage_id: int, name: str | None = None) -> bool: ...
