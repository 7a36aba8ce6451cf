"""Loading a file into a store."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorwell import _interop, _state
from tensorwell._files import tables, torch_checkpoints
from tensorwell._group import Group, put_group
from tensorwell._session import Session
from tensorwell._table import Table
from tensorwell._tensor import Tensor, apply
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints
from tensorwell_core.formats.contents import NO_NOTES, Contents, Notes, with_valid_keys
from tensorwell_core.formats.loading import open_file
from tensorwell_core.formats.paths import check_path, naming
from tensorwell_core.formats.progress import with_progress
from tensorwell_core.operations.copies import Put
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Stream


class Value(NamedTuple):
    """Contents that are objects of this process, and not streams."""

    data: Any
    notes: Notes = NO_NOTES


def load(session: Session, path: StrPath, name: str, **options: Any) -> Tensor | Group | Table:
    with opened(path) as contents:
        return put_contents(session, name, contents, check_path(path).name, **options)


@contextmanager
def opened(path: StrPath) -> Iterator[Contents | Value]:
    """What a file holds, or a folder's checkpoint with its config."""
    file, config = check_path(path), {}
    if file.is_dir():
        with naming(file):
            file, config = checkpoints.find(file), checkpoints.read_config(file)
    if checkpoints.is_torch(file.name):
        yield Value(torch_checkpoints.read(file), Notes(config))
        return
    with open_file(file) as (data, notes):
        yield Contents(data, notes._replace(attrs={**notes.attrs, **config}))


def put_contents(
    session: Session, name: str, contents: Contents | Value, label: str, **options: Any
) -> Tensor | Group | Table:
    data, notes = contents
    if options.get("keep") is None:
        options.pop("keep", None)
    elif isinstance(data, Stream) or _is_array(data) or tables.is_table(notes):
        raise InvalidArgument(f"only a group keeps versions, and {label} is not one")
    if options.get("attrs") is None:
        options["attrs"] = notes.attrs or None
    if isinstance(contents, Contents):
        with with_progress(data, label) as streams:
            if tables.is_table(notes):
                return tables.fill(session, name, Contents(streams, notes), **options)
            if isinstance(streams, Stream):
                return apply(session, Put, {"name": name, "data": streams, **options})
            return put_group(session, name, streams, key=notes.key, **options)
    if _is_array(data):
        return apply(session, Put, {"name": name, "data": data, **options})
    if isinstance(data, Mapping) and all(map(_is_member, data.items())):
        return put_group(session, name, with_valid_keys(data), **options)
    with naming(label):
        return put_group(session, name, _state.to_members(name, data), **options)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or _interop.is_torch(value)


def _is_member(item: tuple[object, object]) -> bool:
    key, value = item
    return isinstance(key, str) and key.isprintable() and bool(key) and _is_array(value)
