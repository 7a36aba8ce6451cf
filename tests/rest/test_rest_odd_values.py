"""Every argument of every operation, given odd JSON, on tensors that exist.

Generated from the schema, most requests stop at a name that is not there.
"""

import json
import random

import pytest
from bodies import GRID, ok, put

from harness import empty_out
from tensorwell_core.operations import OPERATIONS

NUMBERS = [0, 1, -1, 2, 3, 12, -(2**63), 2**63 - 1, 2**63, 2**64 - 1, 2**200, 1 << 40]
NUMBERS += [
    0.5,
    -0.0,
    1e308,
    -1e308,
    5e-324,
    "nan",
    "inf",
    "-inf",
    True,
    {"real": 1, "imag": "nan"},
]
NAMES = ["x", "empty", "scalar", "meta", "deferred", "repeated", "disk", "g", "g/a", "new"]
WORDS = ["", "\ud800", "\0", "bool", "uint64", "bfloat16", "complex32", "float8_e8m0fnu", "disk"]
WORDS += [
    "meta",
    "bounded",
    "channels_last",
    "preserve_format",
    "...,None",
    "[],[]",
    "::9" + "9" * 30,
]
ODD = [*NUMBERS, *NAMES, *WORDS, None, [], {}, [[]], [[], [1]], {"": {}}, {"result": 0}]


def stock(http):
    put(http, "x", GRID)
    steps = [
        {"op": "zeros", "name": "empty", "shape": [0, 4], "dtype": "int8"},
        {"op": "ones", "name": "scalar", "shape": [], "dtype": "complex64"},
        {"op": "empty", "name": "meta", "shape": [3, 4], "device": "meta"},
        {"op": "empty", "name": "deferred", "shape": [3, 4], "deferred": True},
        {"op": "expand", "name": "repeated", "tensor": "scalar", "shape": [1 << 45, 4]},
        {"op": "ones", "name": "disk", "shape": [3, 4], "device": "disk", "dtype": "bfloat16"},
        {"op": "put_group", "prefix": "g", "members": {"a": "x"}},
    ]
    return ok(http.post("/v1/batch", json={"operations": steps})).json()["results"]


def odd_value(rng, example, handles):
    roll = rng.random()
    if roll < 0.1:
        return rng.choice(ODD)
    if example == "x":
        if roll < 0.8:
            return rng.choice(NAMES)
        handle = rng.choice(handles)
        field = rng.choice(list(handle))
        return {"handle": handle | {field: odd_value(rng, handle[field], handles)}}
    if isinstance(example, list):
        return [odd_value(rng, item, handles) for item in (example * 3)[: rng.randrange(4)]]
    if isinstance(example, dict):
        return {key: odd_value(rng, item, handles) for key, item in example.items()}
    return example if roll < 0.55 else rng.choice(WORDS if isinstance(example, str) else NUMBERS)


@pytest.mark.parametrize(
    "rounds", [8, pytest.param(400, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_no_value_is_an_internal_error(server, http, rounds):
    rng, failures, successes = random.Random(rounds), [], 0
    with server.connect() as keeper:
        for _ in range(rounds):
            handles = stock(http)
            for name, operation in rng.sample(sorted(OPERATIONS.items()), len(OPERATIONS)):
                if name == "lend":  # its storage would stay for minutes
                    continue
                step = {"op": name} | {
                    field: odd_value(rng, kind.schema["examples"][0], handles)
                    for field, kind in operation.kinds.items()
                    if field in operation.required or rng.random() < 0.25
                }
                response = http.post("/v1/batch", content=json.dumps({"operations": [step]}))
                successes += response.is_success
                if response.status_code == 500 or str(server.directory) in response.text:
                    failures.append(step)
            empty_out(keeper)
    assert failures == []
    assert successes > 5 * rounds
