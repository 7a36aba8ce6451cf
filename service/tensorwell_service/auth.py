"""Who is asking. It is decided before routing, and the engine holds each call to those rights."""

from collections.abc import Mapping
from hmac import compare_digest

from pydantic import SecretStr
from starlette.responses import Response
from starlette.types import Scope

from tensorwell import protocol
from tensorwell_core.errors import Unauthorized
from tensorwell_core.rights import ALL, Rights
from tensorwell_service import dashboard, problems
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.settings import Settings

# Without a token, none of these shows a name, a prefix or data.
OPEN_PATHS = frozenset(("/healthz", "/readyz", "/metrics", "/openapi.json", *dashboard.FILES))

Headers = Mapping[bytes, bytes]

_READER = Rights(read_only=True)


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._needs_token = settings.auth
        self._token = _bytes(settings.token)
        self._read_token = _bytes(settings.read_token)

    def refusal(self, scope: Scope, headers: Headers) -> Response | None:
        """The answer to a request that may not go on. One that may gets its rights noted."""
        path = scope["path"]
        if path.startswith(PEER_PATH):  # nodes have their own token, which those routes check
            return None
        if not self._needs_token:
            scope["state"]["rights"] = ALL
            return _refusal_of_other_sites(scope, headers)
        if path in OPEN_PATHS:
            # A scraper may send a token that is meant for something else, so none is refused.
            if path == "/metrics" and (token := _bearer(headers)):
                self._admits(scope, token)
            return None
        if not (token := _bearer(headers)):
            return _refuse(
                401,
                "a token is needed: send 'Authorization: Bearer TOKEN', which `tensorwell token` "
                "prints on the service's host",
            )
        if not self._admits(scope, token):
            return _refuse(401, "the token is wrong, has expired or was revoked")
        return None

    def _admits(self, scope: Scope, token: bytes) -> bool:
        state = scope["state"]
        if compare_digest(token, self._token):
            state["rights"] = ALL
        elif compare_digest(token, self._read_token):
            state["rights"] = _READER
        elif grant := state["service"].tokens.find(token):
            state["rights"], state["token"] = grant.rights, token
        return "rights" in state


def _bearer(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _refusal_of_other_sites(scope: Scope, headers: Headers) -> Response | None:
    """Otherwise any web page that a user of this host opens could use the store.

    A page may post to us from its own origin, or have its own name resolve to our address.
    """
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    name, _, port = host.rpartition(":")
    if not protocol.is_loopback(name if port.isdecimal() else host):
        return _refuse(403, "without tokens, the Host must be localhost or a loopback address")
    if scope["state"].get("from_listed_origin"):
        return None
    origin = headers.get(b"origin")
    is_foreign = origin and origin.decode("latin-1").lower() != f"{scope['scheme']}://{host}"
    # Links and images come with no Origin. A link may lead to the dashboard, though.
    is_linked = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if is_foreign or (is_linked and scope["path"] not in OPEN_PATHS):
        return _refuse(403, "without tokens, requests from other sites are refused")
    return None


def _refuse(status: int, detail: str) -> Response:
    return problems.respond(protocol.to_problem(Unauthorized(detail)) | {"status": status})


def _bytes(token: SecretStr | None) -> bytes:
    return token.get_secret_value().encode() if token else b""
