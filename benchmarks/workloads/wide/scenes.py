"""The inputs, and what an operation has at hand when it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

import tensorwell as tw
from benchmarks.payloads import payload
from benchmarks.processes import Place
from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array


@dataclass(frozen=True)
class Input:
    name: str
    stored_shape: tuple[int, int]
    dtype: str = "float32"
    strides: Literal["plain", "transposed", "stepped"] = "plain"

    def view_of(self, stored: Any) -> Any:
        if self.strides == "transposed":
            return stored.T if isinstance(stored, np.ndarray) else stored.t()
        return stored[:, ::2] if self.strides == "stepped" else stored


@cache
def _values(given: Input, seed: int) -> Array:
    rows, columns = given.stored_shape
    spread = payload(4 * rows * columns, seed).reshape(rows, columns) * 100
    return spread.astype(dtypes.resolve(given.dtype).numpy)


TINY = Input("tiny", (8, 8))
ODD = Input("odd-sized", (1001, 333))
LARGE = Input("large", (4096, 4096))
TRANSPOSED = Input("transposed", (2048, 2048), strides="transposed")
STEPPED = Input("stepped", (2048, 4096), strides="stepped")
FLOAT16, BFLOAT16, FLOAT8, INT8 = (
    Input(dtype, (2048, 2048), dtype) for dtype in ("float16", "bfloat16", "float8_e4m3fn", "int8")
)

FLOAT32 = (TINY, ODD, LARGE)
STRIDED = (TRANSPOSED, STEPPED)
NARROW = (FLOAT16, BFLOAT16, FLOAT8, INT8)
PACKED_FLOATS = (*FLOAT32, FLOAT16, BFLOAT16, FLOAT8)
PACKED = (*PACKED_FLOATS, INT8)
FLOATS = (*PACKED_FLOATS, *STRIDED)
EVERY = (*PACKED, *STRIDED)


class Scene:
    """NumPy's scene, which the others adapt. Operations call it `s`."""

    lib: Any = np
    """Where the factories are: NumPy, torch, or a store."""

    def __init__(self, given: Input, place: Place) -> None:
        self.given, self.place = given, place
        self.array: Array = given.view_of(_values(given, 0))
        """The input as a private array. Nothing may write to it."""
        self.x: Any = given.view_of(self.adopt(_values(given, 0), "x"))
        """The input as the library's own tensor."""
        self.other: Any = self.adopt(given.view_of(_values(given, 1)), "other")
        """Other values in the same shape, row-major."""
        self.spare: Any = None
        self.rows, self.columns = self.array.shape
        self.shape: tuple[int, int] = (self.rows, self.columns)
        self.count = self.array.size
        self.dtype: Any = self.x.dtype
        self.unwritten = np.frombuffer(dtypes.resolve(given.dtype).fill, self.array.dtype)[0]
        self.random: np.random.Generator = np.random.default_rng(0)
        self.members = {f"m{n}": rows for n, rows in enumerate(np.array_split(self.array, 8))}

    def adopt(self, array: Array, name: str) -> Any:
        """A row-major copy that belongs to the library."""
        return array.copy()

    def renew_spare(self) -> None:
        """A row-major copy of the input, for an operation that can be done to it only once."""
        self.spare = self.adopt(self.array, "spare")

    def plain(self, result: Any) -> Any:
        """A result with NumPy arrays for its tensors."""
        if isinstance(result, Mapping):
            return {key: self.plain(member) for key, member in result.items()}
        if isinstance(result, tw.AsyncTensor):
            result = result.blocking
        if isinstance(result, tw.Tensor):
            return result.numpy(copy=True)
        if type(result).__module__.startswith("torch"):
            import torch

            packed = result.detach().contiguous().view(-1).view(torch.uint8).numpy()
            return packed.view(dtypes.resolve(result.dtype).numpy).reshape(result.shape)
        return result

    def file(self, suffix: str = ".npy") -> Path:
        """In shared memory, so that the time is the format's and not the disk's."""
        return self.place.memory / f"file{suffix}"


class TorchScene(Scene):
    def __init__(self, given: Input, place: Place) -> None:
        import torch

        self.lib = torch
        super().__init__(given, place)

    def adopt(self, array: Array, name: str) -> Any:
        dtype = getattr(self.lib, array.dtype.name)
        return self.lib.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(dtype).clone()


class StoreScene(Scene):
    """`store` always blocks, for setting up and checking. `lib` and the tensors may be async."""

    def __init__(self, given: Input, place: Place, store: tw.Store, *, awaited: bool) -> None:
        self.store = store
        self.lib = tw.AsyncStore(store) if awaited else store
        self.wrap: Callable[[tw.Tensor], Any] = tw.AsyncTensor if awaited else lambda same: same
        super().__init__(given, place)
        store.link("input", given.view_of(store.get("x")))

    def adopt(self, array: Array, name: str) -> Any:
        return self.wrap(self.store.put(name, array))
