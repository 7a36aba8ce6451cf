"""Operations on groups: many tensors in one storage, published and replaced as one."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tensorwell_core import arrays, documents, dtypes
from tensorwell_core.blueprint import Blueprint
from tensorwell_core.devices import DISK, SHM
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.formats import safetensors
from tensorwell_core.handle import GroupHandle, Handle, Member
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.names import Binding, check_name
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation
from tensorwell_core.stream import Stream

if TYPE_CHECKING:
    from tensorwell_core.store.engine import Engine

# A cache line, which is also what vector instructions like.
_ALIGNMENT = 64


class Arrangement(NamedTuple):
    header: bytes
    sources: dict[str, Array | Stream | Handle]
    """One for each set of tied members, in the order in which they must be read."""
    members: dict[str, Member]
    nbytes: int


class _GroupOperation(Operation[GroupHandle]):
    has_route: ClassVar[bool] = False
    keeps_result: ClassVar[bool] = True

    prefix: f.Name

    def decode(self, document: Any) -> GroupHandle:
        return documents.to_group(document)


class GetGroup(_GroupOperation, op="get_group"):
    """The current version of a group."""

    def run(self, engine: "Engine") -> GroupHandle:
        return engine.site.names.get_group(self.prefix)


class PutGroup(_GroupOperation, op="put_group"):
    """Publish tensors as one group, replacing its previous version."""

    members: f.Members
    ttl: f.Ttl | None = None
    if_version: f.Version | None = None
    key: f.Key | None = None
    device: f.Device = SHM

    def run(self, engine: "Engine") -> GroupHandle:
        header, sources, members, nbytes = self.arrange(engine)
        alignment = 1 if self.device is DISK else _ALIGNMENT

        def paint(memory: Array, zeroed: bool) -> None:
            _write_members(engine, memory, sources, members, 1 if zeroed else alignment)

        whole = contiguous(dtypes.UINT8, (nbytes,))
        plan = Blueprint(
            whole, self.device, "static", frozen=True, label=self.prefix, header=header
        )
        return engine.create_group(plan, paint, self.binding(), members, self.key)

    def binding(self) -> Binding:
        return Binding(self.prefix, self.ttl, True, self.if_version)

    def arrange(self, engine: "Engine") -> Arrangement:
        if not self.device.holds_data:
            raise InvalidArgument(f"a group holds data, and the {self.device.name} device does not")
        sources: dict[str, Array | Stream | Handle] = {}
        layouts: dict[str, Layout] = {}
        ties: dict[str, str] = {}
        holders: dict[int, str] = {}
        for key, data in self.members.items():
            if 4 * (len(self.prefix) + len(key) + 1) > MAX_NAME_BYTES:
                check_name(f"{self.prefix}/{key}")
            holder = holders.setdefault(id(data), key)
            if holder == key:
                sources[key], layout = engine.source(data)
                layouts[key] = contiguous(layout.dtype, layout.shape)
            else:
                ties[key], layouts[key] = holder, layouts[holder]
        sources = dict(sorted(sources.items(), key=lambda item: getattr(item[1], "position", 0)))

        header, order, alignment = b"", list(sources), _ALIGNMENT
        if self.device is DISK:
            (header, order), alignment = safetensors.header(layouts, ties, extended=True), 1
        placed: dict[str, Member] = {}
        end = 0
        for key in order:
            placed[key] = Member(layouts[key], end)
            end += layouts[key].nbytes + -layouts[key].nbytes % alignment
        return Arrangement(
            header, sources, {key: placed[ties.get(key, key)] for key in layouts}, end
        )

    def replay(self, engine: "Engine", receipt: Handle) -> GroupHandle:
        """The version that the first attempt made, whatever has become of the name."""
        whole = engine.attach_if_present(receipt)
        if current := engine.site.names.group_of(whole):
            return current
        if any(isinstance(data, str) for data in self.members.values()):
            raise Unavailable(
                f"{self.prefix!r} was put, but the answer was lost, and cannot be made again"
            )
        return GroupHandle(whole, self.arrange(engine).members, self.key)


def _write_members(
    engine: "Engine",
    memory: Array,
    sources: dict[str, Array | Stream | Handle],
    placed: dict[str, Member],
    pad_to: int,
) -> None:
    pairs = []
    for key, source in sources.items():
        layout, start = placed[key]
        end = start + layout.nbytes
        if end % pad_to:
            memory[end : end + -end % pad_to] = 0
        if isinstance(source, Stream):
            source.pour(memory[start:end])
        elif isinstance(source, Handle):
            with engine.snapshot(source) as snapshot:
                snapshot.copy_to(arrays.view(memory[start:end], layout))
        else:
            pairs.append((arrays.view(memory[start:end], layout), source))
    copying.copy_many(pairs)


class DeleteGroup(Operation[None], op="delete_group"):
    """Remove a group. The memory comes back once nobody holds any member."""

    has_route: ClassVar[bool] = False

    prefix: f.Name
    if_version: f.Version | None = None

    def run(self, engine: "Engine") -> None:
        engine.delete(self.prefix, "group", self.if_version)

    def replay(self, engine: "Engine", receipt: Handle) -> None:
        return None
