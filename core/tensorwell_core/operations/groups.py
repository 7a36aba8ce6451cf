"""Operations on groups: many tensors in one storage, published and replaced as one."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from tensorwell_core import arrays, blueprint, documents, dtypes
from tensorwell_core.blueprint import MEMBER_ALIGNMENT, Blueprint, GroupPlan
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument, NotFound, Unavailable
from tensorwell_core.formats import safetensors
from tensorwell_core.handle import GroupHandle, Handle, Member
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.names import Binding, check_member_names
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation
from tensorwell_core.operations.context import ENTRY_BYTES, Context
from tensorwell_core.stream import Stream, in_reading_order, pour_many


class _GroupOperation(Operation[GroupHandle]):
    has_route: ClassVar[bool] = False
    keeps_result: ClassVar[bool] = True

    prefix: f.Name

    def decode(self, document: Any) -> GroupHandle:
        return documents.to_group(document)


class GetGroup(_GroupOperation, op="get_group"):
    """The current version of a group, or one that its name keeps."""

    only_looks: ClassVar[bool] = True

    version: f.Version | None = None
    """One of those that `history` lists."""

    def run(self, engine: Context) -> GroupHandle:
        return engine.get_group(self.prefix, self.version)


class History(Operation[list[Handle]], op="history"):
    """The versions that a group's name keeps, newest first."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    prefix: f.Name

    def run(self, engine: Context) -> list[Handle]:
        return engine.history(self.prefix)

    def encode(self, result: list[Handle]) -> Any:
        return list(map(documents.of_handle, result))

    def decode(self, document: Any) -> list[Handle]:
        return list(map(documents.to_handle, document))


class _Publishing(_GroupOperation):
    ttl: f.Ttl | None = None
    if_version: f.Version | None = None
    key: f.Key | None = None
    attrs: f.Attrs | None = None
    keep: f.Keep | None = None
    """How many versions the name keeps from now on, this one included."""
    by_once: f.Flag = False
    """Whether `once` and `share_module` may replace it."""

    def binding(self) -> Binding:
        return Binding(self.prefix, self.ttl, True, self.if_version, self.attrs, self.keep)

    def replay(self, engine: Context, receipt: Handle) -> GroupHandle:
        """The version that the first attempt made, whatever has become of the name."""
        whole = engine.attach_if_present(receipt)
        group = engine.group_of(whole) or self.remake(engine, whole)
        return replace(group, key=self.key or group.key, by_once=self.by_once)

    def remake(self, engine: Context, whole: Handle) -> GroupHandle:
        raise Unavailable(
            f"{self.prefix!r} was put, but the answer was lost, and cannot be made again"
        )


class PutGroup(_Publishing, op="put_group"):
    """Publish tensors as one group, replacing its previous version."""

    members: f.Members
    device: f.Device = SHM

    def run(self, engine: Context) -> GroupHandle:
        engine.expect_work(len(self.members) * ENTRY_BYTES)
        return engine.create_group(self.plan(engine), self.binding())

    def plan(self, engine: Context) -> GroupPlan:
        sources: dict[str, Array | Stream | Handle] = {}
        layouts: dict[str, Layout] = {}
        ties: dict[str, str] = {}
        holders: dict[int, str] = {}
        for key, data in self.members.items():
            holder = holders.setdefault(id(data), key)
            if holder == key:
                sources[key], layout = engine.source(data)
                layouts[key] = contiguous(layout.dtype, layout.shape)
            else:
                ties[key], layouts[key] = holder, layouts[holder]
        sources = in_reading_order(sources)
        storage, members = _arrange(self.prefix, self.device, layouts, ties, list(sources))

        def paint(memory: Array, zeroed: bool) -> None:
            pad_to = 1 if zeroed or self.device.durable else MEMBER_ALIGNMENT
            _write_members(engine, memory, sources, members, pad_to)

        return GroupPlan(storage, paint, sources, members, self.key, self.by_once)

    def remake(self, engine: Context, whole: Handle) -> GroupHandle:
        if any(isinstance(data, str) for data in self.members.values()):
            return super().remake(engine, whole)
        return GroupHandle(whole, self.plan(engine).members)


class LinkGroup(_Publishing, op="link_group"):
    """Give a group another name, with no copy. Onto its own name, this is a rollback."""

    group: f.Ref
    """A group's name, or the handle of its whole storage."""
    version: f.Version | None = None
    """Of the group that is given by name."""

    def run(self, engine: Context) -> GroupHandle:
        if isinstance(self.group, str):
            group = engine.get_group(self.group, self.version)
        elif not (found := engine.group_of(engine.resolve(self.group))):
            raise InvalidArgument("link takes a group of this store, or a cluster's current one")
        else:
            group = found
        check_member_names(self.prefix, group.members)
        binding = self.binding()
        binding.attrs = binding.attrs or group.whole.attrs
        marked = replace(group, key=self.key or group.key, by_once=self.by_once)
        return engine.link_group(marked, binding)


class Draft(_GroupOperation, op="draft"):
    """A group with writable members, which nobody else sees until `publish`."""

    specs: f.Specs
    """Each member's dtype and shape."""
    device: f.Device = SHM
    deterministic: f.Flag | None = None

    def run(self, engine: Context) -> GroupHandle:
        engine.expect_work(len(self.specs) * ENTRY_BYTES)
        storage, members = _arrange(self.prefix, self.device, self.specs, {}, list(self.specs))
        paint = partial(self.paint, engine, members)
        return engine.create_group(GroupPlan(storage, paint, {}, members), None)

    def replay(self, engine: Context, receipt: Handle) -> GroupHandle:
        """The draft that the first attempt made, unless that has been freed."""
        with suppress(NotFound):
            if draft := engine.group_of(engine.attach(receipt)):
                return draft
        return self.run(engine)

    def paint(
        self, engine: Context, members: dict[str, Member], memory: Array, zeroed: bool
    ) -> None:
        if not engine.is_deterministic(self.deterministic):
            blueprint.Repeating(b"\0")(memory, zeroed)
            return
        for layout, start in members.values():
            end = start + layout.nbytes
            blueprint.Repeating(layout.dtype.fill)(memory[start:end], zeroed)
            if not self.device.durable:
                memory[end : end + -end % MEMBER_ALIGNMENT] = 0


class OverwrittenDraft(Draft):
    """For a caller that maps the store, and writes every element before anyone reads one.

    Reused memory is not cleared first. No request can ask for that: it is sent as a plain `draft`.
    """

    def paint(
        self, engine: Context, members: dict[str, Member], memory: Array, zeroed: bool
    ) -> None:
        if engine.rights.prefix or self.device.durable:  # others under that prefix may look
            super().paint(engine, members, memory, zeroed)
            return
        for layout, start in members.values():
            end = start + layout.nbytes
            memory[end : end + -end % MEMBER_ALIGNMENT] = 0


class Publish(_Publishing, op="publish"):
    """Make a draft the current version of a group."""

    draft: f.Ref
    """The handle of the draft's whole storage."""
    members: f.Members | None = None
    """Small members to add, which were not known when the draft was made."""

    def run(self, engine: Context) -> GroupHandle:
        draft = engine.group_of(engine.resolve(self.draft))
        if draft is None:
            raise Conflict("this is not a draft, or it has been published")
        sources = {key: engine.source(data)[0] for key, data in (self.members or {}).items()}
        check_member_names(self.prefix, [*draft.members, *sources])
        if any(isinstance(source, Stream) for source in sources.values()):
            engine.expect_work()
        extra = {
            key: engine.read(data, None, None) if isinstance(data, Handle) else engine.stage(data)
            for key, data in in_reading_order(sources).items()
        }
        marked = replace(draft, key=self.key, by_once=self.by_once)
        return engine.publish(marked, extra, self.binding())


class DeleteGroup(Operation[None], op="delete_group"):
    """Remove a group and its history. The memory comes back once nobody holds any member."""

    has_route: ClassVar[bool] = False
    shares_commit: ClassVar[bool] = True

    prefix: f.Name
    if_version: f.Version | None = None

    def run(self, engine: Context) -> None:
        engine.delete(self.prefix, "group", self.if_version)

    def replay(self, engine: Context, receipt: Handle) -> None:
        return None


def plan_copy(engine: Context, group: GroupHandle, prefix: str) -> GroupPlan:
    """For a name that cannot share the group's storage."""
    tied: dict[Member, Handle] = {}
    members: dict[str, Any] = {
        key: tied.setdefault(member, group.member(key)) for key, member in group.members.items()
    }
    put = PutGroup(prefix=prefix, members=members, key=group.key, by_once=group.by_once)
    return put.plan(engine)


def _arrange(
    prefix: str, device: Device, layouts: dict[str, Layout], ties: dict[str, str], order: list[str]
) -> tuple[Blueprint, dict[str, Member]]:
    if not device.holds_data:
        raise InvalidArgument(f"a group holds data, and the {device.name} device does not")
    check_member_names(prefix, layouts)
    header, alignment = b"", MEMBER_ALIGNMENT
    if device.durable:
        (header, order), alignment = safetensors.header(layouts, ties, extended=True), 1
    placed: dict[str, Member] = {}
    end = 0
    for key in order:
        placed[key] = Member(layouts[key], end)
        end += layouts[key].nbytes + -layouts[key].nbytes % alignment
    whole = contiguous(dtypes.UINT8, (end,))
    storage = Blueprint(whole, device, "static", frozen=True, label=prefix, header=header)
    return storage, {key: placed[ties.get(key, key)] for key in layouts}


def _write_members(
    engine: Context,
    memory: Array,
    sources: dict[str, Array | Stream | Handle],
    placed: dict[str, Member],
    pad_to: int,
) -> None:
    pairs, streams = [], []
    for key, source in sources.items():
        layout, start = placed[key]
        end = start + layout.nbytes
        if end % pad_to:
            memory[end : end + -end % pad_to] = 0
        if isinstance(source, Stream):
            streams.append((memory[start:end], source))
        elif isinstance(source, Handle):
            with engine.snapshot(source) as snapshot:
                snapshot.copy_to(arrays.view(memory[start:end], layout))
        else:
            pairs.append((arrays.view(memory[start:end], layout), source))
    pour_many(streams)
    copying.copy_many(pairs)
