"""From a value to MessagePack.

msgspec would take a tuple for a list and a set for either, so each value is first lowered to the
types that come back as themselves, by its exact type.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from msgspec import msgpack
from msgspec.msgpack import Ext

from tensorwell import _interop
from tensorwell._codec.tags import VECTORS, Tag
from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH, VALUE_OVERHEAD_BYTES, KiB

Path: TypeAlias = "str | tuple[Path, str | int]"
"""What the outermost value is called, or a container's path and a key in it."""

_pack = msgpack.Encoder().encode
_VECTOR_CODES = {dtype: code for code, dtype in VECTORS.items()}
_NUMBERS = frozenset((type(None), bool, int, float))
_REMEMBERED_BYTES = 64 * KiB
_STORABLE = (
    "dicts, lists, tuples, None, bools, ints, floats, strs, bytes, NumPy arrays and scalars, torch "
    "tensors and TensorDicts"
)


class Encoder:
    """Writes arrays into the encoding. It serves one thread."""

    def __init__(self) -> None:
        self._room = MAX_VALUE_BYTES
        self._checks_leaves = False
        self._large: dict[tuple[int, int], tuple[Any, Any, int]] = {}
        self.members: dict[str, Any] = {}
        """The arrays that a state has outside the encoding."""

    def encode(self, value: Any, path: Path) -> bytes:
        self._room = MAX_VALUE_BYTES
        if self._large or self.members:
            self._large, self.members = {}, {}
        try:
            if type(value) is dict:
                return _pack(self._dict(value, path, 1))
            return _pack(self._lower(value, path, 0))
        except (OverflowError, UnicodeEncodeError):
            # Integers past 64 bits and lone surrogates are too rare to look for in every value.
            if self._checks_leaves:
                raise
            self._checks_leaves = True
            return self.encode(value, path)

    def array(self, array: Array, path: Path) -> Ext:
        code = _VECTOR_CODES.get(array.dtype) if array.ndim == 1 else None
        if code is None:
            return self._inline(Tag.ARRAY, array, path)
        self._room -= array.nbytes
        if self._room < 0:
            raise _too_large(path)
        return Ext(code, array.tobytes())

    def tensor(self, tensor: Any, path: Path) -> Ext:
        return self._inline(Tag.TORCH_TENSOR, at(path, _interop.to_array, tensor), path)

    def other(self, value: Any, path: Path) -> Ext:
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        raise refusal(path, f"it is a {name}, and only {_STORABLE} are")

    def _lower(self, value: Any, path: Path, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            self._charge(len(value), path)
            return _text(value) if kind is str and self._checks_leaves else value
        if kind in _NUMBERS:
            return self._integer(value, path) if kind is int else value
        if kind is np.ndarray:
            return self.array(value, path)
        if _interop.is_torch(value):
            return self.tensor(value, path)
        # What occurs again is charged again but not walked, so that too much is soon refused.
        if self._large and (id(value), depth) in self._large:
            _, lowered, nbytes = self._large[id(value), depth]
            self._charge(nbytes, path)
            return lowered
        room, members = self._room, len(self.members)
        lowered = self._compound(value, path, depth)
        if room - self._room > _REMEMBERED_BYTES and len(self.members) == members:
            self._large[id(value), depth] = value, lowered, room - self._room
        return lowered

    def _compound(self, value: Any, path: Path, depth: int) -> Any:
        kind = type(value)
        if kind is dict:
            return self._dict(value, path, depth + 1)
        if kind is list:
            return self._list(value, path, depth + 1)
        if kind is tuple:
            return _nested(Tag.TUPLE, self._list(value, path, depth + 1))
        if kind is OrderedDict:
            # A module's state dict keeps the versions of its layers in this attribute.
            metadata = self._lower(
                getattr(value, "_metadata", None), (path, "_metadata"), depth + 1
            )
            return _nested(Tag.ORDERED_DICT, [self._dict(value, path, depth + 1), metadata])
        if kind is Counter:  # as in MultiStepLR's state
            return _nested(Tag.COUNTER, self._dict(value, path, depth + 1))
        if isinstance(value, np.generic):
            return self._inline(Tag.SCALAR, np.asarray(value), path)
        if isinstance(value, np.ndarray):
            return self.array(at(path, _interop.to_array, value), path)
        return self._of_torch(value, path, depth + 1) or self.other(value, path)

    def _dict(self, value: dict[Any, Any], path: Path, depth: int) -> Any:
        """Every record passes through here, so the usual items are dealt with in place."""
        if depth > MAX_VALUE_DEPTH:
            raise _too_deep(path)
        if self._checks_leaves:
            return self._checked_dict(value, path, depth)
        lowered, nbytes = {}, 0
        for key, item in value.items():
            nbytes += len(key) if type(key) is str else _key_bytes(key, path)
            kind = type(item)
            if kind is str:
                nbytes += len(item)
                lowered[key] = item
            elif kind in _NUMBERS:
                lowered[key] = item
            elif kind is np.ndarray:
                lowered[key] = self.array(item, (path, key))
            else:
                lowered[key] = self._lower(item, (path, key), depth)
        self._room -= nbytes + VALUE_OVERHEAD_BYTES * len(value)
        if self._room < 0:
            raise _too_large(path)
        return lowered

    def _checked_dict(self, value: dict[Any, Any], path: Path, depth: int) -> Any:
        self._charge(VALUE_OVERHEAD_BYTES * len(value), path)
        pairs = []
        for key, item in value.items():
            _key_bytes(key, path)
            pairs.append((self._lower(key, path, depth), self._lower(item, (path, key), depth)))
        has_odd_keys = any(type(key) is Ext for key, _ in pairs)
        return _nested(Tag.PAIRS, pairs) if has_odd_keys else dict(pairs)

    def _list(self, value: list[Any] | tuple[Any, ...], path: Path, depth: int) -> Any:
        if depth > MAX_VALUE_DEPTH:
            raise _too_deep(path)
        self._charge(VALUE_OVERHEAD_BYTES * len(value), path)
        if not self._checks_leaves and _NUMBERS.issuperset(map(type, value)):
            return value
        return [self._lower(item, (path, place), depth) for place, item in enumerate(value)]

    def _integer(self, value: int, path: Path) -> int | Ext:
        if -(1 << 63) <= value < 1 << 64:
            return value
        nbytes = value.bit_length() // 8 + 1
        self._charge(nbytes, path)
        return Ext(Tag.INTEGER.value, value.to_bytes(nbytes, "little", signed=True))

    def _inline(self, tag: Tag, array: Array, path: Path) -> Ext:
        dtype = at(path, dtypes.of_numpy, array.dtype)
        self._charge(array.nbytes, path)
        return _nested(tag, [dtype.name, array.shape, np.asarray(array, dtype.numpy).tobytes()])

    def _of_torch(self, value: Any, path: Path, depth: int) -> Ext | None:
        """A value of a package that was never imported cannot be here, so none is imported."""
        kind = type(value)
        if torch := sys.modules.get("torch"):
            if kind is torch.Size:
                return _nested(Tag.TORCH_SIZE, self._list(value, path, depth))
            if kind is torch.dtype:
                return _nested(Tag.TORCH_DTYPE, str(value).removeprefix("torch."))
            if kind is torch.device:
                return _nested(Tag.TORCH_DEVICE, str(value))
        if tensordict := sys.modules.get("tensordict"):
            if kind is tensordict.TensorDict:
                items = self._dict(dict(value.items()), path, depth)
                on_a_device = value.device is not None
                return _nested(Tag.TENSORDICT, [items, value.batch_size, value.names, on_a_device])
            if kind is tensordict.NonTensorData:
                data = self._list([value.data], path, depth)
                return _nested(Tag.NON_TENSOR, [*data, value.batch_size])
        return None

    def _charge(self, nbytes: int, path: Path) -> None:
        """Lists that repeat an item can be far larger than they look."""
        self._room -= nbytes
        if self._room < 0:
            raise _too_large(path)


def encode(value: Any, name: str = "value") -> bytes:
    """`name` is what an error calls the value."""
    return Encoder().encode(value, name)


def at(path: Path, convert: Callable[[Any], Any], value: Any) -> Any:
    """`convert(value)`, with the path in its error. torch raises plain RuntimeErrors."""
    try:
        return convert(value)
    except (RuntimeError, TypeError) as error:
        raise refusal(path, str(error)) from None


def keys_of(path: Path) -> tuple[str, list[str | int]]:
    """The outermost value's name, and the keys that lead inward from it."""
    keys = []
    while not isinstance(path, str):
        path, key = path
        keys.append(key)
    return path, keys[::-1]


def refusal(path: Path, reason: str) -> InvalidArgument:
    name, keys = keys_of(path)
    return InvalidArgument(
        f"{name}{''.join(f'[{quote(key)}]' for key in keys)} cannot be stored: {reason}"
    )


def _nested(tag: Tag, contents: Any) -> Ext:
    return Ext(tag.value, _pack(contents))


def _text(value: str) -> str | Ext:
    try:
        value.encode()
    except UnicodeEncodeError:
        return Ext(Tag.TEXT.value, value.encode(errors="surrogatepass"))
    return value


def _key_bytes(key: Any, path: Path) -> int:
    if type(key) is str:
        return len(key)
    if type(key) is int:
        return 0
    raise refusal(path, f"its key {quote(key)} is a {type(key).__name__}, not a str or an int")


def _too_deep(path: Path) -> InvalidArgument:
    return refusal(path, f"it contains itself, or is nested past {MAX_VALUE_DEPTH} levels")


def _too_large(path: Path) -> InvalidArgument:
    return refusal(
        path,
        f"a record, or a state without its arrays, has at most {MAX_VALUE_BYTES} bytes, where each "
        f"item counts {VALUE_OVERHEAD_BYTES} more; use arrays or records for long lists",
    )
