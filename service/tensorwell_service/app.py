"""The FastAPI application."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from tensorwell_service import problems, schemas
from tensorwell_service.dispatch import Dispatcher
from tensorwell_service.metrics.tally import Tally
from tensorwell_service.middleware import Reception
from tensorwell_service.openapi.document import complete
from tensorwell_service.routes import (
    accounting,
    batch,
    dashboard,
    data,
    drafts,
    groups,
    health,
    leases,
    names,
    nodes,
    operations,
    state,
    store,
    tables,
    tensors,
    tokens,
    zarr,
)
from tensorwell_service.settings import Settings

_DESCRIPTION = """
Tensors in shared memory, with PyTorch's semantics. Send `Authorization: Bearer TOKEN`. Errors are
problem documents. A write with an `Idempotency-Key` header is applied only once.
"""
_ROUTERS = (
    tensors,
    batch,
    data,
    health,
    groups,
    drafts,
    state,
    store,
    accounting,
    tables,
    names,
    leases,
    tokens,
    nodes,
    operations,
    dashboard,
    zarr,
)


class Api(FastAPI):
    """Made once, before the workers are forked. `Worker` serves it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            title="Tensorwell",
            version="1",
            description=_DESCRIPTION,
            docs_url=None,  # FastAPI's page would hand the token to a script from a CDN
            redoc_url=None,
            redirect_slashes=False,
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self.settings = settings
        self.tally = Tally()
        self.router.routes[:0] = [route for module in _ROUTERS for route in module.router.routes]
        for route in self.router.routes:
            if isinstance(route, APIRoute):
                route.responses = route.responses | schemas.PROBLEMS
        problems.install(self)

    def reception(self) -> Reception:
        """For each worker. It goes around FastAPI, where it also sees a 500."""
        return Reception(Dispatcher(self, self.routes), self.settings, self.tally.take_sheet())

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = complete(super().openapi(), self.routes)
        return self.openapi_schema
