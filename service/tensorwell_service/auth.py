"""Who is asking. It is decided before routing, and the engine holds each call to those rights."""

from hmac import compare_digest

from pydantic import SecretStr

from tensorwell import protocol
from tensorwell_core.errors import Unauthorized
from tensorwell_core.rights import ALL, Rights
from tensorwell_service import dashboard
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.exchange import Request
from tensorwell_service.heads import Head
from tensorwell_service.settings import Settings
from tensorwell_service.zarr.cors import Viewers

# Without a token, none of these shows a name, a prefix or data.
OPEN_PATHS = frozenset(("/healthz", "/readyz", "/metrics", "/openapi.json", *dashboard.FILES))

_READER = Rights(read_only=True)


class Guard:
    def __init__(self, settings: Settings, viewers: Viewers | None) -> None:
        self._needs_token = settings.auth
        self._token = _bytes(settings.token)
        self._read_token = _bytes(settings.read_token)
        self._viewers = viewers

    def admit(self, request: Request) -> None:
        """Note its rights, or raise if it may not go on."""
        path = request.head.path
        if path.startswith(PEER_PATH):  # nodes have their own token, which those routes check
            return
        if not self._needs_token:
            request.rights = ALL
            self._refuse_other_sites(request.head, request.channel.scheme)
        elif path in OPEN_PATHS:
            # A scraper may send a token that is meant for something else, so none is refused.
            if path == "/metrics" and (token := _bearer(request.head)):
                self._knows(request, token)
        elif not (token := _bearer(request.head)):
            raise Unauthorized(
                "a token is needed: send 'Authorization: Bearer TOKEN', which `tensorwell token` "
                "prints on the service's host"
            )
        elif not self._knows(request, token):
            raise Unauthorized("the token is wrong, has expired or was revoked")

    def _knows(self, request: Request, token: bytes) -> bool:
        if compare_digest(token, self._token):
            request.rights = ALL
        elif compare_digest(token, self._read_token):
            request.rights = _READER
        elif grant := request.service.tokens.find(token):
            request.rights, request.token = grant.rights, token
        return request.rights is not None

    def _refuse_other_sites(self, head: Head, scheme: str) -> None:
        """Otherwise any web page that a user of this host opens could use the store.

        A page may post to us from its own origin, or have its own name resolve to our address.
        """
        host = head.fields.get(b"host", b"localhost").decode("latin-1").lower()
        name, _, port = host.rpartition(":")
        if not protocol.is_loopback(name if port.isdecimal() else host):
            raise Unauthorized("without tokens, the Host must be localhost or a loopback address")
        if self._viewers and self._viewers.include(head):
            return
        origin = head.get("origin")
        is_foreign = origin and origin.lower() != f"{scheme}://{host}"
        # Links and images come with no Origin. A link may lead to the dashboard, though.
        is_linked = head.get("sec-fetch-site") not in (None, "none", "same-origin")
        if is_foreign or (is_linked and head.path not in OPEN_PATHS):
            raise Unauthorized("without tokens, requests from other sites are refused")


def _bearer(head: Head) -> bytes:
    scheme, _, token = head.fields.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _bytes(token: SecretStr | None) -> bytes:
    return token.get_secret_value().encode() if token else b""
