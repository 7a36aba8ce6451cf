"""The awaited forms. Each runs its blocking twin on a worker thread, so there is one logic.

A call that is cancelled still finishes there: it happens wholly or not at all. Only `wait`, which
may last for ever, runs on the event loop itself.
"""

import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextvars import copy_context
from functools import cache, partial, wraps
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, overload

from tensorwell._batch import Steps
from tensorwell._group import Group, GroupMapping
from tensorwell._metadata import TensorInfo
from tensorwell._operands import Reference
from tensorwell._store import Store, connect, wait_arguments
from tensorwell._store_methods import StoreMethods
from tensorwell._tensor import Tensor
from tensorwell._tensor_methods import TensorMethods
from tensorwell._types import DataLike
from tensorwell_core.backend import Backend
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_RANK
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.operations.views import ViewOperation
from tensorwell_core.store.directory import StrPath

if TYPE_CHECKING:
    from concurrent.futures import Executor

P = ParamSpec("P")
T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]

_WORKER_THREADS = 32


@cache
def _workers(pid: int) -> "Executor":
    """Our own, so that transfers cannot starve the loop's; a forked child needs new ones."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_WORKER_THREADS, "tensorwell-async")


async def _in_thread(call: Callable[[], Any], executor: "Executor | None" = None) -> Any:
    import asyncio

    result = await asyncio.get_running_loop().run_in_executor(
        executor or _workers(os.getpid()), call
    )
    twin = {Tensor: AsyncTensor, Group: AsyncGroup, Store: AsyncStore}.get(type(result))
    return twin(result) if twin else result


def _blocking(value: Any, depth: int = 3) -> Any:
    """Arguments for a worker thread, which may read a tensor that stands for an index or number."""
    if isinstance(value, AsyncTensor):
        return value.blocking
    if type(value) is slice:
        return slice(*map(_blocking, (value.start, value.stop, value.step)))
    if depth and type(value) in (tuple, list) and len(value) <= MAX_RANK:  # or it is data
        return type(value)(_blocking(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: _blocking(item, depth - 1) for key, item in value.items()}
    return value


@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Group],
) -> Callable[Concatenate[Any, P], Later["AsyncGroup"]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Tensor | Group],
) -> Callable[Concatenate[Any, P], Later["AsyncTensor | AsyncGroup"]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Later[T]]: ...
def _awaited(method: Callable[..., Any]) -> Callable[..., Later[Any]]:
    @wraps(method)
    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await _in_thread(
            lambda: method(self.blocking, *_blocking(args), **_blocking(kwargs))
        )

    return awaited


class AsyncTensor(TensorInfo, Reference, TensorMethods["AsyncTensor", Later["AsyncTensor"]]):
    """Metadata and views need no `await`. All else does, `reshape` too, since it may copy."""

    __slots__ = ("blocking",)

    def __init__(self, blocking: Tensor) -> None:
        self.blocking = blocking
        self._handle = blocking._handle

    numpy = _awaited(Tensor.numpy)
    torch = _awaited(Tensor.torch)
    tobytes = _awaited(Tensor.tobytes)
    tolist = _awaited(Tensor.tolist)
    item = _awaited(Tensor.item)
    digest = _awaited(Tensor.digest)
    stats = _awaited(Tensor.stats)

    def __iter__(self) -> Iterator["AsyncTensor"]:
        return map(AsyncTensor, self.blocking)

    def __bool__(self) -> bool:
        raise TypeError("reading may block: use `await tensor.item()`")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> None:
        raise TypeError("reading may block: use `await tensor.numpy()`")

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncTensor, (self.blocking,)

    def _locate(self) -> tuple[Backend, Handle]:
        return self.blocking._locate()

    def _view(self, operation: type[ViewOperation], /, **arguments: Any) -> "AsyncTensor":
        return AsyncTensor(self.blocking._view(operation, **arguments))

    async def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> "AsyncTensor":
        return await _apply(self.blocking._apply, operation, arguments, arguments.get("out", self))


class AsyncGroup(GroupMapping[AsyncTensor]):
    def __init__(self, blocking: Group) -> None:
        self.blocking = blocking
        self._handle = blocking._handle

    numpy = _awaited(Group.numpy)
    torch = _awaited(Group.torch)

    def __getitem__(self, key: str) -> AsyncTensor:
        return AsyncTensor(self.blocking[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncGroup, (self.blocking,)


class AsyncBatch(Steps[AsyncTensor]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            await _in_thread(self._run)

    def _wrap(self, tensor: Tensor) -> AsyncTensor:
        return AsyncTensor(tensor)


class AsyncStore(StoreMethods[Later[AsyncTensor]]):
    """A `Store`, awaited. `AsyncStore(tw.open())` gives one for an embedded store."""

    __iter__ = None  # with no way to await it, `in` would fall back on __getitem__: use exists()

    def __init__(self, blocking: Store) -> None:
        self.blocking = blocking

    @property
    def shared_memory(self) -> bool:
        return self.blocking.shared_memory

    read = _awaited(Store.read)
    delete = _awaited(Store.delete)
    exists = _awaited(Store.exists)
    list = _awaited(Store.list)
    list_groups = _awaited(Store.list_groups)
    usage = _awaited(Store.usage)
    put_group = _awaited(Store.put_group)
    get_group = _awaited(Store.get_group)
    delete_group = _awaited(Store.delete_group)
    share_module = _awaited(Store.share_module)
    load = _awaited(Store.load)
    save = _awaited(Store.save)
    close = aclose = _awaited(Store.close)

    async def wait(
        self, name_or_prefix: str, newer_than: int | None = 0, timeout: float | None = None
    ) -> int:
        return await self.blocking._backend.wait_async(
            *wait_arguments(name_or_prefix, newer_than, timeout)
        )

    async def once(
        self,
        prefix: str,
        loader: Callable[[], Mapping[str, DataLike] | Awaitable[Mapping[str, DataLike]]],
        key: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGroup:
        """`Store.once`. A plain loader runs on a thread, and an async one on this loop."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        loop = asyncio.get_running_loop()

        def load() -> Mapping[str, DataLike]:
            loaded = loader()
            if isinstance(loaded, Awaitable):
                return asyncio.run_coroutine_threadsafe(
                    asyncio.wait_for(loaded, None), loop
                ).result()
            return loaded

        # A thread of its own: waiters must not take the workers that the loader may need.
        own = ThreadPoolExecutor(1, "tensorwell-once")
        try:
            group: AsyncGroup = await _in_thread(
                partial(copy_context().run, self.blocking.once, prefix, load, key, timeout), own
            )
        finally:
            own.shutdown(wait=False)
        return group

    def batch(self) -> AsyncBatch:
        """Collect operations, without `await`, in an `async with` block."""
        return AsyncBatch(self.blocking._session)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncStore, (self.blocking,)

    async def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> AsyncTensor:
        return await _apply(self.blocking._apply, operation, arguments, arguments.get("out"))


async def _apply(
    apply: Callable[..., Tensor],
    operation: type[TensorOperation],
    arguments: dict[str, Any],
    given: object,
) -> AsyncTensor:
    result: AsyncTensor = await _in_thread(lambda: apply(operation, **_blocking(arguments)))
    return given if isinstance(given, AsyncTensor) and given._handle is result._handle else result


async def aconnect(
    url: str | None = None,
    token: str | None = None,
    *,
    shared_memory: bool | None = None,
    deterministic: bool = True,
    timeout: float = 120.0,
    ca: StrPath | None = None,
) -> AsyncStore:
    """`connect`, for asyncio."""
    store: AsyncStore = await _in_thread(
        partial(
            connect,
            url,
            token,
            shared_memory=shared_memory,
            deterministic=deterministic,
            timeout=timeout,
            ca=ca,
        )
    )
    return store
