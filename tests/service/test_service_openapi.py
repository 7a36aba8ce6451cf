"""The OpenAPI document is whole. tests/rest checks that the service keeps to it.

A field gets its description from a docstring under it, or from `openapi/glossary.py`.
"""

import re

import pytest

from tensorwell_core.dtypes import BUILT_IN
from tensorwell_core.operations import OPERATIONS
from tensorwell_core.table import consuming  # noqa: F401 (it adds the operations of tables)

TYPED = {"type", "$ref", "anyOf", "oneOf", "enum", "const"}


@pytest.fixture(scope="module")
def document(guarded):
    with guarded.http() as http:
        return http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def routes(document):
    every = [route for methods in document["paths"].values() for route in methods.values()]
    by_id = {route["operationId"]: route for route in every}
    assert len(by_id) == len(every)
    return by_id


def parts(value, place=""):
    """Every object in it, with its path."""
    if isinstance(value, dict):
        yield place, value
        if op := value.get("properties", {}).get("op"):
            place += f" ({op['const']})"
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key != "examples":
                yield from parts(inner, f"{place}/{key}")


def fields(document):
    """Each one's place, description and schema."""
    for place, part in parts(document):
        if "in" in part and "name" in part:
            yield f"{place}/{part['name']}", part.get("description"), part["schema"]
        for name, schema in part.get("properties", {}).items():
            yield f"{place}/{name}", schema.get("description"), schema


def test_every_field_has_a_description_and_a_type(document):
    found = list(fields(document))
    assert len(found) > 1000
    assert [place for place, description, _ in found if not description] == []
    assert [place for place, _, schema in found if not TYPED & schema.keys()] == []


def test_every_answer_has_a_type(document, routes):
    untyped = [
        (name, status)
        for name, route in routes.items()
        for status, answer in route["responses"].items()
        for content in answer.get("content", {}).values()
        if not TYPED & content.get("schema", {}).keys()
    ]
    assert untyped == []
    assert {} not in document["components"]["schemas"]["Result"]["anyOf"]


def test_every_reference_leads_somewhere(document):
    for _, part in parts(document):
        if "$ref" in part:
            _, _, section, name = part["$ref"].split("/")
            assert name in document["components"][section]


def test_ids_are_short_and_every_operation_is_a_step(document, routes):
    assert [name for name in routes if not re.fullmatch(r"[a-z]+(_[a-z]+){0,3}", name)] == []
    assert {"get_data", "create_tensor", "resize", "batch"} <= routes.keys()
    steps = {schema["const"] for place, _, schema in fields(document) if place.endswith("/op")}
    assert steps == OPERATIONS.keys()


def test_the_dtypes_are_listed_wherever_one_is_meant(document):
    listed = document["components"]["schemas"]["DType"]["anyOf"][0]["enum"]
    assert listed == [row.name for row in BUILT_IN]
    meant = [schema for place, _, schema in fields(document) if place.endswith("/dtype")]
    assert {schema.get("$ref") for schema in meant} == {"#/components/schemas/DType"}


def test_metadata_has_the_fields_that_are_sent(document, guarded, owner):
    owner.put_group("g", {"x": [1]})
    with guarded.http() as http:
        sent = {
            "Metadata": http.get("/v1/tensors/g/x").json(),
            "Group": http.get("/v1/groups/g?format=json").json(),
        }
    sent |= {"Storage": sent["Metadata"]["storage"], "Member": sent["Group"]["members"]["x"]}
    for name, answer in sent.items():
        assert answer.keys() <= document["components"]["schemas"][name]["properties"].keys(), name


@pytest.mark.parametrize(
    ("name", "method", "path", "body", "reads"),
    [
        ("zeros", "POST", "tensors:zeros", {"shape": [1]}, {"Idempotency-Key"}),
        ("fill", "POST", "tensors/x:fill", {"value": 1}, {"If-Match", "Idempotency-Key"}),
        ("get_data", "GET", "data/x", None, {"If-Match", "If-None-Match", "Range", "If-Range"}),
        ("batch", "POST", "batch", {"operations": []}, {"Tensorwell-Json-Length"}),
        ("delete_tensor", "DELETE", "tensors/x", None, {"If-Match", "Idempotency-Key"}),
    ],
)
def test_headers_are_declared(routes, guarded, owner, name, method, path, body, reads):
    owner.zeros(2, name="x")
    with guarded.http() as http:
        response = http.request(method, f"/v1/{path}", json=body)
    route = routes[name]
    assert reads <= {each.get("$ref", "").rpartition("/")[2] for each in route["parameters"]}
    declared = {each.lower() for each in route["responses"][str(response.status_code)]["headers"]}
    common = {"content-type", "content-length", "date", "server", "cache-control", "accept-ranges"}
    assert set(response.headers) - common == declared
