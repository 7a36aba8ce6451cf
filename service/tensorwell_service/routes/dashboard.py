"""The dashboard's files, and what it asks for. These routes are its own, and may change with it."""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import FileResponse, JSONResponse, Response

from tensorwell_core.errors import Timeout, Unavailable
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.names import check_name
from tensorwell_core.store.engine import Engine
from tensorwell_service import dashboard, schemas
from tensorwell_service.context import engine_of, in_thread
from tensorwell_service.dashboard import listing
from tensorwell_service.dashboard.preview import preview
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import Name, Route

router = APIRouter(include_in_schema=False, route_class=Route)

_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_NEVER_CACHED = {"cache-control": "no-store"}


class NamesQuery(schemas.Parameters):
    """With a search or a kind, a flat list of the whole store. Otherwise the prefix's children."""

    prefix: str = ""
    search: str = Field("", max_length=MAX_NAME_BYTES)
    kind: Literal["", "tensor", "group", "table"] = ""
    order: listing.Order = "size"
    page: int = Field(1, ge=1)
    limit: int = Field(50, ge=1, le=1000)


class PreviewQuery(schemas.Parameters):
    index: str = Field("", max_length=4096)
    exact: bool = False


@router.get("/v1/dashboard/overview")
def overview(request: Request) -> Response:
    engine, cluster = engine_of(request), request.service.cluster
    is_scoped = bool(engine.rights.prefix)
    usage = in_thread(request, engine.usage) if is_scoped else request.service.meter.usage()
    answer = {
        "prefix": engine.rights.prefix,
        "usage": asdict(usage),
        "cluster": cluster and asdict(cluster.status()),
    }
    return JSONResponse(answer, headers=_NEVER_CACHED)


@router.get("/v1/dashboard/names")
def names(request: Request, query: Annotated[NamesQuery, Query()]) -> Response:
    def page(engine: Engine) -> dict[str, Any]:
        if query.search or query.kind:
            found = listing.matches(engine, query.search, query.kind)
        else:
            found = listing.children(engine, query.prefix)
        shown = listing.page(engine, found, query.order, query.page, query.limit)
        return shown | {"counts": listing.counts(engine)}

    def with_the_cluster() -> dict[str, Any]:
        """Losing etcd must not hide the local names. The page says so beside the members."""
        engine, cluster = engine_of(request), request.service.cluster
        if cluster is None:
            return page(engine)
        if cluster.status().connected:
            with suppress(Unavailable, Timeout):
                return page(engine)
        return page(Engine(engine.store, rights=engine.rights))

    return JSONResponse(in_thread(request, with_the_cluster), headers=_NEVER_CACHED)


@router.get("/v1/dashboard/preview/{name:name}")
def look_inside(request: Request, name: Name, query: Annotated[PreviewQuery, Query()]) -> Response:
    engine = engine_of(request)
    answer = in_thread(request, preview, engine, check_name(name), **query.model_dump())
    return JSONResponse(answer, headers=_NEVER_CACHED)


def _file(request: Request) -> Response:
    return FileResponse(dashboard.FILES[request.head.path], headers=_PAGE_HEADERS)


for _path in dashboard.FILES:
    router.add_api_route(_path, _file)
