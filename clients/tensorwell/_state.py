"""A nested value as a group: each array is a member, and one more holds all the rest."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from tensorwell import _interop
from tensorwell._codec import Decoder, Encoder, Path, Tag
from tensorwell._codec.encoder import at, keys_of, refusal
from tensorwell._group import Group
from tensorwell._operands import Reference
from tensorwell._record_packing import is_records
from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MAX_GROUP_MEMBERS, MAX_NAME_BYTES
from tensorwell_core.names import check_name
from tensorwell_core.operations.records import RECORDS, STATE

_LONE_VALUE = "~value"
_SHORTENED_BYTES = 200  # it leaves room for a longer name, should the group be renamed
# Keys that a name cannot have as a part, or that safetensors keeps for itself.
_RESERVED = {"": "~", ".": "~2E", "..": "~2E~2E", "__metadata__": "~5F_metadata__"}
_SUSPECT = re.compile(r"[^ -.0-}]")


def to_members(name: str, value: Any) -> dict[str, Any]:
    """What `put_group` takes to store `value` under `name`."""
    encoder = _StateEncoder(MAX_NAME_BYTES - len(check_name(name).encode()) - len(f"/{RECORDS}"))
    structure = encoder.encode(value, "state")
    return {STATE: np.frombuffer(structure, np.uint8), **encoder.members}


def from_group(group: Group, handles: Mapping[str, Any] | None = None) -> Any:
    """`handles` gives the records and the store's own tensors, if not as `group` does."""
    if STATE not in group._handle.members:
        return group.numpy()
    decoder = _StateDecoder(group, group if handles is None else handles)
    return decoder.decode(decoder.structure(), f"the state {group.prefix!r}")


class _StateEncoder(Encoder):
    def __init__(self, key_bytes: int) -> None:
        super().__init__()
        self._key_bytes = key_bytes
        self._converted: dict[object, tuple[Any, Array]] = {}

    def array(self, array: Array, path: Path) -> Ext:
        at(path, dtypes.of_numpy, array.dtype)
        return self._member(Tag.ARRAY_MEMBER, array, path)

    def tensor(self, tensor: Any, path: Path) -> Ext:
        if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
            # No copy is made, so the arrays themselves show any tie.
            return self._member(Tag.TORCH_MEMBER, at(path, _interop.to_array, tensor), path)
        identity = at(path, _interop.identity, tensor)
        if identity not in self._converted:  # the tensor is kept, so that its identity is its own
            self._converted[identity] = tensor, at(path, _interop.to_array, tensor)
        return self._member(Tag.TORCH_MEMBER, self._converted[identity][1], path)

    def other(self, value: Any, path: Path) -> Ext:
        if isinstance(value, Reference) or is_records(value):
            return self._member(Tag.MEMBER, value, path)
        return super().other(value, path)

    def _member(self, tag: Tag, value: Any, path: Path) -> Ext:
        if len(self.members) >= MAX_GROUP_MEMBERS - 1:
            raise refusal(path, f"a state has fewer than {MAX_GROUP_MEMBERS} arrays")
        key = "/".join(map(part_of_name, keys_of(path)[1])) or _LONE_VALUE
        text = key.encode()
        if key in self.members or len(text) > self._key_bytes:  # as for the keys 0 and "0"
            number = f"~n{len(self.members)}"
            room = min(self._key_bytes, _SHORTENED_BYTES) - len(number)
            key = text[: max(room, 0)].decode(errors="ignore") + number
        self.members[key] = value
        return Ext(tag.value, key.encode())


@lru_cache(maxsize=4096)
def part_of_name(key: str | int) -> str:
    """A key as one part of a name. `~`, `/` and what is not printable become `~` and hex."""
    if isinstance(key, int):
        return str(key) if key.bit_length() <= 64 else hex(key)[:MAX_NAME_BYTES]
    return _RESERVED.get(key) or _SUSPECT.sub(_escaped, key[:MAX_NAME_BYTES])


def _escaped(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable() and not character.isascii():
        return character
    return "".join(f"~{byte:02X}" for byte in character.encode(errors="surrogatepass"))


class _StateDecoder(Decoder):
    def __init__(self, group: Group, handles: Mapping[str, Any]) -> None:
        self._members = group._handle.members
        self._handles = handles
        self._arrays = group._arrays()

    def structure(self) -> bytes:
        return self._arrays.numpy(self._members[STATE]).tobytes()

    def member(self, tag: Tag, key: str) -> Any:
        if tag is Tag.MEMBER:
            if key not in self._handles:
                raise KeyError(key)
            return self._handles[key]
        member = self._members[key]
        if tag is Tag.ARRAY_MEMBER:
            return self._arrays.numpy(member)
        return self._arrays.torch(member)
