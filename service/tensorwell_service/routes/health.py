"""For probes and for Prometheus. They need no token."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_core.handle import Usage
from tensorwell_core.store.local import LocalStore
from tensorwell_service.context import service_of
from tensorwell_service.metrics.meter import meter_of
from tensorwell_service.metrics.tables import TableTotals

router = APIRouter(tags=["operations"])

_OPEN: dict[str, list[str]] = {"security": []}


class Health(BaseModel):
    status: str = "ok"
    store: str = Field(description="The store's id, by which its owner's client finds the token.")


@router.get("/healthz", openapi_extra=_OPEN)
async def healthz(request: Request) -> Health:
    """The process is serving."""
    return Health(store=service_of(request).store.id)


@router.get("/readyz", openapi_extra=_OPEN)
async def readyz(request: Request) -> Health:
    """The store can be read; 503 if not. Neither a full store nor a lost etcd changes that."""
    store = service_of(request).store
    await asyncio.to_thread(_check_readable, store)
    return Health(store=store.id)


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=_OPEN)
async def metrics(request: Request) -> Response:
    """For Prometheus: the store, the requests of all workers, and a token's limits."""
    usage, tables = await meter_of(request).usage(), await request.scope["state"]["tables"].usage()
    return await asyncio.to_thread(_scrape, request, usage, tables)


def _check_readable(store: LocalStore) -> None:
    if not store.exists:
        raise Unavailable("the store's directory was removed or replaced; restart the service")
    try:
        store.index.next_expiry()
    except TensorwellError as error:
        raise Unavailable("the store's index cannot be read; run `tensorwell check`") from error


def _scrape(request: Request, usage: Usage, tables: TableTotals) -> Response:
    from tensorwell_service.metrics.exposition import Scrape  # it would slow every start

    cluster, totals = service_of(request).cluster, request.app.tally.totals()
    rights = request.scope["state"].get("rights")
    limits = service_of(request).store.limits() if rights else []
    limits = [limit for limit in limits if limit.prefix.startswith(rights.prefix)]
    scrape = Scrape(usage, limits, tables, totals, cluster.status() if cluster else None)
    body, content_type = scrape.encode(request.headers.get("accept", ""))
    return Response(body, media_type=content_type)
