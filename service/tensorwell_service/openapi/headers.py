"""The headers that routes read and write, and the rules for which route has which."""

from typing import Any

from tensorwell_core.operations import OPERATIONS
from tensorwell_service.openapi.json_schemas import Schema, ref

_TEXT = {"type": "string"}
_TAG = {"type": "string", "pattern": '^"?[0-9]+"?$', "examples": ['"7"']}
_BYTES = {"type": "integer", "minimum": 0}
_JSON_LENGTH = "The body is this many bytes of JSON, and then the arrays that it describes."

_OF_REQUESTS: dict[str, tuple[str, Schema]] = {
    "If-Match": (
        "Act only at a listed version, or with `*` if the name exists; otherwise 412.",
        _TEXT,
    ),
    "If-None-Match": (
        "A write with `*` acts only if the name is free. A download of this version gets 304.",
        _TEXT,
    ),
    "Range": ("One range of the body's bytes.", _TEXT | {"examples": ["bytes=0-1023"]}),
    "If-Range": ("Send the range only at this version, and otherwise everything.", _TAG),
    "Idempotency-Key": (
        "A write that is repeated with the same key is applied once. Draw a new one for each.",
        _TEXT | {"minLength": 1, "maxLength": 200},
    ),
    "Tensorwell-Json-Length": (_JSON_LENGTH, _BYTES),
    "Tensorwell-Store": ("The store's id. If the service now has another, it answers 503.", _TEXT),
    "X-Request-Id": ("An id for the log. By default the service makes one.", _TEXT),
}
_OF_ANSWERS: dict[str, tuple[str, Schema]] = {
    "ETag": ("The version, in quotes.", _TEXT),
    "Location": ("Where the new tensor's metadata are, relative to this request's URL.", _TEXT),
    "Content-Range": ("Which bytes these are, and how many there are in all.", _TEXT),
    "Tensorwell-Shape": ("The sizes of the result, with commas between.", _TEXT),
    "Tensorwell-Dtype": ("The type of the result's elements.", ref("DType")),
    "Tensorwell-Json-Length": (_JSON_LENGTH, _BYTES),
    "Retry-After": ("With 503, the seconds after which to ask again.", _BYTES),
    "X-Request-Id": ("The request's id in the log.", _TEXT),
}

COMPONENTS = {
    "parameters": {
        name: {"name": name, "in": "header", "description": description, "schema": schema}
        for name, (description, schema) in _OF_REQUESTS.items()
    },
    "headers": {
        name: {"description": description, "schema": schema}
        for name, (description, schema) in _OF_ANSWERS.items()
    },
}

_WITHOUT_RECEIPTS = ("/v1/leases/", "/v1/claims/", "/v1/check", "/v1/tokens")
_OF_ONE_NAME = ("/v1/data/{name}", "/v1/groups/{name}", "/v1/tensors/{name}")
_VERSIONED = (ref("Metadata"), ref("Group"))


def declare(method: str, path: str, route: dict[str, Any]) -> None:
    asked = [{"$ref": f"#/components/parameters/{name}"} for name in _read(method, path, route)]
    route["parameters"] = [*route.get("parameters", ()), *asked]
    for status, answer in route["responses"].items():
        names = _written(path, route, status)
        answer["headers"] = {name: {"$ref": f"#/components/headers/{name}"} for name in names}


def _read(method: str, path: str, route: dict[str, Any]) -> list[str]:
    if not path.startswith("/v1/"):
        return ["X-Request-Id"]
    names = []
    if _is_download(route):
        names += ["If-Match", "If-None-Match", "Range", "If-Range"]
    elif method != "get" and not path.startswith(_WITHOUT_RECEIPTS):
        operation = OPERATIONS.get(route["operationId"])
        if path in _OF_ONE_NAME or (operation and "if_version" in operation.kinds):
            names.append("If-Match")
        if method == "put" or route["operationId"] == "put":
            names.append("If-None-Match")
        names.append("Idempotency-Key")
    if path == "/v1/batch":
        names.append("Tensorwell-Json-Length")
    return [*names, "Tensorwell-Store", "X-Request-Id"]


def _written(path: str, route: dict[str, Any], status: str) -> list[str]:
    if status == "default":
        return ["Retry-After", "X-Request-Id"]
    content = route["responses"][status].get("content", {})
    has = {
        "ETag": _is_download(route)
        or content.get("application/json", {}).get("schema") in _VERSIONED,
        "Location": status == "201",
        "Content-Range": status == "206",
        "Tensorwell-Shape": _is_download(route) and not path.startswith("/v1/groups"),
        "Tensorwell-Dtype": _is_download(route) and not path.startswith("/v1/groups"),
        "Tensorwell-Json-Length": path == "/v1/batch",
        "X-Request-Id": True,
    }
    return [name for name, is_sent in has.items() if is_sent]


def _is_download(route: dict[str, Any]) -> bool:
    return "206" in route["responses"]
