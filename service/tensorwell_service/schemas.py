"""The OpenAPI document's descriptions of bodies. Those of operations come from their fields."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tensorwell import protocol
from tensorwell_core.handle import Role, State
from tensorwell_core.operations import Operation
from tensorwell_core.rules.resizing import Dynamism

BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_DATA = {**BINARY, "application/json": {}}
DOWNLOAD: dict[int | str, dict[str, Any]] = {
    200: {"description": "One version.", "content": _DATA},
    206: {"description": "The Range that was asked for.", "content": _DATA},
    304: {"description": "It still has the version in If-None-Match."},
}


class Metadata(BaseModel):
    """A tensor. Strides and the offset count elements."""

    name: str | None = Field(examples=["x"])
    shape: list[int] = Field(examples=[[2, 3]])
    strides: list[int] = Field(examples=[[3, 1]])
    offset: int
    dtype: str = Field(examples=["float32"])
    itemsize: int = Field(examples=[4])
    nbytes: int = Field(examples=[24])
    state: State = Field(examples=["allocated"])
    version: int = Field(examples=[3])
    device: Literal["shm", "meta", "disk"]
    dynamism: Dynamism
    capacity: int = Field(description="The bytes of its storage.", examples=[24])
    seed: int | None = Field(description="Of the storage's last random fill.")
    expires: float | None = Field(description="In seconds since the epoch.")
    file: str | None = Field(description="In the disk directory, on the disk device.")
    role: Role
    bound: int = Field(description="The version at which it got its name.")
    storage: dict[str, int | bool] = Field(description="What clients need to address it.")


class Member(BaseModel):
    dtype: str = Field(examples=["float32"])
    itemsize: int = Field(examples=[4])
    shape: list[int] = Field(examples=[[2, 3]])
    start: int = Field(description="In bytes. Tied members have the same.")


class Group(Metadata):
    """A group, described as the bytes of its storage."""

    key: str | None
    members: dict[str, Member]


class Listing(BaseModel):
    items: list[Metadata]
    cursor: str | None = Field(description="Pass it on for the next page, unless it is null.")


class Parameters(BaseModel):
    """A query string, in which an unknown name is an error."""

    model_config = ConfigDict(extra="forbid")


_PROBLEM = {
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "type": {
            "type": "string",
            "enum": [protocol.problem_type(kind) for kind in protocol.STATUSES],
        },
        "title": {"type": "string"},
        "status": {"type": "integer"},
        "detail": {"type": "string"},
        "requested": {"type": ["integer", "null"], "description": "Bytes, with status 507."},
        "free": {"type": ["integer", "null"], "description": "Bytes, with status 507."},
    },
}
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem document (RFC 9457).",
        "content": {protocol.PROBLEM_JSON: {"schema": _PROBLEM}},
    }
}


def of_operation(operation: type[Operation[Any]], without: str = "") -> dict[str, Any]:
    properties = {name: kind.schema for name, kind in operation.kinds.items() if name != without}
    required = [name for name in operation.required if name != without]
    example = {name: properties[name]["examples"][0] for name in required}
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
        "examples": [example | operation.example],
    }


def json_body(schema: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": bool(schema.get("required")), "content": content}}


def binary_body(description: str) -> dict[str, Any]:
    return {"requestBody": {"description": description, "content": BINARY}}
