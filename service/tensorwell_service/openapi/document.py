"""Completing FastAPI's document, by rules that also cover the operations that are added later."""

import inspect
import json
from collections.abc import Iterable
from typing import Any, get_args, get_type_hints

from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.routing import BaseRoute

from tensorwell_core.operations import OPERATIONS
from tensorwell_service.openapi import docstrings, glossary, headers, json_schemas
from tensorwell_service.openapi.json_schemas import Schema, ref

_JSON = "application/json"
# What a download is with `format=json`.
_AS_JSON = {"get_data": ref("Elements"), "get_group": ref("Group")}


def complete(given: dict[str, Any], routes: Iterable[BaseRoute]) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(json.dumps(given))  # no part may be shared with another
    records: dict[str, type] = {}
    for route in routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            _collect(route.response_model, records)
            for method in map(str.lower, route.methods or ()):
                described = document["paths"][route.path_format][method]
                described["operationId"] = route.operation_id or route.name
                _type_answers(route.name, described, records)
                headers.declare(method, route.path_format, described)
                _describe_route(route.name, described)

    components = document["components"]
    schemas = components["schemas"] | json.loads(json.dumps(json_schemas.SHARED))
    schemas["Result"] = _any_result(records)
    while missing := sorted(records.keys() - schemas.keys()):
        schemas[missing[0]] = json_schemas.of_record(records[missing[0]], records)
    for name, schema in schemas.items():
        _describe(schema, name, records.get(name))
    components |= headers.COMPONENTS | {"schemas": schemas}
    # Tokens are checked before routing, so FastAPI does not know of them.
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    document["tags"] = [
        {"name": tag, "description": text} for tag, text in glossary.SECTIONS.items()
    ]
    return document


def _collect(hint: Any, records: dict[str, type]) -> None:
    """The classes that an answer is made of, whose fields may have docstrings."""
    parts = get_args(hint)
    if json_schemas.is_record(hint) or (inspect.isclass(hint) and issubclass(hint, BaseModel)):
        records[hint.__name__] = hint
        parts = tuple(get_type_hints(hint).values())
    for part in parts:
        _collect(part, records)


def _any_result(records: dict[str, type]) -> Schema:
    results = [json_schemas.of_result(operation, records) for operation in OPERATIONS.values()]
    distinct = {json.dumps(result): result for result in results}
    return {"description": "What one step gave.", "anyOf": list(distinct.values())}


def _type_answers(name: str, route: dict[str, Any], records: dict[str, type]) -> None:
    for status, answer in route["responses"].items():
        content = answer.get("content", {})
        if _JSON in content and not content[_JSON].get("schema"):
            if "206" in route["responses"]:
                schema = _AS_JSON.get(name)
            elif name in OPERATIONS:
                schema = json_schemas.of_result(OPERATIONS[name], records)
            else:
                schema = ref("Results") if name == "batch" else {}
            content[_JSON]["schema"] = schema
            if schema is None:
                del content[_JSON]
        if answer["description"] == "Successful Response":
            answer["description"] = {"201": "A new tensor.", "204": "Done."}.get(
                status, "The result."
            )


def _describe_route(name: str, route: dict[str, Any]) -> None:
    route.setdefault("description", f"{route['summary'].capitalize()}.")
    for parameter in route["parameters"]:
        if "name" in parameter:
            field, schema = parameter["name"], parameter["schema"]
            if meaning := parameter.get("description") or _meaning(name, field):
                parameter["description"] = meaning
            if field == "dtype":
                parameter["schema"] = _as_dtype(schema)
    for body in route.get("requestBody", {}).get("content", {}).values():
        _describe(body.get("schema"), name, OPERATIONS.get(name))


def _describe(schema: object, owner: str, source: type | None) -> None:
    """Give a description to each property in it that has none."""
    if isinstance(schema, list):
        for choice in schema:
            _describe(choice, owner, source)
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties", {})
    if op := properties.get("op", {}).get("const"):  # a step of a batch
        owner, source = op, OPERATIONS[op]
        schema["description"] = inspect.getdoc(source)
    written = docstrings.of_fields(source) if source else {}
    for field, described in properties.items():
        if meaning := written.get(field) or described.get("description") or _meaning(owner, field):
            described["description"] = meaning + _default(source, field)
        if field == "dtype":
            properties[field] = _as_dtype(described)
    inner = [schema.get(key) for key in ("items", "additionalProperties", "anyOf", "oneOf")]
    _describe(inner, owner, source)
    _describe(list(properties.values()), owner, None)


def _meaning(owner: str, field: str) -> str | None:
    return glossary.FIELDS.get(f"{owner}.{field}") or glossary.FIELDS.get(field)


def _default(source: type | None, field: str) -> str:
    """In words: generators take a field that has a `default` for one that must be sent."""
    value = getattr(source, field, None) if source in OPERATIONS.values() else None
    return f" By default {json.dumps(value)}." if isinstance(value, int | float) else ""


def _as_dtype(schema: Schema) -> Schema:
    return ref("DType") | {key: schema[key] for key in ("description", "examples") if key in schema}
