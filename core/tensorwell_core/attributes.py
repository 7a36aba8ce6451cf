"""A name's attributes: a JSON object, which handles and the index keep as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_ATTRS_BYTES, MAX_ATTRS_DEPTH, MAX_ATTRS_VALUES


def to_text(attrs: object) -> str:
    """Tuples become lists and NumPy's values Python's. What JSON would alter is refused."""
    if not isinstance(attrs, Mapping):
        raise InvalidArgument(f"expected a JSON object, as a dict, not {quote(attrs)}")
    text = json.dumps(_Walk().plain(attrs, ()), ensure_ascii=False, separators=(",", ":"))
    # Values are counted as a request's are, so that what one path takes, every path does.
    if len(text.encode()) > MAX_ATTRS_BYTES or sum(map(text.count, ",[{")) > MAX_ATTRS_VALUES:
        raise _too_large()
    return text


def from_text(text: str | None) -> dict[str, Any]:
    """A new dict each time."""
    attrs: dict[str, Any] = json.loads(text) if text else {}
    return attrs


class _Walk:
    """It counts as it goes, since lists that repeat an item can be far larger than they look."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def plain(self, value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mMO":
            self._count(values=math.prod(size or 1 for size in value.shape) - 1)
            value = value.tolist()
        if isinstance(value, str):
            return self._text(value, path)
        if isinstance(value, float) and not math.isfinite(value):
            raise _refusal(path, f"JSON has no {value}; use None or a string")
        if isinstance(value, int):
            if value.bit_length() > 1024:
                raise _refusal(path, "it is larger than any number that JSON's readers take")
            self._count(characters=value.bit_length() // 4)
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, Mapping | list | tuple):
            raise _refusal(path, f"JSON has no {type(value).__name__}")
        if len(path) >= MAX_ATTRS_DEPTH:
            raise _refusal(path, f"it contains itself, or is nested past {MAX_ATTRS_DEPTH} levels")
        self._count(values=len(value))
        if isinstance(value, Mapping):
            return {self._key(key, path): self.plain(value[key], (*path, key)) for key in value}
        return [self.plain(item, (*path, place)) for place, item in enumerate(value)]

    def _key(self, key: object, path: tuple[str | int, ...]) -> str:
        if not isinstance(key, str):
            raise _refusal(path, f"JSON's keys are strings, and {quote(key)} is not")
        return self._text(key, path)

    def _text(self, text: str, path: tuple[str | int, ...]) -> str:
        self._count(characters=len(text))
        try:
            return text.encode().decode()
        except UnicodeEncodeError:
            raise _refusal(path, f"{quote(text)} is not valid Unicode") from None

    def _count(self, values: int = 0, characters: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_ATTRS_VALUES or self._characters > MAX_ATTRS_BYTES:
            raise _too_large()


def _refusal(path: tuple[str | int, ...], reason: str) -> InvalidArgument:
    place = "".join(f"[{quote(key)}]" for key in path) or "this"
    return InvalidArgument(f"{place} cannot be stored: {reason}")


def _too_large() -> InvalidArgument:
    return InvalidArgument(
        f"attributes have at most {MAX_ATTRS_BYTES} bytes of JSON and {MAX_ATTRS_VALUES} values, "
        "counted by their commas and opening brackets; put more in a tensor or a state"
    )
