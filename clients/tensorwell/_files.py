"""Loading and saving. Paths are the caller's, also when the store is remote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorwell import _torch_files
from tensorwell._group import Group
from tensorwell._tensor import Tensor
from tensorwell._types import DeviceLike
from tensorwell_core.backend import Backend
from tensorwell_core.formats import checkpoints
from tensorwell_core.formats.contents import NO_NOTES, Contents, Notes, with_valid_keys
from tensorwell_core.formats.loading import open_file
from tensorwell_core.formats.paths import check_path, naming
from tensorwell_core.formats.progress import with_progress
from tensorwell_core.formats.saving import save_file
from tensorwell_core.members import group_contents
from tensorwell_core.operations import entries, groups
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Stream

if TYPE_CHECKING:
    from tensorwell._store import Store


class Value(NamedTuple):
    """Contents that are objects of this process, and not streams."""

    data: Any
    notes: Notes = NO_NOTES


def load(
    store: "Store", path: StrPath, name: str, ttl: float | None, device: DeviceLike
) -> Tensor | Group:
    with opened(path) as contents:
        return put(store, name, contents, check_path(path).name, ttl=ttl, device=device)


@contextmanager
def opened(path: StrPath) -> Iterator[Contents | Value]:
    """What a file holds, or a folder's checkpoint with its config."""
    file, config = check_path(path), {}
    if file.is_dir():
        with naming(file):
            file, config = checkpoints.find(file), checkpoints.read_config(file)
    if checkpoints.is_torch(file.name):
        yield Value(_torch_files.read(file), Notes(config))
        return
    with open_file(file) as (data, notes):
        yield Contents(data, notes._replace(attrs={**notes.attrs, **config}))


def put(
    store: "Store", name: str, contents: Contents | Value, label: str, **options: Any
) -> Tensor | Group:
    data, notes = contents
    if isinstance(contents, Contents):
        with with_progress(data, label) as streams:
            if isinstance(streams, Stream):
                return store.put(name, streams, **options)
            return store.put_group(name, streams, key=notes.key, **options)
    if not isinstance(data, Mapping):
        return store.put(name, data, **options)
    return store.put_group(name, with_valid_keys(data), **options)


def save(backend: Backend, name: str, path: StrPath, shard_size: int | str) -> None:
    found = backend.run(entries.Find.of(name=name))
    label = check_path(path).name
    if found is not None and found.role == "group":
        members, notes = group_contents(backend, backend.run(groups.GetGroup(prefix=name)))
        with with_progress(members, label) as streams:
            save_file(path, Contents(streams, notes), name, shard_size)
    else:
        with backend.reading(name) as stream, with_progress(stream, label) as counted:
            save_file(path, Contents(counted), name, shard_size)
