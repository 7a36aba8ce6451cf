"""What a route works with: the engine that its caller may use, and threads for the long work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from starlette.requests import Request
from starlette.types import Scope

from tensorwell import protocol
from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument, Timeout, Unauthorized
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation
from tensorwell_core.operations.base import Waiting
from tensorwell_core.rights import ALL, Rights
from tensorwell_core.store.engine import Engine
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.connection import Connections, Draining, connection_of
from tensorwell_service.settings import Settings
from tensorwell_service.tokens import Tokens

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 64
_MAPPED_SECONDS = 0.005
_MAX_KEY_LENGTH = 200
_IDEMPOTENCY_KEY = protocol.IDEMPOTENCY_KEY.encode()

DEFAULT_WAIT_SECONDS, MAX_WAIT_SECONDS = 30.0, 3600.0


class Service:
    """One worker process's state. All that matters is in the store's directory."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = Engine.open(settings.dir, deterministic=settings.deterministic)
        self.store = self.engine.store
        self.tokens = Tokens(self.store)
        self.engine_for = lru_cache(maxsize=256)(self._new_engine)
        self.connections = Connections()
        self.mapped: dict[int, object] = {}
        """Pins by storage id. See `keep_mapped`."""
        self.cluster: Member | None = None
        if settings.etcd:
            self._join_cluster()
        self.calls = ThreadPoolExecutor(_THREADS, "tensorwell-call")
        # Or two nodes whose threads all wait for each other could not answer each other.
        self.peer_calls = ThreadPoolExecutor(_THREADS, "tensorwell-peer")

    def keep_mapped(self, handle: Handle) -> None:
        """For a moment, since a storage that was just written is often written again.

        Nobody may notice: so only while its writer's lease holds it anyway, or more requests are
        in the queue. Whatever could free a storage first clears `mapped`.
        """
        if not self.mapped:
            asyncio.get_running_loop().call_later(_MAPPED_SECONDS, self.mapped.clear)
        self.mapped[handle.storage.id] = handle.storage.keeper

    def has_ended(self, scope: Scope) -> bool:
        """Whether a request's token was revoked, or has expired, since the request began."""
        token = scope["state"].get("token")
        return token is not None and self.tokens.find(token) is None

    def close(self) -> None:
        for threads in (self.calls, self.peer_calls):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def _new_engine(self, rights: Rights, deterministic: bool | None) -> Engine:
        deterministic, mounts = self.engine.is_deterministic(deterministic), self.engine.mounts
        return Engine(self.store, deterministic=deterministic, rights=rights, mounts=mounts)

    def _join_cluster(self) -> None:
        """A service on its own starts sooner without these imports."""
        from tensorwell_service.cluster import namespace, running

        self.cluster = running.RunningMember(self.store, self.settings)
        self.engine.mounts = (namespace.ClusterNamespace(self.cluster),)


def service_of(request: Request) -> Service:
    service: Service = request.scope["state"]["service"]
    return service


def engine_of(request: Request, deterministic: bool | None = None) -> Engine:
    """The only way from a route to the store's names and data, since it knows the caller."""
    state = request.scope["state"]
    engine: Engine = state["service"].engine_for(state["rights"], deterministic)
    return engine


def check_owner(request: Request, action: str) -> None:
    """For what concerns the whole store."""
    rights = request.scope["state"]["rights"]
    if rights != ALL:
        limit = "is read-only" if rights.read_only else f"reaches only {rights.prefix!r}"
        raise Unauthorized(f"this token {limit}; only the service's own may {action}")


def check_token_again(request: Request) -> None:
    """After a request has waited for its sender, or for others."""
    state = request.scope["state"]
    if "token" in state and state["service"].has_ended(request.scope):
        state["rights"] = None
        raise Unauthorized("the token has expired or was revoked")


def threads_for(request: Request) -> ThreadPoolExecutor:
    service = service_of(request)
    return service.peer_calls if request.scope["path"].startswith(PEER_PATH) else service.calls


async def in_thread(request: Request, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For anything that may take long or wait for a lock."""
    work = partial(call, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(threads_for(request), work)


async def on_loop(request: Request, call: Callable[[], T]) -> T:
    """For calls of the engine, which leaves the loop by itself where it must. See Note [Fibers]."""
    connection = connection_of(request.scope)
    try:
        return await fibers.call(call, connection.ending)
    except fibers.Interrupted:
        if connection.is_closed:  # as every cancelled wait does, so the log must not warn of it
            raise Timeout("the client left while it waited") from None
        raise Draining from None


def apply_once(request: Request, operation: Operation[T]) -> T:
    """Run an operation, unless an earlier request with this Idempotency-Key did. It blocks."""
    key, scope = idempotency_key(request), request.scope
    engine = engine_of(request)
    if isinstance(operation, Waiting):
        bound_wait(operation)
    service, is_in_place = service_of(request), operation.target is not None
    if not is_in_place and service.mapped:
        service.mapped.clear()
    if key is None:
        result: T = engine.run(operation)
    else:
        target = f"{scope['method']} {scope['path']}?{scope['query_string'].decode()}"
        result = engine.run_batch([operation], f"{key} {target}").only()
    if isinstance(operation, Waiting):
        check_token_again(request)
    elif service.connections.queued and is_in_place and fibers.is_awaited():
        service.keep_mapped(cast(Handle, result))
    elif service.mapped:
        service.mapped.clear()
    return result


async def run(request: Request, operation: type[Operation[T]], /, **arguments: Any) -> T:
    return await on_loop(request, partial(apply_once, request, operation.of(**arguments)))


def bound_wait(operation: Waiting[Any]) -> None:
    """Nothing waits for ever in the service, whose client may have gone unnoticed."""
    if operation.timeout is None:
        operation.timeout = DEFAULT_WAIT_SECONDS
    elif operation.timeout > MAX_WAIT_SECONDS:
        raise InvalidArgument(f"one request waits for at most {MAX_WAIT_SECONDS:g} s")


def header(request: Request, name: bytes) -> str | None:
    """Quicker than `request.headers`. `name` is in lower case."""
    value: bytes | None = request.scope["state"]["headers"].get(name)
    return None if value is None else value.decode("latin-1")


def idempotency_key(request: Request) -> str | None:
    key = header(request, _IDEMPOTENCY_KEY)
    if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidArgument(f"an Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters")
    return key
