"""Who may ask what. It runs before routing, so no route can forget it."""

from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwell import protocol
from tensorwell_core.errors import Unauthorized
from tensorwell_service import problems
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.settings import Settings

# None of these shows a tensor's name or data.
OPEN_PATHS = frozenset(("/", "/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"))


class Authentication:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._required = settings.auth
        self._token = _bytes(settings.token)
        self._read_token = _bytes(settings.read_token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] not in OPEN_PATHS
        if is_guarded and not scope["path"].startswith(PEER_PATH):  # nodes have their own token
            try:
                scope["state"]["read_only"] = self._is_read_only(dict(scope["headers"]))
            except Unauthorized as error:
                await problems.respond(protocol.to_problem(error))(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _is_read_only(self, headers: dict[bytes, bytes]) -> bool:
        if not self._required:
            # Otherwise any web page that a user on this host opens could write to the store.
            if headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
                raise Unauthorized("without tokens, requests from other sites are refused")
            return False
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token = token.strip()
        if scheme.lower() != b"bearer" or not token:
            raise Unauthorized(
                "a token is needed: send 'Authorization: Bearer TOKEN', which `tensorwell token` "
                "prints on the service's host"
            )
        if compare_digest(token, self._token):
            return False
        if compare_digest(token, self._read_token):
            return True
        raise Unauthorized("the token is wrong")


def _bytes(token: SecretStr | None) -> bytes:
    return token.get_secret_value().encode() if token else b""
