"""Tables, awaited. Each call is its blocking twin in a fiber, so no wait holds a thread."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorwell._rows import Rows
from tensorwell._table import Table
from tensorwell._table_handle import TableInfo
from tensorwell._table_reader import Reader, Taking
from tensorwell_core import fibers

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def awaited(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await fibers.call(partial(method, self.blocking, *args, **kwargs))

    return awaited


class AsyncTable(TableInfo):
    """A `Table`, awaited. `await table.length()` stands for `len(table)`."""

    def __init__(self, blocking: Table) -> None:
        super().__init__(blocking._handle)
        self.blocking = blocking

    add = _awaited(Table.add)
    extend = _awaited(Table.extend)
    length = _awaited(Table.__len__)
    read = _awaited(Table.read)
    latest = _awaited(Table.latest)
    sample = _awaited(Table.sample)
    set_priorities = _awaited(Table.set_priorities)
    readers = _awaited(Table.readers)
    status = _awaited(Table.status)

    async def reader(self, name: str) -> "AsyncReader":
        return AsyncReader(await fibers.call(partial(self.blocking.reader, name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncTable, (self.blocking,)


@dataclass(frozen=True)
class AsyncReader:
    blocking: Reader

    @property
    def name(self) -> str:
        return self.blocking.name

    remove = _awaited(Reader.remove)

    def take(self, n: int = 1, timeout: float | None = None, copy: bool = True) -> "AsyncTaking":
        """`Reader.take`, for an `async with` block."""
        return AsyncTaking(self.blocking.take(n, timeout, copy))


class AsyncTaking:
    def __init__(self, blocking: Taking) -> None:
        self._blocking = blocking

    async def __aenter__(self) -> Rows:
        try:
            return await fibers.call(self._blocking.__enter__)
        except BaseException:
            self._blocking.abandon()  # a cancelled call goes on, and may yet get rows
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: object
    ) -> None:
        await fibers.call(partial(self._blocking.__exit__, kind, error, traceback))
