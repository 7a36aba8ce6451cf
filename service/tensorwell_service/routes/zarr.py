"""Zarr's keys as paths. Its own specification describes them, so OpenAPI's document does not."""

import re

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from tensorwell import protocol
from tensorwell_core import arrays
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_service import problems
from tensorwell_service.context import engine_of, in_thread
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import StrictRoute
from tensorwell_service.zarr.hierarchy import Gone, Hierarchy

router = APIRouter(include_in_schema=False, route_class=StrictRoute)

_VERSIONED = re.compile(r"([0-9]{1,19})/(.*)", re.DOTALL)
_METADATA = re.compile(r"(?:(.+)/)?zarr\.json", re.DOTALL)
_CHUNK = re.compile(r"(.+)/c((?:/[0-9]{1,18})*)", re.DOTALL)
_NEVER_CACHED = {"cache-control": "no-store"}


@router.get("/zarr/{name:name}")
def live(request: Request, name: str) -> Response:
    return in_thread(request, _value, Hierarchy(engine_of(request), None), name)


@router.get("/zarr-at/{name:name}")
def at_version(request: Request, name: str) -> Response:
    if not (match := _VERSIONED.fullmatch(name)):
        raise InvalidArgument("the address of one version is /zarr-at/VERSION/NAME")
    return in_thread(request, _value, Hierarchy(engine_of(request), int(match[1])), match[2])


def _value(hierarchy: Hierarchy, key: str) -> Response:
    try:
        if match := _METADATA.fullmatch(key):
            return JSONResponse(hierarchy.describe(match[1] or ""), headers=_NEVER_CACHED)
        if match := _CHUNK.fullmatch(key):
            position = tuple(map(int, match[2].split("/")[1:]))
            chunk = arrays.as_bytes(hierarchy.chunk(match[1], position))
            return Response(chunk.data, 200, _NEVER_CACHED, "application/octet-stream")
    except Gone as error:
        problem = protocol.to_problem(NotFound(str(error))) | {"status": 410}
        return problems.respond(problem, _NEVER_CACHED)
    raise NotFound(f"{quote(key)} is not a key of Zarr v3: give this address to a Zarr client")
