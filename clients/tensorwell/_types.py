"""The types of what callers pass."""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypedDict

import numpy as np

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.rules.resizing import Dynamism

# torch is optional, so what may be one of its objects cannot be named more exactly.
DTypeLike: TypeAlias = Any
"""A name, a NumPy dtype or a torch dtype."""
DeviceLike: TypeAlias = Any
"""`"shm"`, `"meta"` or `"disk"`."""
FormatLike: TypeAlias = Any
"""One of PyTorch's memory formats, or its name."""
DataLike: TypeAlias = Any
"""One of our tensors, nested lists, or anything with `__array__` or `__dlpack__`."""

Attrs: TypeAlias = Mapping[str, Any]
"""A JSON object."""
Spec: TypeAlias = Any
"""A dtype, for one value, or `(dtype, shape)`."""

Number: TypeAlias = complex | np.generic
Sizes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Placement(TypedDict, total=False):
    name: str | None
    ttl: float | None
    attrs: Attrs | None
    device: DeviceLike
    dynamism: Dynamism | None
    deterministic: bool | None


class Options(Placement, total=False):
    dtype: DTypeLike
    out: Any


class ShapedOptions(Options, total=False):
    memory_format: FormatLike


class StridedOptions(Options, total=False):
    deferred: bool


class EmptyOptions(ShapedOptions, StridedOptions, total=False):
    pass


class RandomOptions(ShapedOptions, total=False):
    seed: int | None


class LinkOptions(TypedDict, total=False):
    ttl: float | None
    if_version: int | None
    key: str | None
    attrs: Attrs | None
    keep: int | None


class GroupOptions(LinkOptions, total=False):
    device: DeviceLike


From = TypedDict("From", {"from": Any}, total=False)
"""PyTorch's keyword, which Python can spell only as `**{"from": ...}`."""


def spread(sizes: tuple[Any, ...], keyword: Sizes | None = None) -> Any:
    """Sizes go one by one, as one sequence, or by keyword."""
    if bool(sizes) == (keyword is not None):
        raise InvalidArgument(
            "give the sizes once: one by one, as a sequence, or by PyTorch's keyword for them; "
            "a scalar's are ()"
        )
    if not sizes:
        return keyword
    return sizes[0] if len(sizes) == 1 and sizes[0] is not None else sizes
