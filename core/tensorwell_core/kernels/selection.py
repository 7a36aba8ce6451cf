"""`array[index]` for an index with arrays, computed one box of the result at a time."""

from typing import Any

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.kernels.blocks import Box
from tensorwell_core.kernels.casting import cast


class Selection:
    """The index holds slices, integers, int64 arrays, None and an ellipsis, all within bounds."""

    def __init__(self, array: Array, index: tuple[Any, ...]) -> None:
        basic: list[Any] = []
        lists: list[Array] = []
        picked: list[int] = []  # the dimensions that `lists` index, once the integers' are gone
        places: list[int] = []  # where `index` has arrays and integers
        unindexed = array.ndim - sum(item is not None and item is not ... for item in index)
        dim = 0
        for place, item in enumerate(index):
            if item is ... or item is None or isinstance(item, slice):
                basic.append(item)
                dim += unindexed if item is ... else 1
                continue
            places.append(place)
            if np.ndim(item):
                basic.append(slice(None))
                lists.append(item)
                picked.append(dim)
                dim += 1
            else:
                basic.append(int(item))
        source = array[tuple(basic) if ... in basic else (*basic, ...)]

        # NumPy leaves the picked dimensions in place if they are neighbours, else puts them first.
        adjacent = bool(lists) and places[-1] - places[0] == len(places) - 1
        self._first = picked[0] if adjacent else 0
        self._source = np.moveaxis(source, picked, range(self._first, self._first + len(picked)))
        rank = max((indices.ndim for indices in lists), default=0)
        self._lists = [indices[(None,) * (rank - indices.ndim)] for indices in lists]
        self._last = self._first + rank

    def read(self, box: Box) -> Array:
        source, lists = self._narrowed(box)
        if self._can_take(source):
            return source.take(lists[0], self._first, mode="wrap")
        index: tuple[Any, ...] = (*[slice(None)] * self._first, *lists, ...)
        return np.asarray(source[index])

    def copy_to(self, target: Array, box: Box) -> None:
        source, lists = self._narrowed(box)
        if self._can_take(source) and target.dtype == source.dtype:
            # The default mode would buffer `out`; wrapping is what negative indices need.
            source.take(lists[0], self._first, out=target, mode="wrap")
        else:
            cast(target, self.read(box))

    def _narrowed(self, box: Box) -> tuple[Array, list[Array]]:
        whole = [slice(None)] * len(self._lists)
        index: tuple[Any, ...] = (*box[: self._first], *whole, *box[self._last :], ...)
        picked = box[self._first : self._last]
        return self._source[index], [_part(indices, picked) for indices in self._lists]

    def _can_take(self, source: Array) -> bool:
        """`take` is the fastest way, but it first copies any other kind of source whole."""
        return len(self._lists) == 1 and source.flags.c_contiguous and source.flags.aligned


def _part(indices: Array, box: Box) -> Array:
    """What broadcasts to the box. NumPy would check expanded indices one by one, under the GIL."""
    sides = zip(box, indices.shape, strict=True)
    return indices[tuple(side if size > 1 else slice(None) for side, size in sides)]
