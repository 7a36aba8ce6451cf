"""A tree of sums, for drawing slots in proportion to their priorities.

A parent is always summed anew from its children, so rounding errors cannot build up. No sum goes
through BLAS, whose order of additions depends on the CPU.
"""

from itertools import pairwise

import numpy as np

from tensorwell_core.dtypes import Array

_SHIFT = 5
_FAN_OUT = 1 << _SHIFT
_LONGEST_TOP = 4096  # up to here, one running sum of a level is quicker than another level
_DRAWS_AT_ONCE = 4096  # bounds the temporaries


def level_lengths(slots: int) -> list[int]:
    """From the leaves up."""
    if slots <= _LONGEST_TOP:
        return [slots]
    parents = -(-slots // _FAN_OUT)
    return [parents * _FAN_OUT, *level_lengths(parents)]


class SumTree:
    def __init__(self, levels: list[Array]) -> None:
        self.leaves, self._top = levels[0], levels[-1]
        self._steps = [
            (children.reshape(-1, _FAN_OUT), parents) for children, parents in pairwise(levels)
        ]

    def sum_range(self, slots: slice) -> None:
        """After these leaves changed."""
        start, stop = slots.start, slots.stop
        for families, parents in self._steps:
            start, stop = start >> _SHIFT, (stop + _FAN_OUT - 1) >> _SHIFT
            np.add.reduce(families[start:stop], 1, out=parents[start:stop])

    def sum_each(self, slots: Array) -> None:
        """After these leaves changed."""
        if len(slots) * _FAN_OUT > len(self.leaves):
            self.sum_range(slice(0, len(self.leaves)))
            return
        for families, parents in self._steps:
            slots = slots >> _SHIFT
            parents[slots] = np.add.reduce(families.take(slots, 0), 1)

    def draw(self, fractions: Array) -> tuple[Array, Array] | None:
        """For numbers in [0, 1), slots and their probabilities; None if every priority is zero."""
        running = np.zeros(len(self._top) + 1)
        np.add.accumulate(self._top, out=running[1:])
        total = running[-1]
        if not total:
            return None
        targets = np.minimum(fractions * total, np.nextafter(total, 0))
        slots = running[1:].searchsorted(targets, "right")
        targets -= running.take(slots)
        for start in range(0, len(slots), _DRAWS_AT_ONCE):
            some = slice(start, start + _DRAWS_AT_ONCE)
            slots[some] = self._descend(slots[some], targets[some])
        return slots, self.leaves.take(slots) / total

    def _descend(self, nodes: Array, targets: Array) -> Array:
        for families, _ in reversed(self._steps):
            running = np.add.accumulate(families.take(nodes, 0), 1)
            # Rounding may leave a target past its family's sum, and so on a child of priority 0.
            targets = np.minimum(targets, np.nextafter(running[:, -1], 0))
            children = (running > targets[:, None]).argmax(1)
            if families is not self._steps[0][0]:
                targets -= np.where(children, running[np.arange(len(nodes)), children - 1], 0)
            nodes = (nodes << _SHIFT) + children
        return nodes
