"""The backend on a node of a cluster: its service resolves cluster names, and we map the result."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

from tensorwell_core.backend import Access, Backend, Outcome
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import NotFound, Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.names import CLUSTER_PREFIX, FIRST_BLOB_ID, reaches_cluster
from tensorwell_core.operations import Operation, entries
from tensorwell_core.rules.indexing import Index
from tensorwell_core.store.engine import Engine
from tensorwell_core.stream import Stream

T = TypeVar("T")


class NodeBackend:
    maps_memory = True

    def __init__(self, engine: Engine, connect: Callable[[], Backend]) -> None:
        self.store_id = engine.store_id
        self._engine = engine
        self._connect = connect
        self._closed = False

    def run(self, operation: Operation[T]) -> T:
        if not _needs_service(operation):
            return self._engine.run(operation)
        result: T = self.run_batch([operation]).only()
        return result

    def run_batch(self, operations: Iterable[Operation[Any]]) -> Outcome:
        steps = list(operations)
        if not any(map(_needs_service, steps)):
            return self._engine.run_batch(steps)
        outcome = self._service().run_batch(steps)
        for result in outcome.results:
            handle = result.whole if isinstance(result, GroupHandle) else result
            if isinstance(handle, Handle) and handle.storage.keeper and not _is_remote(handle):
                handle.storage.keeper = self._engine.attach(handle).storage.keeper
        return outcome

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        held = self._held(source)
        return self._for(held).read(held, index, out)

    def reading(self, source: Handle | str) -> AbstractContextManager[Stream]:
        held = self._held(source)
        return self._for(held).reading(held)

    def array(self, handle: Handle, access: Access) -> Array:
        return self._for(handle).array(handle, access)

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int:
        return self._for(name).wait(name, newer_than, timeout)

    def wait_async(self, name: str, newer_than: int, timeout: float | None) -> Awaitable[int]:
        return self._for(name).wait_async(name, newer_than, timeout)

    def claim(self, name: str) -> AbstractContextManager[bool]:
        return self._for(name).claim(name)

    def close(self) -> None:
        self._closed = True
        self._engine.close()
        if "_remote" in vars(self):
            self._remote.close()

    @cached_property
    def _remote(self) -> Backend:
        """Made on first use, so that local names work while the service is down."""
        remote = self._connect()
        if remote.store_id != self.store_id:
            remote.close()
            raise NotFound("the service now has another store than the one that is mapped here")
        return remote

    def _service(self) -> Backend:
        if self._closed:
            raise Unavailable("this store is closed")
        return self._remote

    def _for(self, source: Handle | str) -> Backend:
        return self._service() if _is_remote(source) else self._engine

    def _held(self, source: Handle | str) -> Handle | str:
        """A cluster name's handle, if this node has room for a copy."""
        if isinstance(source, Handle) or not _is_remote(source):
            return source
        handle = self.run(entries.Get(name=source))
        return source if _is_remote(handle) else handle


def _needs_service(operation: Operation[Any]) -> bool:
    if isinstance(operation, entries.List):
        return reaches_cluster(operation.prefix)
    return any(_is_remote(value) for name, value in vars(operation).items() if name != "key")


def _is_remote(value: object) -> bool:
    if isinstance(value, str):
        return value.startswith(CLUSTER_PREFIX)
    if isinstance(value, dict):
        return any(map(_is_remote, value.values()))
    return isinstance(value, Handle) and value.storage.id >= FIRST_BLOB_ID
