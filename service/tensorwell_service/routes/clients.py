"""What a client needs besides operations: to know the store, to keep handles, and to take turns."""

import asyncio
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorwell_core.errors import Conflict
from tensorwell_core.handle import Usage
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.names import check_name
from tensorwell_core.operations import queries
from tensorwell_service import schemas
from tensorwell_service.connection import connection_of
from tensorwell_service.context import Service, engine_of, in_thread, run, service_of
from tensorwell_service.routes.paths import Name, StrictRoute
from tensorwell_service.uploads import Body

router = APIRouter(tags=["store"], route_class=StrictRoute)

Ticket = Annotated[str, Field(min_length=1, max_length=256, pattern="^[ -~]+$")]
LeaseId = Annotated[str, Path(max_length=256, pattern="^[ -~]+$")]


class StoreInfo(BaseModel):
    id: str = Field(description="Also in the directory's `id` file: who sees both can map it.")
    directory: str
    read_only: bool = Field(description="Whether the caller's token is.")
    lease_seconds: float


class LeaseNews(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    hold: dict[Ticket, Annotated[int, Field(ge=0, le=MAX_INT64)]] = Field(
        {}, description="Storage ids, by ticket."
    )
    release: list[Ticket] = []
    answered: list[Ticket] = Field([], description="Idempotency keys that will not come again.")


@router.get("/v1/store")
async def describe_store(request: Request) -> StoreInfo:
    service = service_of(request)
    return StoreInfo(
        id=service.site.id,
        directory=service.site.directory.path,
        read_only=engine_of(request).read_only,
        lease_seconds=service.settings.lease_seconds,
    )


@router.get("/v1/usage")
async def usage(request: Request) -> Usage:
    """Bytes, counted in whole pages."""
    return await run(request, queries.Measure)


@router.put(
    "/v1/leases/{lease}",
    status_code=204,
    openapi_extra=schemas.json_body(LeaseNews.model_json_schema()),
)
async def renew_lease(request: Request, lease: LeaseId) -> None:
    """Start or renew a lease, which keeps storages alive for a client that cannot map them."""
    body = Body(request)
    await body.feed(
        lambda: apply_news(
            service_of(request), lease, LeaseNews.model_validate(body.json()), renew=True
        )
    )


@router.delete("/v1/leases/{lease}", status_code=204)
async def end_lease(request: Request, lease: LeaseId) -> None:
    await in_thread(request, service_of(request).site.leases.end, lease)


@router.post("/v1/claims/{name:name}", response_class=Response)
async def claim(request: Request, name: Name) -> Response:
    """Be the one client that loads this group, until the connection closes; 409 if another is.

    The response's body never ends by itself.
    """
    return _Claim(request, check_name(name))


def apply_news(service: Service, lease: str, news: LeaseNews, *, renew: bool = False) -> None:
    if renew or news.hold or news.release:
        service.site.leases.update(lease, service.settings.lease_seconds, news.hold, news.release)
    if news.answered:
        service.site.receipts.discard(news.answered)


class _Claim(Response):
    def __init__(self, request: Request, name: str) -> None:
        super().__init__()
        self._request, self._name = request, name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            claim = engine_of(self._request).claim(self._name)
            if not await in_thread(self._request, held.enter_context, claim):
                raise Conflict(f"another client has claimed {self._name!r}")
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await asyncio.shield(connection_of(scope).ending)
        await send({"type": "http.response.body"})
