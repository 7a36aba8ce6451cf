"""Every failure as an RFC 9457 problem document."""

import json
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request as AsgiRequest
from starlette.responses import Response
from starlette.routing import Match

from tensorwell import protocol
from tensorwell_core import fibers
from tensorwell_core.errors import (
    Conflict,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    TensorwellError,
    Timeout,
    Unauthorized,
    Unavailable,
    quote,
)
from tensorwell_service.exchange import Request, request_of

_ANSWERED = (TensorwellError, RequestValidationError, ValidationError, HTTPException, MemoryError)
EXPECTED = (*_ANSWERED, fibers.Interrupted)
"""Any other exception is a bug."""


def install(app: FastAPI) -> None:
    async def handle(request: AsgiRequest, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 405:
            # Starlette names only the methods of the first route that fits.
            methods = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
            allowed = ", ".join(method for method in methods if _is_routed(request, method))
            error.headers = {"Allow": allowed}
        return answer(request_of(request.scope), error)

    for kind in (*_ANSWERED, Exception):
        app.add_exception_handler(kind, handle)


def document(request: Request, error: TensorwellError) -> dict[str, Any]:
    problem = protocol.to_problem(error)
    if isinstance(error, Unauthorized) and request.rights:
        problem["status"] = 403
    elif isinstance(error, Conflict) and request.head.is_conditional:
        problem["status"] = 412
    return problem


def respond(problem: dict[str, Any], headers: dict[str, str] | None = None) -> Response:
    if problem["status"] == 401:
        headers = {"www-authenticate": "Bearer"}
    text = json.dumps(problem, separators=(",", ":"))  # in ASCII: a detail may quote any input
    return Response(text, problem["status"], headers, protocol.PROBLEM_JSON)


def drop_frames(error: BaseException) -> None:
    """They hold tensors, and a cycle would keep those. So do the frames of what led to it."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def answer(request: Request, error: BaseException) -> Response:
    if isinstance(error, fibers.Interrupted):
        if request.channel.has_input_ended:  # as in every cancelled wait, so the log must not warn
            return respond(protocol.to_problem(Timeout("the client left while it waited")))
        # Another worker, or a restart, will answer.
        draining = Unavailable("the service is stopping; ask again")
        return respond(protocol.to_problem(draining), {"retry-after": "1"})
    if isinstance(error, TensorwellError):
        response = respond(document(request, error))
        drop_frames(error)
        return response
    if isinstance(error, RequestValidationError | ValidationError):
        causes = [
            f"{quote('.'.join(map(str, item['loc'])))}: {item['msg']}" for item in error.errors()
        ]
        return respond(protocol.to_problem(InvalidArgument("; ".join(causes[:5]))))
    if isinstance(error, MemoryError):
        return respond(protocol.to_problem(OutOfMemory("the service's own memory ran out")))
    if isinstance(error, HTTPException):
        return _from_router(request, error)
    return respond(protocol.to_problem(TensorwellError("the service failed; its log says why")))


def _from_router(request: Request, error: HTTPException) -> Response:
    asked = f"{request.head.method} {quote(request.head.path)}"
    if error.status_code == 404:
        return respond(protocol.to_problem(NotFound(f"no route for {asked}; see /docs")))
    problem = protocol.to_problem(InvalidArgument(f"{error.detail}: {asked}"))
    return respond(problem | {"status": error.status_code}, dict(error.headers or {}))


def _is_routed(request: AsgiRequest, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
