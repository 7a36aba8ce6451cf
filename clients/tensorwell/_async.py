"""The awaited forms. Each runs its blocking twin, so there is one logic.

The twin runs in a fiber, on the event loop: see Note [Fibers]. It runs on a worker thread where the
client has slow work of its own, such as files or an argument that takes long to convert.
"""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial, wraps
from types import EllipsisType, NoneType, TracebackType
from typing import (
    Any,
    Concatenate,
    ParamSpec,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np

from tensorwell._async_table import AsyncTable
from tensorwell._batch import Steps
from tensorwell._draft import Draft, DraftMapping
from tensorwell._group import Group, GroupMapping
from tensorwell._operands import Reference
from tensorwell._records import Records, is_many
from tensorwell._session import Session
from tensorwell._store import Store, connect
from tensorwell._store_methods import StoreMethods
from tensorwell._table import Table
from tensorwell._tensor import Tensor, apply
from tensorwell._tensor_info import TensorInfo
from tensorwell._tensor_methods import TensorMethods
from tensorwell._types import Attrs, DataLike, LinkOptions
from tensorwell_core import fibers
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_RANK, KiB
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.operations.views import ViewOperation
from tensorwell_core.store.directory import StrPath

P = ParamSpec("P")
T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]

_PLAIN = frozenset((NoneType, bool, int, float, complex, str, EllipsisType, np.ndarray, Tensor))
_SMALL_BYTES = 64 * KiB


async def _call(
    method: Callable[..., Any], owner: Any, args: Iterable[Any], kwargs: dict[str, Any]
) -> Any:
    if not (_PLAIN.issuperset(map(type, args)) and _PLAIN.issuperset(map(type, kwargs.values()))):
        slow: list[object] = []
        args, kwargs = _blocking(args, slow), _blocking(kwargs, slow)
        method = _slow(method) if slow else method
    result = await fibers.call(partial(method, owner, *args, **kwargs))
    twin = _TWINS.get(type(result))
    return twin(result) if twin else result


def _blocking(value: Any, slow: list[object], depth: int = 3) -> Any:
    """Arguments for the blocking twin. `slow` collects those that may take long to convert."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.generic | np.dtype | type | Reference):
        return getattr(value, "blocking", value)
    if kind is slice:
        return slice(*_blocking((value.start, value.stop, value.step), slow))
    if depth and kind in (tuple, list) and len(value) <= MAX_RANK:  # or it is data
        return kind([_blocking(item, slow, depth - 1) for item in value])
    if depth and kind is dict:
        slow += [value] if len(value) > MAX_RANK else []
        return {key: _blocking(item, slow, depth - 1) for key, item in value.items()}
    slow.append(value)
    return value.blocking if kind in _TWINS.values() else value


def _slow(method: Callable[P, T], when: Callable[[Any], bool] | None = None) -> Callable[P, T]:
    """For a method that takes long by itself: always, or `when(self)`."""

    @wraps(method)
    def on_a_thread(*args: P.args, **kwargs: P.kwargs) -> T:
        work = partial(method, *args, **kwargs)
        return work() if when and not when(args[0]) else fibers.off_loop(work)

    return on_a_thread


@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Group],
) -> Callable[Concatenate[Any, P], Later["AsyncGroup"]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Draft],
) -> Callable[Concatenate[Any, P], Later["AsyncDraft"]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Table],
) -> Callable[Concatenate[Any, P], Later[AsyncTable]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], Tensor | Group | Table],
) -> Callable[Concatenate[Any, P], Later["AsyncTensor | AsyncGroup | AsyncTable"]]: ...
@overload
def _awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Later[T]]: ...
def _awaited(method: Callable[..., Any]) -> Callable[..., Later[Any]]:
    @wraps(method)
    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await _call(method, self.blocking, args, kwargs)

    return awaited


class AsyncTensor(TensorInfo, Reference, TensorMethods["AsyncTensor", Later["AsyncTensor"]]):
    """Metadata and views need no `await`. All else does, `reshape` too, since it may copy."""

    __slots__ = ("blocking",)

    def __init__(self, blocking: Tensor) -> None:
        self.blocking = blocking
        self._handle = blocking._handle

    numpy = _awaited(Tensor.numpy)
    torch = _awaited(_slow(Tensor.torch))
    tobytes = _awaited(_slow(Tensor.tobytes))
    tolist = _awaited(_slow(Tensor.tolist, lambda tensor: tensor.nbytes > _SMALL_BYTES))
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

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> Later["AsyncTensor"]:
        arguments["tensor"] = self.blocking
        return fibers.call(partial(_apply, self.blocking._session, operation, arguments, self))


class AsyncRecords:
    """`Records`, awaited. Its length needs no `await`."""

    __iter__ = None  # it would fall back on __getitem__, and never end: use `async for`

    def __init__(self, blocking: Records) -> None:
        self.blocking = blocking
        self.name, self.version, self.nbytes = blocking.name, blocking.version, blocking.nbytes

    def __len__(self) -> int:
        return len(self.blocking)

    async def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return await self.__getitems__(range(len(self))[index])
        if is_many(index):
            return await self.__getitems__(index)
        return await fibers.call(lambda: self.blocking[index])

    async def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        return await fibers.call(partial(_slow(self.blocking.__getitems__), indices))

    async def __aiter__(self) -> AsyncIterator[Any]:
        for page in self.blocking._pages():
            for value in await self[page]:
                yield value

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncRecords, (self.blocking,)


class AsyncGroup(GroupMapping[AsyncTensor | Any]):
    def __init__(self, blocking: Group) -> None:
        self.blocking = blocking
        self._handle = blocking._handle

    async def numpy(self) -> dict[str, Array | Any]:
        read = _slow(Group.numpy, lambda group: len(group) > MAX_RANK)
        return self._with_awaited_records(await _call(read, self.blocking, (), {}))

    async def torch(self) -> dict[str, Any]:
        return self._with_awaited_records(await _call(_slow(Group.torch), self.blocking, (), {}))

    def __getitem__(self, key: str) -> AsyncTensor | Any:
        value = self.blocking[key]
        return _TWINS[type(value)](value)

    def _with_awaited_records(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {key: self[key] for key, member in self._keys.items() if member is None}

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncGroup, (self.blocking,)


class AsyncDraft(DraftMapping[AsyncTensor]):
    def __init__(self, blocking: Draft) -> None:
        self.blocking = blocking
        self.name, self._handle = blocking.name, blocking._handle

    publish = _awaited(Draft.publish)

    def __getitem__(self, key: str) -> AsyncTensor:
        return AsyncTensor(self.blocking[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncDraft, (self.blocking,)


class AsyncBatch(Steps[AsyncTensor]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            await fibers.call(partial(fibers.off_loop, self._run))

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
    set_attrs = _awaited(Store.set_attrs)
    exists = _awaited(Store.exists)
    list = _awaited(_slow(Store.list))
    list_groups = _awaited(_slow(Store.list_groups))
    list_tables = _awaited(_slow(Store.list_tables))
    table = _awaited(Store.table)
    usage = _awaited(Store.usage)
    du = _awaited(Store.du)
    holders = _awaited(Store.holders)
    set_limit = _awaited(Store.set_limit)
    limits = _awaited(Store.limits)
    rename = _awaited(Store.rename)
    delete_prefix = _awaited(Store.delete_prefix)
    put_group = _awaited(Store.put_group)
    wait = _awaited(Store.wait)
    draft = _awaited(Store.draft)
    get_group = _awaited(Store.get_group)
    history = _awaited(Store.history)
    delete_group = _awaited(Store.delete_group)
    put_state = _awaited(_slow(Store.put_state))
    publish_module = _awaited(_slow(Store.publish_module))
    follow_module = _awaited(_slow(Store.follow_module))
    share_module = _awaited(_slow(Store.share_module))
    load = _awaited(_slow(Store.load))
    save = _awaited(_slow(Store.save))
    close = aclose = _awaited(_slow(Store.close))

    async def get_state(self, name: str, version: int | None = None) -> Any:
        from tensorwell import _state

        group = await self.get_group(name, version)
        return await fibers.call(partial(_slow(_state.from_group), group.blocking, group))

    @overload
    async def link(
        self, name: str, tensor: AsyncTensor, *, ttl: float | None = ..., attrs: Attrs | None = ...
    ) -> AsyncTensor: ...
    @overload
    async def link(
        self, name: str, tensor: AsyncGroup, **options: Unpack[LinkOptions]
    ) -> AsyncGroup: ...
    async def link(self, name: str, tensor: Any, **options: Any) -> Any:
        return await _call(Store.link, self.blocking, (name, tensor), options)

    async def once(
        self,
        prefix: str,
        loader: Callable[[], Mapping[str, DataLike] | Awaitable[Mapping[str, DataLike]]],
        key: str | None = None,
        timeout: float | None = None,
        *,
        attrs: Attrs | None = None,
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
            work = partial(self.blocking.once, prefix, load, key, timeout, attrs=attrs)
            return AsyncGroup(await fibers.call(partial(fibers.off_loop, work, own)))
        finally:
            own.shutdown(wait=False)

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

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> Later[AsyncTensor]:
        return fibers.call(partial(_apply, self.blocking._session, operation, arguments, None))


_TWINS: dict[type, Callable[[Any], Any]] = {
    Tensor: AsyncTensor,
    Group: AsyncGroup,
    Table: AsyncTable,
    Records: AsyncRecords,
    Draft: AsyncDraft,
}


def _apply(
    session: Session, operation: type[TensorOperation], arguments: dict[str, Any], owner: object
) -> AsyncTensor:
    """In a fiber. A call that returns a tensor it was given returns that very object."""
    given = arguments.get("out", owner)
    method: Callable[..., Tensor] = apply
    for value in arguments.values():
        if type(value) not in _PLAIN:
            slow: list[object] = []
            arguments = _blocking(arguments, slow)
            method = _slow(apply) if slow else apply
            break
    result = method(session, operation, arguments)
    if type(given) is AsyncTensor and given._handle is result._handle:
        return given
    return AsyncTensor(result)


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
    reach = partial(
        _slow(connect),
        url,
        token,
        shared_memory=shared_memory,
        deterministic=deterministic,
        timeout=timeout,
        ca=ca,
    )
    return AsyncStore(await fibers.call(reach))
