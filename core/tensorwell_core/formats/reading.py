"""What the formats' parsers share."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_GROUP_MEMBERS, MiB
from tensorwell_core.stream import Chunk

Read: TypeAlias = Callable[[int], bytes]
"""Returns as many bytes as were asked for, and fewer only at the end."""

CHUNK_BYTES = MiB

# A member takes three, and its name may hold more. Parsing spends about 70 bytes on each.
_MAX_JSON_BRACKETS = 5 * MAX_GROUP_MEMBERS


def read_exactly(read: Read, nbytes: int, what: str) -> bytes:
    data = read(nbytes) if nbytes else b""
    if len(data) < nbytes:
        raise InvalidArgument(f"{what} is cut short: it ends after {len(data)} of {nbytes} bytes")
    return data


def exactly(chunks: Iterable[Chunk], nbytes: int, what: str) -> Iterator[Chunk]:
    """Pass the chunks on, but no byte past `nbytes`, and raise unless they add up to it."""
    seen = 0
    for chunk in chunks:
        seen += len(chunk)
        if seen > nbytes:
            raise InvalidArgument(f"{what} is too long: its shape and dtype take {nbytes} bytes")
        yield chunk
    check_length(seen, nbytes, what)


def runs(chunks: Iterable[Chunk], dtype: np.dtype[Any], nbytes: int) -> Iterator[Array]:
    """Whole elements, about `nbytes` at a time, each run valid until the next is asked for."""
    buffer = np.empty(max(nbytes // dtype.itemsize, 1) * dtype.itemsize, np.uint8)
    filled = 0
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8)
        while rest.size:
            taken, rest = rest[: buffer.size - filled], rest[buffer.size - filled :]
            buffer[filled : filled + taken.size] = taken
            filled = (filled + taken.size) % buffer.size
            if not filled:
                yield buffer.view(dtype)
    if filled:
        yield buffer[:filled].view(dtype)


def check_length(actual: int, declared: int, what: str) -> None:
    if actual != declared:
        problem = "short" if actual < declared else "long"
        raise InvalidArgument(
            f"{what} is too {problem}: {actual} bytes, where the header calls for {declared}"
        )


def check_member_count(members: int) -> None:
    if members > MAX_GROUP_MEMBERS:
        raise InvalidArgument(f"{members} tensors are past the limit of {MAX_GROUP_MEMBERS}")


def json_object(text: bytes, what: str) -> dict[str, Any]:
    """A UTF-8 JSON object in which no key repeats."""
    if text.count(b"[") + text.count(b"{") > _MAX_JSON_BRACKETS:
        raise InvalidArgument(f"{what} has too many arrays and objects")
    try:
        document = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise InvalidArgument(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise InvalidArgument(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgument(f"{what} must be a JSON object, not {quote(document)}")
    return document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"duplicate key {quote(key)}")
        members[key] = value
    return members


def text_mapping(value: object, what: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{what} must map text to text, and is {quote(value)}")
    for key, text in value.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise InvalidArgument(f"{what} must map text to text, not {quote(key)}: {quote(text)}")
    return value
