"""Saving: the coordinator makes a draft, every rank writes its shards in, and it is published.

Note [Failed saves]
    torch tells a writer nothing when a save fails, and callers keep their writers. So a writer
    never holds the draft. What holds it, in the coordinator, are the values that torch has in its
    local variables during the save: first the plans, and then the results. However the save ends,
    the draft goes with them.
"""

import math
import mmap
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack
from weakref import WeakValueDictionary

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from tensorwell import _interop
from tensorwell._async import AsyncStore
from tensorwell._group import Group
from tensorwell._store import Store
from tensorwell._tensor import Tensor
from tensorwell._types import GroupOptions
from tensorwell.dcp import _index
from tensorwell.dcp._shards import NamedStorage, finished, region
from tensorwell_core import arrays, devices, documents
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import GroupHandle
from tensorwell_core.kernels import copying
from tensorwell_core.operations import groups, queries


class Writer(NamedStorage, checkpoint.StorageWriter):  # type: ignore[misc]
    """For `dcp.save` and `dcp.async_save`. Every rank gives it the same store, by any path.

    It takes `put_group`'s keywords. Only those that the coordinator gives are used.
    """

    def __init__(
        self, store: Store | AsyncStore, name: str, **options: Unpack[GroupOptions]
    ) -> None:
        super().__init__(store, name)
        groups.PutGroup.of(prefix=name, members={}, **options)  # so that a mistake shows now
        self._options = options

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidArgument("the ranks fill one group together, so they need use_collectives")

    def prepare_local_plan(self, plan: checkpoint.SavePlan) -> checkpoint.SavePlan:
        return replace(plan, storage_data=self._store._backend.store_id)

    def prepare_global_plan(self, plans: list[checkpoint.SavePlan]) -> list[checkpoint.SavePlan]:
        if not all(plan.usable for plan in plans):
            raise InvalidArgument("each save has a new draft, so turn off enable_plan_caching")
        for rank, plan in enumerate(plans):
            if plan.storage_data != self._store._backend.store_id:
                raise InvalidArgument(
                    f"rank {rank} has another store than the coordinator; connect every rank to "
                    "one service"
                )
        draft = self._store._backend.run(_drafting(self._name, plans))
        hold = _Hold(os.urandom(12).hex(), draft)
        _holds[hold.id] = hold
        document = documents.of_group(draft)
        return [
            replace(plan, storage_data=_Order(document, hold), planner_data=None) for plan in plans
        ]

    def write_data(
        self, plan: checkpoint.SavePlan, planner: checkpoint.SavePlanner
    ) -> torch.futures.Future:
        order: _Order = plan.storage_data
        hold, order.hold = order.hold, None  # the planner keeps the plan
        values, shards = {}, []
        for item in plan.items:
            data = planner.resolve_data(item)
            if item.tensor_data is not None:
                shards.append((item, data))
            else:  # the planner has only just pickled it, in this process
                data.seek(0)
                values[item.index.fqn] = torch.load(data, weights_only=False)
        self._write(documents.to_group(order.document), shards)
        return finished([WriteResult(MetadataIndex(""), 0, _Report(values, hold))])

    def finish(self, metadata: checkpoint.Metadata, results: list[list[WriteResult]]) -> None:
        reports = [result.storage_data for [result] in results]
        values = {key: value for report in reports for key, value in report.values.items()}
        entries = {
            key: values[key] if key in values else _index.Stored(_index.member_key(key))
            for key in metadata.state_dict_metadata
        }
        members = _index.to_members(_index.Index(entries, metadata.planner_data))
        self._publish(reports[0].hold.draft, members)

    def _publish(self, draft: GroupHandle, members: dict[str, Array]) -> None:
        options: dict[str, Any] = dict(self._options)
        if devices.resolve(options.pop("device", None) or "shm").durable:  # a file cannot grow
            shards = Group(self._store._session, draft)
            self._store.put_group(self._name, {**shards, **members}, **self._options)
        else:
            publish = groups.Publish.of(
                prefix=self._name, draft=draft.whole, members=members, **options
            )
            self._store._backend.run(publish)

    def _write(self, draft: GroupHandle, shards: list[tuple[WriteItem, torch.Tensor]]) -> None:
        session = self._store._session
        draft.whole = session.backend.run(queries.Attach(tensor=draft.whole))
        memory = self._mapped(draft) if self._store.shared_memory else None
        pairs: list[tuple[Array, Array]] = []
        for item, shard in shards:
            key, chunk = _index.member_key(item.index.fqn), item.tensor_data.chunk
            index, source = region(chunk.offsets, chunk.sizes), _interop.to_array(shard)
            if memory is None:
                Tensor(session, draft.member(key))[index] = source
            elif shard.is_cpu:
                pairs.append((arrays.view(memory, *draft.members[key])[index], source))
            else:  # so that only one shard at a time is copied out of its device
                copying.copy(arrays.view(memory, *draft.members[key])[index], source)
        copying.copy_many(pairs)

    def _mapped(self, draft: GroupHandle) -> Array:
        """A DataLoader may fork meanwhile. A worker with this mapping would forbid publishing."""
        from tensorwell_core.memory import libc

        memory = self._store._backend.array(draft.whole, "write")
        if memory.size:
            libc.advise(memory.ctypes.data, memory.size, mmap.MADV_DONTFORK)
        return memory


def _drafting(name: str, plans: list[checkpoint.SavePlan]) -> groups.Draft:
    shards = [item for plan in plans for item in plan.items if item.tensor_data is not None]
    wholes = {item.index.fqn: item.tensor_data for item in shards}
    specs = {
        _index.member_key(key): (whole.properties.dtype, tuple(whole.size))
        for key, whole in wholes.items()
    }
    written = sum(math.prod(item.tensor_data.chunk.sizes) for item in shards)
    is_covered = written == sum(math.prod(whole.size) for whole in wholes.values())
    kind = groups.OverwrittenDraft if is_covered else groups.Draft
    return kind.of(prefix=name, specs=specs, deterministic=False)


@dataclass
class _Hold:
    """Only in the coordinator does it unpickle with the draft. See Note [Failed saves]."""

    id: str
    draft: GroupHandle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_hold, (self.id,)


@dataclass
class _Order:
    """From the coordinator to a rank."""

    document: Document
    hold: _Hold | None


class _Report(NamedTuple):
    """And back, with the rank's values that are not tensors."""

    values: dict[str, Any]
    hold: _Hold | None


_holds: WeakValueDictionary[str, _Hold] = WeakValueDictionary()


def _find_hold(hold_id: str) -> _Hold:
    return _holds.get(hold_id) or _Hold(hold_id)
