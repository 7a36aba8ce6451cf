"""What a route works with: the engine that its caller may use, and threads for the long work.

A route is blocking code in a fiber: see Note [Fibers].
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument, Unauthorized
from tensorwell_core.operations import Operation
from tensorwell_core.operations.base import Waiting
from tensorwell_core.rights import ALL
from tensorwell_core.store.engine import Engine
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.exchange import Request

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_WAIT_SECONDS, MAX_WAIT_SECONDS = 30.0, 3600.0


def engine_of(request: Request, deterministic: bool | None = None) -> Engine:
    """The only way from a route to the store's names and data, since it knows the caller."""
    return request.service.engine_for(request.rights, deterministic)


def check_owner(request: Request, action: str) -> None:
    """For what concerns the whole store."""
    if (rights := engine_of(request).rights) != ALL:
        limit = "is read-only" if rights.read_only else f"reaches only {rights.prefix!r}"
        raise Unauthorized(f"this token {limit}; only the service's own may {action}")


def check_token_again(request: Request) -> None:
    """After a request has waited for its sender, or for others."""
    if request.has_lapsed:
        request.rights = None
        raise Unauthorized("the token has expired or was revoked")


def in_thread(request: Request, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For what may take long. The engine's own calls leave the loop by themselves."""
    service = request.service
    threads = service.peer_calls if request.head.path.startswith(PEER_PATH) else service.calls
    return fibers.off_loop(partial(call, *args, **kwargs), threads)


def apply_once(request: Request, operation: Operation[T]) -> T:
    """Run an operation, unless an earlier request with this Idempotency-Key did."""
    head, engine = request.head, engine_of(request)
    is_in_place, waits = operation.target is not None, isinstance(operation, Waiting)
    if isinstance(operation, Waiting):
        bound_wait(operation)
    if not is_in_place:
        request.service.mapped.clear()
    if (key := head.idempotency_key) is None:
        result: T = engine.run(operation)
    else:
        target = f"{head.method} {head.path}?{head.query.decode()}"
        result = engine.run_batch([operation], f"{key} {target}").only()
    if waits:
        check_token_again(request)
    elif is_in_place and fibers.is_awaited():
        fibers.sleep(0)  # so that the requests that came with this one find the tensor mapped
    return result


def run(request: Request, operation: type[Operation[T]], /, **arguments: Any) -> T:
    return apply_once(request, operation.of(**arguments))


def bound_wait(operation: Waiting[Any]) -> None:
    """Nothing waits for ever in the service, whose client may have gone unnoticed."""
    if operation.timeout is None:
        operation.timeout = DEFAULT_WAIT_SECONDS
    elif operation.timeout > MAX_WAIT_SECONDS:
        raise InvalidArgument(f"one request waits for at most {MAX_WAIT_SECONDS:g} s")
