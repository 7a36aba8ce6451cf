"""A group's members as arrays, from few mappings or downloads."""

from bisect import bisect_right
from typing import TYPE_CHECKING

import numpy as np

from tensorwell import _interop
from tensorwell_core import arrays, dtypes
from tensorwell_core.backend import Access, Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import GroupHandle, Member
from tensorwell_core.layout import contiguous

if TYPE_CHECKING:
    import torch


class MemberArrays:
    """Tied members are one object. The bytes of `skipped` ones are not downloaded."""

    def __init__(self, backend: Backend, group: GroupHandle, skipped: set[Member]) -> None:
        self._backend, self._whole = backend, group.whole
        self._starts, self._ends = [0], [group.whole.layout.nbytes]
        if skipped:
            self._starts, self._ends = _runs_between(set(group.members.values()), skipped)
        self._runs: dict[tuple[int, Access], memoryview] = {}
        self._arrays: dict[Member, Array] = {}
        self._tensors: dict[Member, torch.Tensor] = {}

    def numpy(self, member: Member) -> Array:
        return self._arrays.setdefault(member, self._view(member, "read"))

    def torch(self, member: Member) -> "torch.Tensor":
        if member not in self._tensors:
            array = self._view(member, "copy_on_write")
            self._tensors[member] = _interop.to_torch(array, member.layout)
        return self._tensors[member]

    def _view(self, member: Member, access: Access) -> Array:
        layout, start = member
        run = bisect_right(self._starts, start) - 1
        memory = self._runs.get((run, access))
        if memory is None:
            memory = self._runs[run, access] = self._fetch(run, access)
        if not layout.numel:
            return arrays.view(np.frombuffer(memory, np.uint8), layout)
        # SciPy copies an array whose base is far larger, so each gets a base of its own.
        dtype, offset = layout.dtype.numpy, start - self._starts[run]
        return np.frombuffer(memory, dtype, layout.numel, offset).reshape(layout.shape)

    def _fetch(self, run: int, access: Access) -> memoryview:
        if access == "read" and not self._backend.maps_memory:  # one download serves both
            if (run, "copy_on_write") not in self._runs:
                self._runs[run, "copy_on_write"] = self._fetch(run, "copy_on_write")
            return self._runs[run, "copy_on_write"].toreadonly()
        start, end = self._starts[run], self._ends[run]
        # As a view it gets a copy-on-write mapping of its own, and not the one that members share.
        window = self._whole.view(contiguous(dtypes.UINT8, (end - start,), start))
        return self._backend.array(window, access).data


def _runs_between(members: set[Member], skipped: set[Member]) -> tuple[list[int], list[int]]:
    """Where the runs of the other members start and end. One that is empty comes first."""
    starts, ends, is_broken = [0], [0], True
    for member in sorted(members, key=lambda member: (member.start, member.layout.nbytes)):
        if member in skipped:
            is_broken = True
        elif is_broken:
            starts.append(member.start)
            ends.append(member.start + member.layout.nbytes)
            is_broken = False
        else:
            ends[-1] = member.start + member.layout.nbytes
    return starts, ends
