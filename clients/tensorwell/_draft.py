"""A group that is filled in place."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, Unpack

from tensorwell._group import Group
from tensorwell._session import Session
from tensorwell._tensor import Tensor
from tensorwell._transit import Parcel
from tensorwell._types import DataLike, GroupOptions, Number
from tensorwell_core import devices, documents
from tensorwell_core.documents import Document
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_core.handle import GroupHandle
from tensorwell_core.operations.groups import Publish

T = TypeVar("T")


class DraftMapping(Mapping[str, T]):
    """Keys to writable tensors, which have no names until they are published."""

    name: str
    _handle: GroupHandle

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
        return f"{type(self).__name__}({self.name!r}, {len(self)} members)"


class Draft(DraftMapping[Tensor]):
    """It pickles by reference, and is freed once no process has it or any of its tensors."""

    def __init__(self, session: Session, name: str, handle: GroupHandle) -> None:
        self._session = session
        self.name = name
        self._handle = handle

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._handle.members:
            raise NotFound(f"the draft of {self.name!r} has no member {quote(key)}")
        return Tensor(self._session, self._handle.member(key))

    def __setitem__(self, key: str, value: Number | DataLike) -> None:
        self[key][...] = value

    def publish(self, **options: Unpack[GroupOptions]) -> Group:
        """Make it the name's current version, with no copy. It takes `put_group`'s keywords."""
        whole, device = self._handle.whole, options.pop("device", None)
        if device is not None and devices.resolve(device) is not whole.storage.device:
            raise InvalidArgument(
                f"this draft is on the {whole.storage.device.name} device, and publishing copies "
                "nothing: give the device to draft()"
            )
        operation = Publish.of(prefix=self.name, draft=whole, **options)
        return Group(self._session, self._session.backend.run(operation))

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = Parcel(self._session, self._handle.whole)
        return _revive, (parcel, self.name, documents.of_group(self._handle))


def _revive(parcel: Parcel, name: str, document: Document) -> Draft:
    draft = documents.to_group(document)
    draft.whole.storage = parcel.handle.storage
    return Draft(parcel.session, name, draft)
