"""State, attributes and drafts. For NumPy, a state is a pickle, and attributes a JSON file."""

import json
import pickle
from typing import Any

import numpy as np

from benchmarks.workloads.wide.operation import Operation, Way
from benchmarks.workloads.wide.scenes import FLOAT32, TINY, Scene, StoreScene

_ATTRS = {"units": "m", "step": 7}


def _state(s: Scene) -> dict[str, Any]:
    return {"model": s.members, "step": 7}


def _pickle(s: Scene) -> None:
    with s.file(".pickle").open("wb") as file:
        pickle.dump(_state(s), file, protocol=5)


def _unpickle(s: Scene) -> Any:
    with s.file(".pickle").open("rb") as file:
        return pickle.load(file)  # noqa: S301 - the peer reads its own file


def _put_state(s: StoreScene) -> None:
    s.store.put_state("state", _state(s))


STATE = (
    Operation(
        "put_state",
        Way(
            lambda s: s.lib.put_state("state", _state(s)),
            outcome=lambda s, _: s.store.get_state("state")["model"],
        ),
        Way(_pickle, outcome=lambda s, _: _unpickle(s)["model"]),
        inputs=FLOAT32,
    ),
    Operation(
        "get_state",
        Way(lambda s: s.lib.get_state("state"), _put_state, outcome=lambda s, got: got["model"]),
        Way(_unpickle, _pickle, outcome=lambda s, got: got["model"]),
        inputs=FLOAT32,
    ),
    Operation(
        "set_attrs",
        Way(
            lambda s: s.lib.set_attrs("x", _ATTRS), outcome=lambda s, _: s.store["x"].attrs["step"]
        ),
        Way(
            lambda s: s.file(".json").write_text(json.dumps(_ATTRS)),
            outcome=lambda s, _: json.loads(s.file(".json").read_text())["step"],
        ),
        inputs=(TINY,),
    ),
    Operation(
        "draft",
        Way(
            lambda s: s.lib.draft("draft", {"x": (s.given.dtype, s.shape)}),
            outcome=lambda s, draft: draft["x"],
        ),
        lambda s: np.full(s.shape, s.unwritten),
        inputs=FLOAT32,
    ),
)
