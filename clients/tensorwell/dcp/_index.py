"""What a checkpoint has besides its tensors' elements.

It is a state, as `put_state` makes them: one flat `OrderedDict` from torch's keys to members and
to other values. Its metadata say where each key lay in the nested state dict.
"""

from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.msgpack import Ext

from tensorwell import _state
from tensorwell._codec import Decoder, Encoder, Path, Tag
from tensorwell._group import Group
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.names import check_name
from tensorwell_core.operations.records import STATE

_PLANNER_DATA = "~planner_data"


class Stored(NamedTuple):
    """A tensor, which is this member of the group."""

    key: str


class Index(NamedTuple):
    entries: dict[str, Any]
    """A `Stored`, or any other value."""
    planner_data: Any


def member_key(key: str) -> str:
    """torch's own key, unless a name cannot have it."""
    if "~" not in key:
        with suppress(InvalidArgument):
            return check_name(key)
    return _state.part_of_name(key)


def to_members(index: Index) -> dict[str, Array]:
    state: Any = OrderedDict(index.entries)
    state._metadata = {_PLANNER_DATA: index.planner_data}
    return {STATE: np.frombuffer(_IndexEncoder().encode(state, "state_dict"), np.uint8)}


def of_group(group: Group) -> Index:
    """Any group will do, for those of its members that torch can hold."""
    if STATE not in (members := group._handle.members):
        keys = (key for key in group if key in members)  # records are not
        held = (key for key in keys if hasattr(torch, members[key].layout.dtype.name))
        return Index({key: Stored(key) for key in held}, None)
    state = _IndexDecoder().decode(group[STATE].tobytes(), f"the checkpoint {group.prefix!r}")
    notes = getattr(state, "_metadata", ())
    if _PLANNER_DATA not in notes:
        raise InvalidArgument(f"{group.prefix!r} was made by put_state, so get_state reads it")
    return Index(state, notes[_PLANNER_DATA])  # type: ignore[call-overload]


class _IndexEncoder(Encoder):
    def other(self, value: Any, path: Path) -> Ext:
        if type(value) is Stored:
            return Ext(Tag.TORCH_MEMBER.value, value.key.encode())
        return super().other(value, path)


class _IndexDecoder(Decoder):
    def member(self, tag: Tag, key: str) -> Stored:
        return Stored(key)
