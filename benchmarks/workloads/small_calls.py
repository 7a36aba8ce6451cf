"""The store's own verbs on a tensor of 1 KiB: blocking, awaited, and as plain REST under wrk."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

import tensorwell as tw
from benchmarks.payloads import expect, expect_same, payload
from benchmarks.processes import Place, scratch
from benchmarks.systems.ours import Tensorwell, service
from benchmarks.trials import Awaited, Probed, Timed, Trial
from benchmarks.workloads.serving import seconds_per_request
from tensorwell_core.limits import KiB

Verb = Literal["put", "empty", "fill_", "resize_", "append_", "get", "read"]
VERBS: tuple[Verb, ...] = get_args(Verb)

_ROW = payload(KiB)
_LENGTH = len(_ROW)
_FILL = 1.5


def blocking(client: Tensorwell, verb: Verb) -> Iterator[Trial]:
    store = client.store
    x = _stock(store, verb, "blocking")
    yield Timed(_call(verb, store, x), partial(_check, verb, store, "blocking"))


def awaited(client: Tensorwell, verb: Verb) -> Iterator[Trial]:
    store = client.store
    x = tw.AsyncTensor(_stock(store, verb, "awaited"))

    def check(result: Any) -> None:
        _check(verb, store, "awaited", getattr(result, "blocking", result))

    with asyncio.Runner() as loop:
        yield Awaited(_call(verb, tw.AsyncStore(store), x), check, loop=loop)


def under_load(place: Place, verb: Verb) -> Iterator[Trial]:
    method, path, body = _REQUESTS[verb]
    with (
        scratch(place) as fresh,
        service(fresh) as started,
        started.connect(shared_memory=False) as store,
    ):
        headers = {"Authorization": f"Bearer {started.token}"}

        def take() -> float:
            before = _stock(store, verb, "x").version
            seconds = seconds_per_request(fresh, method, started.url + path, headers, body)
            if verb == "empty":
                _check(verb, store, "x", store[str(store.list("tensor-")[-1].name)])
            else:
                has_changed = store["x"].version > before
                expect(has_changed == (method != "GET"), f"{method} {path} did not do its work")
                _check(verb, store, "x", store.read("x") if verb == "read" else store["x"])
            return seconds

        yield Probed(take)


def _stock(store: tw.Store, verb: Verb, name: str) -> tw.Tensor:
    return store.put(name, _ROW[None] if verb == "append_" else _ROW)


def _call(verb: Verb, store: Any, x: Any) -> Callable[[], Any]:
    name, lengths = x.name, itertools.cycle((_LENGTH // 2, _LENGTH))
    calls: dict[Verb, Callable[[], Any]] = {
        "put": lambda: store.put(name, _ROW),
        "empty": lambda: store.empty(_LENGTH),
        "fill_": lambda: x.fill_(_FILL),
        "resize_": lambda: x.resize_(next(lengths)),
        "append_": lambda: x.append_(_ROW),
        "get": lambda: store.get(name),
        "read": lambda: store.read(name),
    }
    return calls[verb]


def _check(verb: Verb, store: tw.Store, name: str, result: Any) -> None:
    array = result if verb == "read" else result.numpy()
    if verb == "empty":
        expect_same(array, np.full(_LENGTH, np.nan, np.float32))
    elif verb == "fill_":
        expect_same(store.read(name), np.full(_LENGTH, _FILL, np.float32))
    elif verb == "resize_":
        expect_same(array[: _LENGTH // 2], _ROW[: _LENGTH // 2])
        expect_same(store[name].shape, array.shape)
    elif verb == "append_":
        expect(len(array) > 1, "no row was appended")
        expect_same(array[-1], _ROW)
    else:
        expect_same(array, _ROW)


class _Request(NamedTuple):
    method: str
    path: str
    body: bytes = b""


def _json(**arguments: object) -> bytes:
    return json.dumps(arguments).encode()


_DATA = f"/v1/data/x?shape={_LENGTH}&dtype=float32"
_REQUESTS: dict[Verb, _Request] = {
    "put": _Request("PUT", _DATA, _ROW.tobytes()),
    "empty": _Request("POST", "/v1/tensors", _json(shape=[_LENGTH])),
    "fill_": _Request("POST", "/v1/tensors/x:fill", _json(value=_FILL)),
    "resize_": _Request("POST", "/v1/tensors/x:resize", _json(shape=[_LENGTH // 2])),
    "append_": _Request("POST", _DATA, _ROW.tobytes()),
    "get": _Request("GET", "/v1/tensors/x"),
    "read": _Request("GET", "/v1/data/x"),
}
