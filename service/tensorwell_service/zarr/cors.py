"""Letting viewers on the operator's listed origins read the Zarr routes, and nothing else."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tensorwell_service.heads import Head

_PATHS = ("/zarr/", "/zarr-at/")


class Viewers:
    def __init__(self, origins: list[str]) -> None:
        self._origins = origins

    def include(self, head: Head) -> bool:
        return head.path.startswith(_PATHS) and head.get("origin") in self._origins

    def open(self, head: Head, response: ASGIApp) -> ASGIApp:
        """A preflight gets its own answer instead, also of a refusal: it never has a token."""
        if not head.path.startswith(_PATHS):
            return response
        return CORSMiddleware(
            response,
            allow_origins=self._origins,
            allow_methods=("GET", "HEAD"),
            allow_headers=("authorization", "range"),
            allow_private_network=True,
        )
