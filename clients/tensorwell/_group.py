"""One version of a group."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorwell import _interop
from tensorwell._session import Session
from tensorwell._tensor import Tensor
from tensorwell._transit import Parcel
from tensorwell_core import arrays, documents
from tensorwell_core.backend import Access
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import NotFound, quote
from tensorwell_core.handle import GroupHandle, Member

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class GroupMapping(Mapping[str, T]):
    """Keys to tensors, in the order in which they were put. It never changes."""

    _handle: GroupHandle

    @property
    def prefix(self) -> str:
        return str(self._handle.whole.name)

    @property
    def version(self) -> int:
        return self._handle.whole.version

    @property
    def key(self) -> str | None:
        """What `once` made it under."""
        return self._handle.key

    @property
    def nbytes(self) -> int:
        return self._handle.whole.storage.capacity

    def __iter__(self) -> Iterator[str]:
        return iter(self._handle.members)

    def __len__(self) -> int:
        return len(self._handle.members)

    def __contains__(self, key: object) -> bool:
        return key in self._handle.members

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.prefix!r}, version={self.version}, {len(self)} members)"
        )


class Group(GroupMapping[Tensor]):
    def __init__(self, session: Session, handle: GroupHandle) -> None:
        self._session = session
        self._handle = handle

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._handle.members:
            raise NotFound(f"the group {self.prefix!r} has no member {quote(key)}")
        return Tensor(self._session, self._handle.member(key))

    def numpy(self) -> dict[str, Array]:
        """Every member as `Tensor.numpy` gives it, from one mapping or one download."""
        views = self._views("read")
        return {key: views[member] for key, member in self._handle.members.items()}

    def torch(self) -> dict[str, "torch.Tensor"]:
        """A state dict as `Tensor.torch` gives it. Tied members are one object."""
        views = self._views("copy_on_write")
        tensors = {member: _interop.to_torch(views[member], member.layout) for member in views}
        return {key: tensors[member] for key, member in self._handle.members.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (
            Parcel(self._session, self._handle.whole),
            documents.of_group(self._handle),
        )

    def _views(self, access: Access) -> dict[Member, Array]:
        whole = self._handle.whole
        # As a view it gets a copy-on-write mapping of its own, and not the one that members share.
        memory = self._session.backend.array(whole.view(whole.layout), access)
        members = self._handle.members.values()
        return {member: arrays.view(memory, member.layout, member.start) for member in members}


def _revive(parcel: Parcel, document: Document) -> Group:
    group = documents.to_group(document)
    group.whole.storage = parcel.handle.storage
    return Group(parcel.session, group)
