"""Who may take how much memory, and who has it."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Holder, Limit, Usage
from tensorwell_core.operations import accounting, queries, tree
from tensorwell_core.wire import Decoder
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of, in_thread, run
from tensorwell_service.exchange import Request
from tensorwell_service.responses import json_reply
from tensorwell_service.routes.conventions import StrictRoute
from tensorwell_service.uploads import Body

router = APIRouter(tags=["store"], route_class=StrictRoute)


class PrefixQuery(schemas.Parameters):
    prefix: str = ""


class HoldersQuery(schemas.Parameters):
    name: str | None = Field(None, description="Only those that keep what has this name.")


class LimitListing(BaseModel):
    """The limits that concern the caller."""

    items: list[Limit] = Field(description="In the order of their prefixes.")


class HolderListing(BaseModel):
    """Who keeps memory, as far as the service sees."""

    items: list[Holder] = Field(description="Those that keep the most without a name come first.")


class Evicted(BaseModel):
    """What setting a limit did."""

    evicted: int = Field(description="How many names it deleted, to fit.")


@router.get("/v1/usage")
def usage(request: Request, query: Annotated[PrefixQuery, Query()]) -> Usage:
    """Of the store, or of the names that start with a prefix. Bytes, counted in whole pages."""
    return run(request, queries.Measure, prefix=query.prefix)


@router.get("/v1/du", response_model=tree.Tree)
def survey(request: Request, query: Annotated[PrefixQuery, Query()]) -> Response:
    """What the names and the prefixes one step below a prefix take."""
    found = run(request, tree.Survey, prefix=query.prefix)
    return in_thread(request, lambda: json_reply(found))


@router.get("/v1/holders")
def list_holders(request: Request, query: Annotated[HoldersQuery, Query()]) -> HolderListing:
    """The processes and leases that keep memory."""
    return HolderListing(items=run(request, accounting.ListHolders, name=query.name))


@router.get("/v1/limits")
def list_limits(request: Request) -> LimitListing:
    """The limits on prefixes, and their use."""
    return LimitListing(items=run(request, accounting.ListLimits))


@router.put(
    "/v1/limits",
    response_model=Evicted,
    openapi_extra=schemas.json_body(schemas.of_operation(accounting.SetLimit)),
)
def set_limit(request: Request) -> Response:
    """Set or lift the limit on a prefix. Only the service's own token may."""
    body = Body(request)

    def apply() -> Response:
        arguments = body.json()
        operation = Decoder(engine_of(request).attach).operation(accounting.SetLimit, arguments)
        if "size" not in arguments:
            raise InvalidArgument("set_limit needs size, which is null to lift the limit")
        return json_reply({"evicted": apply_once(request, operation)})

    return body.feed(apply)
