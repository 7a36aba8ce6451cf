"""Who is asking, as the store's parts see it. The engine is the one implementation."""

from collections.abc import Callable, Sized
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple

from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.context import Context
from tensorwell_core.store.journal import Journal
from tensorwell_core.store.local import LocalStore

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")
Result = TypeVar("Result", Handle, int)


class Caller(Context, Protocol):
    store: LocalStore
    journal: Journal | None

    def run(self, operation: Operation[T]) -> T: ...

    def check_descriptions(self, *texts: Sized | None) -> None:
        """Whether the caller may add a name, with these, to the index."""

    def within(self, journal: Journal) -> Self: ...

    def write(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """As a part of the open transaction, or else as one that makes room if it must."""

    def change(self, change: Callable[[], Result], *names: str | None) -> Result:
        """`write`, then `record` its result, and `settle` the names that it has changed."""

    def record(self, result: Handle | int) -> None:
        """In the transaction that makes a change, so that a retry need not make it again."""

    def settle(self, *names: str | None) -> None:
        """Make them durable, if they are on disk. None stands for any."""

    def receipt_elsewhere(self, operation: Operation[Any]) -> Handle | None: ...

    def may_reach(self, storage_id: int, name: str | None = None) -> bool: ...
