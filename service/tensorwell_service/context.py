"""What a route works with: the engine that its caller may use, and threads for the long work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from starlette.requests import Request

from tensorwell import protocol
from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.operations import Operation
from tensorwell_core.operations.base import Waiting
from tensorwell_core.rights import Rights
from tensorwell_core.store.engine import Engine
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.connection import Connection, Draining, connection_of
from tensorwell_service.settings import Settings

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 64
_MAX_KEY_LENGTH = 200
_IDEMPOTENCY_KEY = protocol.IDEMPOTENCY_KEY.encode()

DEFAULT_WAIT_SECONDS, MAX_WAIT_SECONDS = 30.0, 3600.0


class Service:
    """One worker process's state. All that matters is in the store's directory."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = Engine.open(settings.dir, deterministic=settings.deterministic)
        self.store = self.engine.store
        self.connections: set[Connection] = set()
        self.cluster: Member | None = None
        if settings.etcd:
            self._join_cluster()
        self.calls = ThreadPoolExecutor(_THREADS, "tensorwell-call")
        # Or two nodes whose threads all wait for each other could not answer each other.
        self.peer_calls = ThreadPoolExecutor(_THREADS, "tensorwell-peer")

    def engine_for(self, *, read_only: bool, deterministic: bool | None = None) -> Engine:
        deterministic = self.engine.is_deterministic(deterministic)
        rights, mounts = Rights(read_only), self.engine.mounts
        return Engine(self.store, deterministic=deterministic, rights=rights, mounts=mounts)

    def close(self) -> None:
        for threads in (self.calls, self.peer_calls):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def _join_cluster(self) -> None:
        """A service on its own starts sooner without these imports."""
        from tensorwell_service.cluster import member, namespace

        self.cluster = member.Member(self.store, self.settings)
        self.engine.mounts = (namespace.ClusterNamespace(self.cluster),)


def service_of(request: Request) -> Service:
    service: Service = request.scope["state"]["service"]
    return service


def engine_of(request: Request, deterministic: bool | None = None) -> Engine:
    read_only = request.scope["state"]["read_only"]
    return service_of(request).engine_for(read_only=read_only, deterministic=deterministic)


def threads_for(request: Request) -> ThreadPoolExecutor:
    service = service_of(request)
    return service.peer_calls if request.scope["path"].startswith(PEER_PATH) else service.calls


async def in_thread(request: Request, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For anything that may take long or wait for a lock."""
    work = partial(call, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(threads_for(request), work)


async def on_loop(request: Request, call: Callable[[], T]) -> T:
    """For calls of the engine, which leaves the loop by itself where it must. See Note [Fibers]."""
    try:
        return await fibers.call(call, connection_of(request.scope).ending)
    except fibers.Interrupted:
        raise Draining from None


def apply_once(request: Request, operation: Operation[T]) -> T:
    """Run an operation, unless an earlier request with this Idempotency-Key did. It blocks."""
    engine, key, scope = engine_of(request), idempotency_key(request), request.scope
    scoped = key and f"{key} {scope['method']} {scope['path']}?{scope['query_string'].decode()}"

    def attempt() -> T:
        result: T = engine.run_batch([operation], scoped).only()
        return result

    if isinstance(operation, Waiting):
        waited: T = bounded(operation).run_parking(engine, attempt)
        return waited
    return attempt()


async def run(request: Request, operation: type[Operation[T]], /, **arguments: Any) -> T:
    return await on_loop(request, partial(apply_once, request, operation.of(**arguments)))


def bounded(operation: Waiting[T]) -> Waiting[T]:
    """Nothing waits for ever in the service, whose client may have gone unnoticed."""
    if operation.timeout is None:
        operation.timeout = DEFAULT_WAIT_SECONDS
    elif operation.timeout > MAX_WAIT_SECONDS:
        raise InvalidArgument(f"one request waits for at most {MAX_WAIT_SECONDS:g} s")
    return operation


def header(request: Request, name: bytes) -> str | None:
    """Quicker than `request.headers`. `name` is in lower case."""
    value: bytes | None = request.scope["state"]["headers"].get(name)
    return None if value is None else value.decode("latin-1")


def idempotency_key(request: Request) -> str | None:
    key = header(request, _IDEMPOTENCY_KEY)
    if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidArgument(f"an Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters")
    return key
