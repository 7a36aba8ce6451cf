"""The dashboard's files, and what it asks for. These routes are its own, and may change with it."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response

from tensorwell_core.binding import Kind
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.names import check_name
from tensorwell_service import dashboard, schemas
from tensorwell_service.context import engine_of, in_thread, service_of
from tensorwell_service.dashboard import listing, sampling
from tensorwell_service.metrics.meter import meter_of
from tensorwell_service.routes.paths import Name

router = APIRouter(include_in_schema=False)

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
    search: str = Field("", max_length=MAX_NAME_BYTES)
    kind: Kind = "tensor"
    cursor: str = ""
    limit: int = Field(50, ge=1, le=1000)


class PreviewQuery(schemas.Parameters):
    index: str = Field("", max_length=4096)


@router.get("/v1/dashboard/overview")
async def overview(request: Request) -> Response:
    cluster = service_of(request).cluster
    answer = {
        "usage": asdict(await meter_of(request).usage()),
        "cluster": cluster and asdict(cluster.status()),
    }
    return JSONResponse(answer, headers=_NEVER_CACHED)


@router.get("/v1/dashboard/names")
async def names(request: Request, query: Annotated[NamesQuery, Query()]) -> Response:
    cluster, engine = service_of(request).cluster, engine_of(request)
    page = await in_thread(request, listing.page, engine, cluster, **query.model_dump())
    return JSONResponse(page, headers=_NEVER_CACHED)


@router.get("/v1/dashboard/preview/{name:name}")
async def preview(
    request: Request, name: Name, query: Annotated[PreviewQuery, Query()]
) -> Response:
    engine = engine_of(request)
    answer = await in_thread(request, sampling.preview, engine, check_name(name), query.index)
    return JSONResponse(answer, headers=_NEVER_CACHED)


async def _file(request: Request) -> Response:
    return FileResponse(dashboard.FILES[request.scope["path"]], headers=_PAGE_HEADERS)


for _path in dashboard.FILES:
    router.add_api_route(_path, _file)
