"""The safetensors format: a JSON header, then the bytes of every tensor with no gaps.

The format has no ties, no key order, only text for metadata and not every dtype, so `__metadata__`
carries the rest as JSON:

    tensorwell.ties    {alias: key}  an alias has no entry of its own
    tensorwell.dtypes  {key: dtype}  its entry is U8, with one more dimension for an element's bytes
    tensorwell.order   {"keys": []}  all keys, where aliases must find their places among the rest
    tensorwell.attrs   {}            the attributes, unless all are strings and so plain metadata

`tensorwell.key` is a group's key, as it is, and `tensorwell.format` says that `format` is ours and
no attribute. No other metadata are ever taken for ties: what `safetensors.torch.save_model` writes
cannot tell a tie from a slice, or from a user's note.
"""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from tensorwell_core.dtypes import BUILT_IN, PACKED, DType, resolve
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats.contents import NO_NOTES, Notes, with_valid_keys
from tensorwell_core.formats.reading import (
    Read,
    check_member_count,
    exactly,
    json_object,
    read_exactly,
    text_mapping,
)
from tensorwell_core.layout import Layout, Shape, contiguous
from tensorwell_core.limits import MAX_SAFETENSORS_HEADER_BYTES
from tensorwell_core.stream import Chunk, Stream

_METADATA = "__metadata__"
_OWN = "tensorwell."
_TIES, _DTYPES, _ORDER = _LAYOUT_KEYS = ("tensorwell.ties", "tensorwell.dtypes", "tensorwell.order")
_ATTRS, _KEY, _FORMAT = "tensorwell.attrs", "tensorwell.key", "tensorwell.format"
# Accelerate, like Transformers before version 5, refuses metadata that names no format.
_ADDED_FORMAT = {"format": "pt", _FORMAT: "added"}
_LENGTH_BYTES = 8
_ALIGNMENT = 64

_BY_CODE = {row.safetensors: row for row in (*BUILT_IN, *PACKED) if row.safetensors}


class Entry(NamedTuple):
    layout: Layout
    begin: int
    """Bytes from the start of the data section."""


class Header(NamedTuple):
    entries: dict[str, Entry]
    """Tied keys share one object. Compare with `is`: empty tensors can be equal, yet not tied."""
    notes: Notes
    nbytes: int
    """The length of the data section."""

    def streams(self, stream: Callable[[Layout, int], Stream]) -> dict[str, Stream]:
        """The members of a group, given how to read a layout from a place in the data section."""
        streams = {id(entry): stream(*entry) for entry in self.entries.values()}
        return with_valid_keys({key: streams[id(entry)] for key, entry in self.entries.items()})


def read_header(read: Read) -> Header:
    """Consume exactly the header."""
    prefix = read_exactly(read, _LENGTH_BYTES, "the safetensors header's length")
    length = int.from_bytes(prefix, "little")
    _check_header_length(length)
    what = "the safetensors header"
    document = json_object(read_exactly(read, length, what), what)
    given = document.pop(_METADATA, None)
    metadata = {} if given is None else text_mapping(given, _METADATA)
    if metadata.pop(_FORMAT, None) and metadata.get("format") == "pt":
        del metadata["format"]
    check_member_count(len(document))
    own = {
        key: json_object(_utf8(metadata.pop(key)), key) for key in _LAYOUT_KEYS if key in metadata
    }

    dtypes = text_mapping(own.get(_DTYPES, {}), _DTYPES)
    entries = {}
    for key, fields in document.items():
        try:
            entries[key] = _entry(fields, dtypes.get(key))
        except InvalidArgument as error:
            raise InvalidArgument(f"tensor {quote(key)}: {error}") from None
    nbytes = _data_length(entries)

    ties = text_mapping(own.get(_TIES, {}), _TIES)
    _check_ties(ties, entries)
    entries |= {alias: entries[key] for alias, key in ties.items()}
    check_member_count(len(entries))
    _utf8("".join(entries))
    if _ORDER in own:
        entries = _in_order(entries, own[_ORDER].get("keys"))
    return Header(entries, notes_in(metadata), nbytes)


def notes_in(metadata: dict[str, str]) -> Notes:
    """Plain metadata win over our JSON, which another tool that edits them leaves as it is."""
    plain = {name: text for name, text in metadata.items() if name not in (_ATTRS, _KEY)}
    attrs = json_object(_utf8(metadata[_ATTRS]), _ATTRS) if _ATTRS in metadata else {}
    return Notes(attrs | plain, metadata.get(_KEY))


def metadata_of(notes: Notes) -> dict[str, str]:
    """Strings are written just as they are, since they may be another tool's metadata."""
    metadata = {
        name: value
        for name, value in notes.attrs.items()
        if isinstance(value, str) and not name.startswith(_OWN)
    }
    if len(metadata) < len(notes.attrs):
        metadata[_ATTRS] = _compact(dict(notes.attrs))
    return metadata if notes.key is None else metadata | {_KEY: notes.key}


def _entry(fields: object, recorded_dtype: str | None) -> Entry:
    if not isinstance(fields, dict) or fields.keys() != {"dtype", "shape", "data_offsets"}:
        raise InvalidArgument(f"expected dtype, shape and data_offsets, not {quote(fields)}")
    layout = _layout(fields["dtype"], _integers(fields["shape"], "shape"), recorded_dtype)
    offsets = _integers(fields["data_offsets"], "data_offsets")
    if len(offsets) != 2 or offsets[0] < 0 or offsets[1] - offsets[0] != layout.nbytes:
        raise InvalidArgument(
            f"data_offsets {quote(list(offsets))} do not span the {layout.nbytes} bytes "
            f"of {layout.dtype.name} with shape {layout.shape}"
        )
    return Entry(layout, offsets[0])


def _layout(code: object, shape: Shape, recorded_dtype: str | None) -> Layout:
    if recorded_dtype is not None:
        dtype = resolve(recorded_dtype)
        for layout in (contiguous(dtype, shape), contiguous(dtype, shape[:-1])):
            if _as_written(layout) == (code, shape):
                return layout
        raise InvalidArgument(f"{quote(code)} of shape {quote(shape)} cannot be {dtype.name}")
    if not (isinstance(code, str) and code in _BY_CODE):
        raise InvalidArgument(f"dtype {quote(code)} cannot be stored; known: {', '.join(_BY_CODE)}")
    dtype = _BY_CODE[code]
    if count := PACKED.get(dtype):
        if not shape or shape[-1] % count:
            raise InvalidArgument(
                f"{code} packs {count} numbers along the last dimension, and the shape "
                f"{quote(shape)} leaves some over"
            )
        shape = (*shape[:-1], shape[-1] // count)
    return contiguous(dtype, shape)


def _as_written(layout: Layout) -> tuple[str, Shape]:
    """The code and shape of its entry. The format counts packed numbers one by one."""
    dtype, shape = layout.dtype, layout.shape
    if not dtype.safetensors or (dtype in PACKED and not shape):
        return "U8", (*shape, dtype.itemsize)
    if dtype in PACKED:
        return dtype.safetensors, (*shape[:-1], shape[-1] * PACKED[dtype])
    return dtype.safetensors, shape


def _integers(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or any(type(item) is not int for item in value):
        raise InvalidArgument(f"{what} must be a list of integers, not {quote(value)}")
    return tuple(value)


def _data_length(entries: Mapping[str, Entry]) -> int:
    end = 0
    spans = sorted((entry.begin, entry.layout.nbytes, key) for key, entry in entries.items())
    for begin, nbytes, key in spans:
        if begin != end:
            problem = "overlaps the one before" if begin < end else "leaves a hole"
            raise InvalidArgument(
                f"tensor {quote(key)} {problem}: it begins at byte {quote(begin)}, not {end}"
            )
        end += nbytes
    return end


def _in_order(entries: dict[str, Entry], keys: object) -> dict[str, Entry]:
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise InvalidArgument(f"{_ORDER} must list keys, not {quote(keys)}")
    return {key: entries[key] for key in keys if key in entries} | entries


def header(
    layouts: Mapping[str, Layout],
    ties: Mapping[str, str],
    notes: Notes | None = None,
    *,
    extended: bool = True,
) -> tuple[bytes, list[str]]:
    """The header, and the keys whose bytes must follow it, in order.

    An alias that is also in `layouts` keeps its place among the keys; any other comes last.
    Dtypes that the format lacks travel as bytes. Unless `extended`, only opaque ones may.
    """
    stored = {key: layout for key, layout in layouts.items() if key not in ties}
    check_member_count(len(stored) + len(ties))
    _check_ties(ties, stored)
    if _METADATA in stored:
        raise InvalidArgument(f"safetensors reserves the key {_METADATA}")

    # With the most demanding dtypes first, each tensor is aligned without padding.
    order = sorted(stored, key=lambda key: -_alignment(stored[key].dtype))
    document: dict[str, Any] = dict.fromkeys(stored)
    begin = 0
    for key in order:
        layout = stored[key]
        if not (extended or layout.dtype.safetensors or layout.dtype.kind == "opaque"):
            raise InvalidArgument(
                f"safetensors cannot hold dtype {layout.dtype.name}, which {quote(key)} has"
            )
        code, shape = _as_written(layout)
        end = begin + layout.nbytes
        document[key] = {"dtype": code, "shape": shape, "data_offsets": (begin, end)}
        begin = end
    metadata = (metadata_of(notes) if notes else {}) | _layout_metadata(layouts, ties)
    if notes and "format" not in metadata:
        metadata = _ADDED_FORMAT | metadata
    text = _utf8(_compact({_METADATA: metadata} | document if metadata else document))
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    _check_header_length(len(text))
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order


def write(
    members: Mapping[str, Stream], notes: Notes = NO_NOTES, *, extended: bool = True
) -> tuple[int, Iterator[Chunk]]:
    """The total length and the bytes. What cannot be written is refused before the first byte."""
    if _METADATA in members:  # the format reserves that key, and loading drops the slash
        members = {f"/{key}" if key == _METADATA else key: it for key, it in members.items()}
    layouts = {key: member.layout for key, member in members.items()}
    head, order = header(layouts, find_ties(members), notes, extended=extended)

    def chunks() -> Iterator[Chunk]:
        yield head
        for key in order:
            yield from exactly(members[key].chunks(), layouts[key].nbytes, f"tensor {quote(key)}")

    return len(head) + sum(layouts[key].nbytes for key in order), chunks()


def find_ties(members: Mapping[str, Stream]) -> dict[str, str]:
    """For each key that repeats a stream, the first key that has it. Empty ones never tie."""
    first: dict[Stream, str] = {}
    for key, member in members.items():
        first.setdefault(member, key)
    return {
        key: first[member]
        for key, member in members.items()
        if first[member] != key and member.layout.nbytes
    }


def _alignment(dtype: DType) -> int:
    """The largest power of two that divides the size of an element."""
    return dtype.itemsize & -dtype.itemsize


def _layout_metadata(layouts: Mapping[str, Layout], ties: Mapping[str, str]) -> dict[str, str]:
    metadata = {}
    if ties:
        metadata = {_TIES: _compact(dict(ties)), _ORDER: _compact({"keys": list(layouts)})}
    dtypes = {
        key: layout.dtype.name
        for key, layout in layouts.items()
        if key not in ties and _BY_CODE.get(_as_written(layout)[0]) is not layout.dtype
    }
    if dtypes:
        metadata[_DTYPES] = _compact(dtypes)
    return metadata


def _check_ties(ties: Mapping[str, str], stored: Container[str]) -> None:
    for alias, key in ties.items():
        if key not in stored:
            raise InvalidArgument(f"{quote(alias)} is tied to {quote(key)}, which holds no data")
        if alias in stored:
            raise InvalidArgument(f"{quote(alias)} is tied to {quote(key)}, yet has its own data")


def _check_header_length(length: int) -> None:
    if length > MAX_SAFETENSORS_HEADER_BYTES:
        raise InvalidArgument(
            f"a safetensors header of {length} bytes is past the limit of "
            f"{MAX_SAFETENSORS_HEADER_BYTES}"
        )


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument("a safetensors key or note holds a lone surrogate") from None
