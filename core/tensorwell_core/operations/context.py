"""What an operation may ask of whatever runs it. The store's engine is the one implementation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Literal, Protocol, TypeAlias

import numpy as np

from tensorwell_core import arrays, blueprint
from tensorwell_core.binding import Kind
from tensorwell_core.blueprint import Blueprint, Contents, GroupPlan
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import NotFound
from tensorwell_core.handle import GroupHandle, Handle, Holder, Limit, Listed, Usage
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MAX_INT64, KiB
from tensorwell_core.names import Binding
from tensorwell_core.operations.fields import Ref, Source, Template
from tensorwell_core.rights import Rights
from tensorwell_core.rules.indexing import Index
from tensorwell_core.stream import Stream

BRIEF_BYTES = 256 * KiB
"""Less work than this takes less time than the hop to a thread."""
ENTRY_BYTES = KiB
"""As much work as one name or member is."""

Access: TypeAlias = Literal["read", "write", "copy_on_write"]


class Snapshot(AbstractContextManager["Snapshot", None], Protocol):
    """One version of some elements, which no writer changes while this is open."""

    handle: Handle
    layout: Layout
    array: Array

    def stream(self) -> Stream: ...

    def as_source(self) -> Array | Stream:
        """Its array, unless the elements are on another node."""

    def copy_to(self, out: Array) -> Array: ...

    def close(self) -> None: ...


class Edit(AbstractContextManager["Edit", None], Protocol):
    """One in-place call, which has its storage to itself while this is open."""

    current: Handle

    def check_shape_unchanged(self) -> None: ...

    def name_count(self) -> int: ...

    def bound_bytes(self) -> int: ...

    def set_layout(self, layout: Layout) -> None: ...

    def grow(self, capacity: int) -> None: ...

    def grow_ahead(self, needed: int) -> None: ...

    def allocate(self) -> None: ...

    def visit(self, layout: Layout) -> bool: ...

    def array(self, layout: Layout) -> Array | None: ...

    def source(self, region: Layout | None = None) -> Array | None:
        """The one that it was opened with, as that is before a write to `region`; None on meta."""

    def commit(self, seed: int | None = None) -> Handle: ...


class Context(Protocol):
    rights: Rights
    deterministic: bool
    store_id: str

    @property
    def lock_timeout(self) -> float: ...

    @property
    def retry_key(self) -> str | None:
        """The same for each attempt at this step of a request, and for no other step."""

    @property
    def retry_step(self) -> tuple[str, int] | None:
        """The parts of `retry_key`: the request's digest, and the step's position."""

    def check_open(self) -> None: ...

    def expect_work(self, nbytes: int = MAX_INT64, device: Device = SHM) -> None:
        """Say this before changing anything. On an event loop, a large call starts over elsewhere.

        So does one that shares a transaction with other steps.
        """

    # Names.

    def is_local(self, name: str) -> bool:
        """Whether it is this store's, rather than a cluster's."""

    def find(self, name: str) -> Handle | None:
        """Of any kind. The handle keeps nothing alive."""

    def get(self, name: str, kind: Kind = "tensor") -> Handle: ...

    def get_group(self, name: str, version: int | None = None) -> GroupHandle: ...

    def history(self, name: str) -> list[Handle]: ...

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]: ...

    def scan(self, prefix: str = "", after: str = "") -> Iterator[Listed]: ...

    def alias(self, handle: Handle, binding: Binding | None) -> Handle:
        """The handle under a further name, if there is one to give."""

    def link_group(self, group: GroupHandle, binding: Binding) -> GroupHandle: ...

    def set_attrs(self, name: str, attrs: str | None, if_version: int | None = None) -> Handle: ...

    def rename(self, name: str, new_name: str) -> Handle: ...

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None: ...

    def delete_prefix(self, prefix: str) -> int: ...

    # Limits, and who has the memory.

    def usage(self, prefix: str = "") -> Usage: ...

    def set_limit(self, prefix: str, size: int | None, evict: bool) -> int:
        """Returns how many names it evicted."""

    def limits(self) -> list[Limit]: ...

    def holders(self, name: str | None) -> list[Holder]: ...

    # Handles.

    def resolve(self, ref: Ref) -> Handle:
        """A pinned handle."""

    def attach(self, handle: Handle) -> Handle:
        """Check and pin a handle that came from elsewhere."""

    def group_of(self, whole: Handle) -> GroupHandle | None:
        """The group or draft in a handle's storage, unless that is gone or holds neither."""

    def refresh(self, handle: Handle) -> Handle: ...

    def flush(self, handle: Handle) -> None: ...

    def lend(self, handle: Handle, ticket: str, seconds: float) -> None:
        """Keep its storage until `end_loan`, or for that long."""

    def end_loan(self, ticket: str) -> None: ...

    # Data.

    def create(self, plan: Blueprint, contents: Contents, binding: Binding | None) -> Handle: ...

    def create_group(self, plan: GroupPlan, binding: Binding | None) -> GroupHandle:
        """Without a binding, it is a draft."""

    def publish(self, draft: GroupHandle, extra: dict[str, Array], binding: Binding) -> GroupHandle:
        """Name a draft, with some further members."""

    def create_table(self, nbytes: int, contents: Contents, binding: Binding, spec: str) -> Handle:
        """Unless the binding is to replace it, a table that has the name is returned instead."""

    def array(self, handle: Handle, access: Access) -> Array: ...

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array: ...

    def reading(self, source: Handle | str) -> AbstractContextManager[Stream]: ...

    def read_small(self, source: Ref, index: Index | None) -> tuple[Handle, Array] | None:
        """Quicker than a snapshot, and it never waits. None says to take a snapshot after all."""

    def snapshot(self, source: Ref, index: Index | None = None) -> Snapshot: ...

    def edit(
        self,
        handle: Handle,
        deterministic: bool | None = None,
        if_version: int | None = None,
        *,
        appending: bool = False,
        source: Array | Stream | Handle | None = None,
    ) -> Edit: ...

    def stage(self, source: Array | Stream) -> Array:
        """A whole copy that nothing else can change. A large one counts against the capacity."""

    # What follows from those.

    def is_deterministic(self, choice: bool | None) -> bool:
        return self.deterministic if choice is None else choice

    def attach_if_present(self, handle: Handle) -> Handle:
        with suppress(NotFound):
            return self.attach(handle)
        return handle

    def template(self, ref: Template) -> tuple[Layout, Device]:
        if isinstance(ref, Layout):
            return ref, SHM
        found = self.find(ref) if isinstance(ref, str) else None
        handle = found if found and found.role not in ("group", "table") else self.resolve(ref)
        handle.check_dtype()
        return handle.layout, handle.storage.device

    def source(self, data: Source) -> tuple[Array | Stream | Handle, Layout]:
        if isinstance(data, np.ndarray):
            return data, arrays.layout_of(data)
        resolved = data if isinstance(data, Stream) else self.resolve(data)
        return resolved, resolved.layout

    def contents_from(self, layout: Layout, source: Array | Stream) -> Contents:
        if not isinstance(source, Stream):
            return blueprint.copy_of(layout, source)
        self.expect_work()  # a stream cannot start over
        return source if source.layout == layout else blueprint.copy_of(layout, self.stage(source))
