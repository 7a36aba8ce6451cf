"""For probes and for Prometheus. They need no token."""

from functools import partial

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse, Response

from tensorwell_core import fibers
from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_core.handle import Usage
from tensorwell_core.store.local import LocalStore
from tensorwell_service.exchange import Request
from tensorwell_service.metrics.tables import TableTotals
from tensorwell_service.routes.conventions import Route

router = APIRouter(tags=["operations"], route_class=Route)

_OPEN: dict[str, list[str]] = {"security": []}


class Health(BaseModel):
    status: str = "ok"
    store: str = Field(description="The store's id, by which its owner's client finds the token.")


@router.get("/healthz", openapi_extra=_OPEN)
def healthz(request: Request) -> Health:
    """The process is serving."""
    return Health(store=request.service.store.id)


@router.get("/readyz", openapi_extra=_OPEN)
def readyz(request: Request) -> Health:
    """The store can be read; 503 if not. Neither a full store nor a lost etcd changes that."""
    store = request.service.store
    fibers.off_loop(partial(_check_readable, store))
    return Health(store=store.id)


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=_OPEN)
def metrics(request: Request) -> Response:
    """For Prometheus: the store, the requests of all workers, and a token's limits."""
    usage, tables = request.service.meter.usage(), request.service.table_meter.usage()
    return fibers.off_loop(partial(_scrape, request, usage, tables))


def _check_readable(store: LocalStore) -> None:
    if not store.exists:
        raise Unavailable("the store's directory was removed or replaced; restart the service")
    try:
        store.index.next_expiry()
    except TensorwellError as error:
        raise Unavailable("the store's index cannot be read; run `tensorwell check`") from error


def _scrape(request: Request, usage: Usage, tables: TableTotals) -> Response:
    from tensorwell_service.metrics.exposition import Scrape  # it would slow every start

    cluster, totals = request.service.cluster, request.service.tally.totals()
    limits = []
    if rights := request.rights:
        limits = [
            one for one in request.service.store.limits() if one.prefix.startswith(rights.prefix)
        ]
    scrape = Scrape(usage, limits, tables, totals, cluster.status() if cluster else None)
    body, content_type = scrape.encode(request.head.listed("accept"))
    return Response(body, media_type=content_type)
