"""The OpenAPI document's descriptions of bodies. Those of operations come from their fields."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tensorwell import protocol
from tensorwell_core.handle import Role, State
from tensorwell_core.operations import Operation
from tensorwell_core.rules.resizing import Dynamism
from tensorwell_service.openapi import json_schemas

BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_DATA = {**BINARY, "application/json": {}}
DOWNLOAD: dict[int | str, dict[str, Any]] = {
    200: {"description": "One version.", "content": _DATA},
    206: {"description": "The Range that was asked for.", "content": _DATA},
    304: {"description": "It still has the version in If-None-Match."},
}


class Storage(BaseModel):
    """What a client needs to address a storage."""

    id: int = Field(description="Unique in this store.")
    start: int = Field(description="Where in its file the tensor's part begins, in bytes.")
    allocated: bool = Field(description="False while the allocation is deferred.")
    frozen: bool = Field(description="Whether it never changes, as a group's does not.")
    written: int = Field(description="The version of the last write in place.")


class Metadata(BaseModel):
    """A tensor. Strides and the offset count elements."""

    name: str | None = Field(description="Null for a temporary in a batch.", examples=["x"])
    shape: list[int] = Field(examples=[[2, 3]])
    strides: list[int] = Field(examples=[[3, 1]])
    offset: int
    dtype: str = Field(examples=["float32"])
    itemsize: int = Field(examples=[4])
    nbytes: int = Field(description="The bytes of its elements.", examples=[24])
    state: State = Field(description="Whether it has elements, and memory.", examples=["allocated"])
    version: int = Field(examples=[3])
    device: Literal["shm", "meta", "disk"]
    dynamism: Dynamism
    capacity: int = Field(description="The bytes of its storage.", examples=[24])
    seed: int | None = Field(description="Of the storage's last random fill.")
    expires: float | None = Field(description="In seconds since the epoch.")
    file: str | None = Field(description="In the disk directory, on the disk device.")
    role: Role = Field(description="What the name stands for.")
    bound: int = Field(description="The version at which it got its name.")
    attrs: dict[str, Any] | None = Field(description="What its maker has noted about it.")
    spec: str | None = Field(description="Of a table: its fields and rows, as JSON.")
    storage: Storage = Field(description="What clients need to address it.")


class Member(BaseModel):
    """A tensor of a group, row-major."""

    dtype: str = Field(examples=["float32"])
    itemsize: int = Field(examples=[4])
    shape: list[int] = Field(examples=[[2, 3]])
    start: int = Field(description="In bytes. Tied members have the same.")


class Group(Metadata):
    """A group, described as the bytes of its storage."""

    key: str | None
    by_once: bool = Field(description="Whether `once` or `share_module` made it.")
    keep: int = Field(description="How many versions its name keeps.", examples=[1])
    members: dict[str, Member]


class Listing(BaseModel):
    """One page."""

    items: list[Metadata]
    cursor: str | None = Field(description="Pass it on for the next page, unless it is null.")


class Parameters(BaseModel):
    """A query string, in which an unknown name is an error."""

    model_config = ConfigDict(extra="forbid")


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem document (RFC 9457).",
        "content": {protocol.PROBLEM_JSON: {"schema": json_schemas.ref("Problem")}},
    }
}


def of_operation(operation: type[Operation[Any]], without: str = "") -> dict[str, Any]:
    kinds = operation.kinds.items()
    properties = {name: json_schemas.of_kind(kind) for name, kind in kinds if name != without}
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
    """With no `type`, as OpenAPI 3.1 has it for raw bytes: generators would ask for a string."""
    schema = {"format": "binary", "contentMediaType": "application/octet-stream"}
    content = {"application/octet-stream": {"schema": schema}}
    return {"requestBody": {"description": description, "content": content}}
