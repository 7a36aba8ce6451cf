"""Letting viewers on the operator's listed origins read the Zarr routes, and nothing else."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

_PATHS = ("/zarr/", "/zarr-at/")


def open_to(origins: list[str], app: ASGIApp) -> ASGIApp:
    """It goes around the check for a token, since a browser sends none with its preflight."""
    with_cors = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "HEAD"),
        allow_headers=("authorization", "range"),
        allow_private_network=True,
    )

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(_PATHS):
            scope["state"]["from_listed_origin"] = Headers(scope=scope).get("origin") in origins
            await with_cors(scope, receive, send)
        else:
            await app(scope, receive, send)

    return route
