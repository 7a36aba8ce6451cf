"""One version of a group."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorwell import _operands
from tensorwell._member_arrays import MemberArrays
from tensorwell._record_packing import with_records_packed
from tensorwell._records import Records
from tensorwell._session import Session
from tensorwell._tensor import Tensor
from tensorwell._transit import Parcel
from tensorwell_core import attributes, documents
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_core.handle import GroupHandle, Member
from tensorwell_core.lazy import cached_attribute
from tensorwell_core.operations.groups import GetGroup, LinkGroup, PutGroup
from tensorwell_core.operations.records import OFFSETS, RECORDS, STATE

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
    def attrs(self) -> dict[str, Any]:
        return attributes.from_text(self._handle.whole.attrs)

    @property
    def nbytes(self) -> int:
        return self._handle.whole.storage.capacity

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.prefix!r}, version={self.version}, {len(self)} members)"
        )

    @cached_attribute
    def _keys(self) -> dict[str, Member | None]:
        """Records have one key, and no member. See Note [Records]."""
        members = self._handle.members
        keys: dict[str, Member | None] = {}
        for key, member in members.items():
            if "~" not in key:
                keys[key] = member
            elif _has_records(members, stem := key.removesuffix(OFFSETS).removesuffix(RECORDS)):
                keys[stem] = None
            elif key != STATE:
                keys[key] = member
        return keys

    def _members(self) -> dict[str, T]:
        """All that a copy of the group must have."""
        return {key: self[key] for key in self._handle.members}


class Group(GroupMapping[Tensor | Any]):
    """A value is a `Tensor`, or `Records` where those were put."""

    def __init__(self, session: Session, handle: GroupHandle) -> None:
        self._session = session
        self._handle = handle
        self._values: dict[str, Tensor | Records] = {}

    def __getitem__(self, key: str) -> Tensor | Any:
        if key not in self._values:  # a dataset may ask for it for every item
            self._values[key] = self._value(key)
        return self._values[key]

    def numpy(self) -> dict[str, Array | Any]:
        """Every tensor as `Tensor.numpy` gives it, from one mapping or one download."""
        return self._each(self._arrays().numpy)

    def torch(self) -> dict[str, "torch.Tensor | Any"]:
        """A state dict as `Tensor.torch` gives it. Tied members are one object."""
        return self._each(self._arrays().torch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (
            Parcel(self._session, self._handle.whole),
            documents.of_group(self._handle),
        )

    def _value(self, key: str) -> Tensor | Records:
        if key in self._handle.members:
            return Tensor(self._session, self._handle.member(key))
        if isinstance(key, str) and _has_records(self._handle.members, key):
            return Records(self[key + RECORDS], self[key + OFFSETS])
        raise NotFound(f"the group {self.prefix!r} has no member {quote(key)}")

    def _each(self, convert: Callable[[Member], Any]) -> dict[str, Any]:
        return {key: convert(member) if member else self[key] for key, member in self._keys.items()}

    def _arrays(self) -> MemberArrays:
        backend, members = self._session.backend, self._handle.members
        skipped = set()
        if not backend.maps_memory and None in self._keys.values():
            stems = [key for key, member in self._keys.items() if member is None]
            skipped = {members[stem + suffix] for stem in stems for suffix in (RECORDS, OFFSETS)}
            skipped -= set(self._keys.values())
        return MemberArrays(backend, self._handle, skipped)


def get_group(session: Session, name: str, version: int | None = None) -> Group:
    return Group(session, session.backend.run(GetGroup.of(prefix=name, version=version)))


def find_group(session: Session, name: str) -> Group | None:
    try:
        return get_group(session, name)
    except NotFound:
        return None


def put_group(session: Session, name: str, members: Mapping[str, Any], /, **options: Any) -> Group:
    """The members are a caller's, and may include records."""
    given = members._members() if isinstance(members, GroupMapping) else members
    with with_records_packed(given) as packed:
        arguments = {"prefix": name, "members": packed, **options}
        operation = _operands.build(session.backend, PutGroup, arguments)
        return Group(session, session.backend.run(operation))


def link_group(session: Session, name: str, group: Group, options: dict[str, Any]) -> Group:
    if group._session.backend.store_id != session.backend.store_id:
        raise InvalidArgument("this group belongs to another store; put it here first")
    given = {option: value for option, value in options.items() if value is not None}
    inherited: dict[str, Any] = {"key": group.key, "attrs": group.attrs or None}  # of its name
    link = LinkGroup.of(prefix=name, group=group._handle.whole, **inherited | given)
    return Group(session, session.backend.run(link))


def _has_records(members: dict[str, Member], key: str) -> bool:
    return key + RECORDS in members and key + OFFSETS in members and key not in members


def _revive(parcel: Parcel, document: Document) -> Group:
    group = documents.to_group(document)
    group.whole.storage = parcel.handle.storage
    return Group(parcel.session, group)
