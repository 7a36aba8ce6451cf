"""What a client keeps between requests: its handles, and its turn to load a group."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorwell_core import fibers
from tensorwell_core.errors import Conflict
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.names import check_name
from tensorwell_core.store.leases import Lease
from tensorwell_service import schemas
from tensorwell_service.context import engine_of, in_thread
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import Name, StrictRoute
from tensorwell_service.uploads import Body

router = APIRouter(tags=["store"], route_class=StrictRoute)

Key = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
"""What is only looked up."""
Ticket = Annotated[Key, msgspec.Meta(pattern="^[ -~]+$(?!\n)")]
LeaseId = Annotated[str, Path(max_length=256, pattern="^[ -~]+$")]

_HEARTBEATS_PER_STALL = 6


class LeaseNews(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    hold: Annotated[
        dict[Ticket, Annotated[int, msgspec.Meta(ge=0, le=MAX_INT64)]],
        msgspec.Meta(description="Storage ids, by ticket."),
    ] = {}
    release: Annotated[list[Key], msgspec.Meta(description="Tickets to let go.")] = []
    answered: Annotated[
        list[Key], msgspec.Meta(description="Idempotency keys that will not come again.")
    ] = []


def _schema() -> dict[str, Any]:
    schema: dict[str, Any] = msgspec.json.schema(LeaseNews)["$defs"]["LeaseNews"]
    return schema


@router.put("/v1/leases/{lease}", status_code=204, openapi_extra=schemas.json_body(_schema()))
def renew_lease(request: Request, lease: LeaseId) -> None:
    """Start or renew a lease, which keeps storages alive for a client that cannot map them."""
    body = Body(request)

    def renew() -> None:
        engine_of(request).run_batch([], None, lease_of(request, lease, body.parse(LeaseNews)))

    body.feed(renew)


@router.delete("/v1/leases/{lease}", status_code=204)
def end_lease(request: Request, lease: LeaseId) -> None:
    request.service.mapped.clear()
    in_thread(request, engine_of(request).end_lease, lease)


@router.post("/v1/claims/{name:name}", response_class=Response)
def claim(request: Request, name: Name) -> Response:
    """Be the one client that loads this group, until the connection closes; 409 if another is.

    The response's body is a newline every few seconds, and never ends by itself.
    """
    return _Claim(request, check_name(name))


def lease_of(request: Request, lease: str, news: LeaseNews) -> Lease:
    service = request.service
    if news.release:
        service.mapped.clear()
    return Lease(lease, service.settings.lease_seconds, news.hold, news.release, news.answered)


class _Claim(Response):
    """A proxy must pass its head on at once, and must never take it for idle."""

    def __init__(self, request: Request, name: str) -> None:
        super().__init__()
        self._request, self._name = request, name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = self._request.channel.ending
        period = self._request.service.settings.stall_seconds / _HEARTBEATS_PER_STALL
        with ExitStack() as held:
            claim = engine_of(self._request).claim(self._name)
            if not await fibers.call(partial(in_thread, self._request, held.enter_context, claim)):
                raise Conflict(f"another client has claimed {self._name!r}")
            headers = [(b"x-accel-buffering", b"no"), (b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while not ending.done():
                await send({"type": "http.response.body", "body": b"\n", "more_body": True})
                await asyncio.wait([ending], timeout=period)
        await send({"type": "http.response.body"})
