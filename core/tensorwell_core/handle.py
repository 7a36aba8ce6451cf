"""What a process knows of a tensor or a group: plain values, the same on every path."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from tensorwell_core import dtypes
from tensorwell_core.devices import Device
from tensorwell_core.errors import Conflict, InvalidArgument
from tensorwell_core.layout import Layout
from tensorwell_core.rules.resizing import Dynamism

State: TypeAlias = Literal["empty", "retained", "deferred", "allocated"]
Role: TypeAlias = Literal["tensor", "view", "member", "group", "table"]


class Storage(Struct, eq=False):
    """A storage as last seen, shared by a handle and its views. It knows no shape or dtype."""

    id: int
    device: Device
    dynamism: Dynamism
    capacity: int
    allocated: bool = True
    frozen: bool = False
    start: int = 0
    """Where in the file these `capacity` bytes begin: a group's member sees only its own."""
    written: int = 0
    """The version of the last in-place call."""
    seed: int | None = None
    file: str | None = None
    """The file's name in the disk directory, on the disk device."""
    keeper: object = None
    """What keeps the storage alive: a pin on the host, a lease over HTTP."""

    @property
    def end(self) -> int:
        """How long its file must be."""
        return self.start + self.capacity if self.allocated and self.device.holds_data else 0

    def catch_up(self, newer: "Storage") -> None:
        self.capacity, self.allocated = newer.capacity, newer.allocated
        self.written, self.seed = newer.written, newer.seed


class Handle(Struct, eq=False):
    storage: Storage
    layout: Layout
    name: str | None = None
    bound: int = 0
    """The version at which the name was bound, which tells a replaced name from this one."""
    role: Role = "tensor"
    expires: float | None = None
    laid_out: int = 0
    """The version of the answer that gave it this layout."""
    attrs: str | None = None
    """A JSON object's text."""
    spec: str | None = None
    """What a table is made of."""

    @property
    def version(self) -> int:
        return max(self.bound, self.storage.written)

    @property
    def state(self) -> State:
        storage = self.storage
        has_data = storage.allocated and storage.capacity > 0 and storage.device.holds_data
        if self.layout.numel:
            return "allocated" if has_data else "deferred"
        return "retained" if has_data else "empty"

    def view(self, layout: Layout) -> "Handle":
        return Handle(self.storage, layout, None, 0, "view")

    def detached(self) -> "Handle":
        """The same facts, keeping nothing alive."""
        return replace(self, storage=replace(self.storage, keeper=None))

    def catch_up(self, newer: "Handle") -> None:
        self.layout, self.attrs = newer.layout, newer.attrs
        self.storage.catch_up(newer.storage)

    def take_answer(self, answer: "Handle", *, with_layout: bool) -> None:
        """`catch_up` for a service's answers, which reach concurrent callers in any order."""
        written = answer.storage.written
        if with_layout and written >= self.laid_out:
            self.layout, self.laid_out = answer.layout, written
        if written >= self.storage.written:
            if answer.attrs and answer.bound == self.bound:  # none come once the name has moved on
                self.attrs = answer.attrs
            self.storage.catch_up(answer.storage)

    def check_dtype(self) -> None:
        """Raise if the dtype comes from a package that this process lacks."""
        if self.layout.dtype.kind == "opaque":
            dtypes.resolve(self.layout.dtype.name)

    def check_mutable(self) -> None:
        if self.role == "table":
            raise InvalidArgument("a table changes only by its own calls")
        if self.storage.frozen:
            raise Conflict(
                "a member of a group, like a tensor of a cluster, never changes: clone it, or put "
                "a new version"
            )

    def check_readable(self) -> None:
        if not self.storage.device.holds_data:
            raise InvalidArgument("a tensor on the meta device has no data to read")
        if not self.storage.allocated and self.layout.numel:
            raise InvalidArgument("a deferred tensor has no data until its first write")


class Member(NamedTuple):
    layout: Layout
    start: int
    """Bytes from the start of the group's storage. Tied members have the same."""


@dataclass(slots=True, eq=False)
class GroupHandle:
    """One version of a group. `whole` names the one storage of all its members, as bytes."""

    whole: Handle
    members: dict[str, Member]
    key: str | None = None
    by_once: bool = False
    """Whether `once` or `share_module` made it, and so may replace it."""
    keep: int = 1
    """How many versions its name keeps."""

    def member(self, key: str) -> Handle:
        layout, start = self.members[key]
        whole, storage = self.whole, self.whole.storage
        window = Storage(
            storage.id,
            storage.device,
            "static",
            layout.end,
            frozen=storage.frozen,
            start=storage.start + start,
            written=storage.written,
            file=storage.file,
            keeper=storage.keeper,
        )
        if whole.name is None:  # a draft
            return Handle(window, layout, role="view")
        return Handle(window, layout, f"{whole.name}/{key}", whole.bound, "member", whole.expires)


class Listed(NamedTuple):
    """A name, and the memory that it keeps."""

    name: str
    kind: str
    storage: int
    nbytes: int
    members: int
    on_disk: bool


@dataclass(frozen=True, slots=True)
class Usage:
    """A store's memory in bytes, counted in whole pages."""

    used: int
    """Named or held: `named + held`."""
    named: int
    held: int
    """Unnamed, but some process or lease still has it."""
    pooled: int
    """Free, and kept for reuse until the store is idle or needs the room."""
    free: int
    """Less what the index takes, once it has outgrown its allowance."""
    capacity: int
    tensors: int
    groups: int
    disk: int
    """On the disk device, which the capacity does not limit."""


@dataclass(frozen=True, slots=True)
class Limit:
    """How much memory the names that start with a prefix may take."""

    prefix: str
    size: int
    """In bytes."""
    evict: bool
    """Whether the least recently used of them make room for others."""
    used: int
    """Their bytes, and those of the temporaries of the prefix's tokens."""
    evictions: int
    """How many names it has evicted."""


@dataclass(frozen=True, slots=True)
class Holder:
    """Something other than a name that keeps storages alive."""

    kind: Literal["process", "lease", "transit", "cluster", "unseen"]
    """A process on the store's host, a client over HTTP, a pickled handle on its way, this node's
    copies of the cluster's names, or all those whom the caller cannot see."""
    pid: int | None = None
    """Of a process."""
    command: str | None = None
    """Of a process."""
    lease: str | None = None
    """A lease's id. The Python client's begins with its host and its process id."""
    prefix: str = ""
    """That of a lease's token."""
    storages: int = 0
    """How many it keeps."""
    nbytes: int = 0
    """Their bytes."""
    unnamed: int = 0
    """The bytes of those that have no name, and so come back once their holders let go."""
