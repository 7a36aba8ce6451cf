"""Loading: each rank copies whatever parts of the whole tensors it has."""

import io
import os
from dataclasses import replace
from typing import Any, cast

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import ReadItem

from tensorwell import _interop
from tensorwell._async import AsyncStore
from tensorwell._group import Group
from tensorwell._store import Store
from tensorwell.dcp import _index
from tensorwell.dcp._shards import NamedStorage, finished, region
from tensorwell_core import documents
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout
from tensorwell_core.operations import queries


class Reader(NamedStorage, checkpoint.StorageReader):  # type: ignore[misc]
    """For `dcp.load`, on any number of ranks. They all read one version: by default the newest."""

    def __init__(self, store: Store | AsyncStore, name: str, *, version: int | None = None) -> None:
        super().__init__(store, name)
        self._version = version

    def read_metadata(self) -> checkpoint.Metadata:
        group = self._store.get_group(self._name, self._version)
        index = _index.of_group(group)
        described = {key: _described(group, entry) for key, entry in index.entries.items()}
        self._found = group, index
        return checkpoint.Metadata(described, index.planner_data)

    def set_up_storage_reader(self, metadata: checkpoint.Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: checkpoint.LoadPlan) -> checkpoint.LoadPlan:
        return replace(plan, storage_data=self._found[0].version)

    def prepare_global_plan(self, plans: list[checkpoint.LoadPlan]) -> list[checkpoint.LoadPlan]:
        """A save may have ended while the ranks looked. Those that differ are lent our version."""
        group, _ = self._found

        def loan() -> tuple[Any, str]:
            lend = queries.Lend(tensor=group._handle.whole, ticket=os.urandom(12).hex())
            self._store._backend.run(lend)
            return documents.of_group(group._handle), lend.ticket

        return [
            replace(plan, storage_data=None if plan.storage_data == group.version else loan())
            for plan in plans
        ]

    def read_data(
        self, plan: checkpoint.LoadPlan, planner: checkpoint.LoadPlanner
    ) -> torch.futures.Future:
        group, index = self._found
        del self._found  # a reader that is kept must keep no memory
        if plan.storage_data is not None:
            group, index = self._borrow(group, *plan.storage_data)
        arrays = group._arrays()
        pairs: list[tuple[Array, Array]] = []
        targets: list[tuple[ReadItem, torch.Tensor]] = []
        for item in plan.items:
            entry = index.entries[item.storage_index.fqn]
            if not isinstance(entry, _index.Stored):
                planner.load_bytes(item, _pickled(entry))
                continue
            target, part = planner.resolve_tensor(item), region(item.storage_offsets, item.lengths)
            if self._store.shared_memory and target.is_cpu:
                source = arrays.numpy(group._handle.members[entry.key])[part]
                pairs.append((_memory_of(target), source))
                targets.append((item, target))
            else:
                _fill(target, group[entry.key][part])
                planner.commit_tensor(item, target)
        copying.copy_many(pairs)
        for item, target in targets:
            planner.commit_tensor(item, target)
        return finished(None)

    def _borrow(self, planned: Group, document: Any, ticket: str) -> tuple[Group, _index.Index]:
        handle = documents.to_group(document)
        lent = self._store._backend.run(queries.Attach(tensor=handle.whole, ticket=ticket))
        handle.whole.storage = lent.storage
        group = Group(self._store._session, handle)
        if _shapes(group) != _shapes(planned):
            raise Conflict(f"{self._name!r} was replaced with other tensors meanwhile; load again")
        return group, _index.of_group(group)


def _described(group: Group, entry: object) -> Any:
    if not isinstance(entry, _index.Stored):
        return checkpoint.BytesStorageMetadata()
    layout = group._handle.members[entry.key].layout
    size = torch.Size(layout.shape)
    whole = checkpoint.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return checkpoint.TensorStorageMetadata(
        TensorProperties(getattr(torch, layout.dtype.name)), size, [whole]
    )


def _shapes(group: Group) -> dict[str, Layout]:
    return {key: member.layout for key, member in group._handle.members.items() if key in group}


def _pickled(value: object) -> io.BytesIO:
    """A planner takes only a pickle. This one is our own, and nothing stored is ever unpickled."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def _memory_of(target: torch.Tensor) -> Array:
    return cast(Array, _interop.destination(target))


def _fill(target: torch.Tensor, source: Any) -> None:
    if target.is_cpu:
        copying.copy(_memory_of(target), source.numpy())
    else:
        target.detach().copy_(source.torch())
