"""Making, listing and revoking the tokens of prefixes. Only the service's own token may."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument
from tensorwell_service import schemas
from tensorwell_service.context import check_owner, in_thread
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import StrictRoute
from tensorwell_service.tokens import Grant, Tokens
from tensorwell_service.uploads import Body

router = APIRouter(tags=["tokens"], route_class=StrictRoute)

_PREFIX = Field(description="It reaches the names that start with this.", examples=["team/"])
_READ_ONLY = "Whether it may only read."


class TokenRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"prefix": "team/"}]}
    )

    prefix: str = _PREFIX
    read_only: bool = Field(False, description=_READ_ONLY)
    ttl: float | None = Field(None, description="Seconds until it expires.")


class TokenInfo(BaseModel):
    """A token of a prefix, without the token itself."""

    id: str = Field(description="Names it in a listing, and to revoke it.")
    prefix: str = _PREFIX
    read_only: bool = Field(description=_READ_ONLY)
    created: float = Field(description="In seconds since the epoch.")
    expires: float | None = Field(description="In seconds since the epoch, or null for never.")


class NewToken(TokenInfo):
    """A token that was just made."""

    token: str = Field(description="It is shown only now: the store keeps just its hash.")


class TokenListing(BaseModel):
    """The tokens in force."""

    items: list[TokenInfo] = Field(description="In the order of their prefixes.")


class TokenHashes(BaseModel):
    """Tokens as a backup keeps them."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"hashes": {}}]})

    hashes: dict[str, TokenInfo] = Field(description="By each token's SHA-256, in hex.")


_HASHES = TokenHashes.model_json_schema(ref_template="#/components/schemas/{model}")
del _HASHES["$defs"]


@router.post(
    "/v1/tokens", status_code=201, openapi_extra=schemas.json_body(TokenRequest.model_json_schema())
)
def create_token(request: Request) -> NewToken:
    """Make a token that reaches only the names under a prefix."""
    tokens, body = _tokens(request), Body(request)
    if not request.service.settings.auth:
        raise InvalidArgument("with --no-auth anyone reaches all names, whatever token they have")

    def create() -> NewToken:
        asked = TokenRequest.model_validate(body.json())
        grant, token = tokens.create(asked.prefix, asked.read_only, asked.ttl)
        return NewToken(token=token, **msgspec.structs.asdict(grant))

    return body.feed(lambda: fibers.off_loop(create))


@router.get("/v1/tokens")
def list_tokens(request: Request) -> TokenListing:
    """The tokens of prefixes that are in force."""
    grants = in_thread(request, _tokens(request).in_force)
    return TokenListing(items=[TokenInfo(**msgspec.structs.asdict(grant)) for grant in grants])


@router.delete("/v1/tokens/{name}", status_code=204)
def revoke_token(
    request: Request, name: Annotated[str, Path(description="The token's id.")]
) -> None:
    """End a token at once, in every worker."""
    in_thread(request, _tokens(request).revoke, name)


@router.get("/v1/tokens:hashes")
def get_token_hashes(request: Request) -> TokenHashes:
    """The tokens in force with their hashes, for a backup."""
    grants = in_thread(request, _tokens(request).hashes)
    return TokenHashes(hashes=msgspec.to_builtins(grants))


@router.post("/v1/tokens:hashes", status_code=204, openapi_extra=schemas.json_body(_HASHES))
def add_token_hashes(request: Request) -> None:
    """Put the tokens of a backup in force, beside those that are."""
    tokens, body = _tokens(request), Body(request)

    def add() -> None:
        given = TokenHashes.model_validate(body.json()).hashes
        tokens.add_hashes({digest: Grant(**dict(info)) for digest, info in given.items()})

    body.feed(lambda: fibers.off_loop(add))


def _tokens(request: Request) -> Tokens:
    check_owner(request, "manage tokens")
    return request.service.tokens
