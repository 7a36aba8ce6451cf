"""The cluster's members."""

from fastapi import APIRouter

router = APIRouter(tags=["cluster"])
