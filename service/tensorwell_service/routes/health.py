"""For probes. They need no token."""

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request

from tensorwell_service.context import service_of

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: str = "ok"
    store: str = Field(description="The store's id, by which its owner's client finds the token.")


@router.get("/healthz", openapi_extra={"security": []})
async def healthz(request: Request) -> Health:
    """The process is serving."""
    return Health(store=service_of(request).site.id)
