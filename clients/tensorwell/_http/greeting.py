"""The first requests to a service: which token to use, and which store it has."""

import os
from contextlib import suppress

from tensorwell import protocol
from tensorwell._http.address import Address
from tensorwell._http.connection import Connection
from tensorwell._http.sockets import TransportError
from tensorwell_core.documents import Document
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.store import directory

# Enough to reach another worker if one dies, yet a wrong address fails at once.
_GREETING_SECONDS = 0.1


def greet(connection: Connection, token: str | None) -> Document:
    """Give the connection its token and its store. Returns what GET /v1/store says."""
    if token := token or os.environ.get("TENSORWELL_TOKEN") or _owners_token(connection):
        connection.token = protocol.check_token(token)
    hello = _ask(connection, "/v1/store", "lease_seconds")
    connection.store_id = hello["id"]
    return hello


def _ask(connection: Connection, path: str, field: str) -> Document:
    try:
        answer = connection.json("GET", path, seconds=_GREETING_SECONDS)
    except Unavailable as error:
        if type(error.__cause__) is TransportError and connection.url.startswith("http:"):
            raise Unavailable(f"{error} (if it speaks TLS, use https://)") from error
        raise
    if not isinstance(answer, dict) or field not in answer:
        raise Unavailable(f"what answers at {connection.url} is not Tensorwell")
    return answer


def _owners_token(connection: Connection) -> str | None:
    """The token in our own store's directory, which goes only to the service of that store.

    Anyone can learn the store's id and repeat it, so the address must be trusted as well.
    """
    if not _is_trusted(connection.address):
        return None
    path = directory.locate()
    token, store_id = directory.read_note(path, "token"), directory.read_note(path, "id")
    return token if token and _ask(connection, "/healthz", "store")["store"] == store_id else None


def _is_trusted(address: Address) -> bool:
    with suppress(InvalidArgument):
        return address.is_local or address == Address.parse(os.environ.get("TENSORWELL_URL", ""))
    return False
