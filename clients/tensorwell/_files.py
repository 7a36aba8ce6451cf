"""Loading and saving. Paths are the caller's, also when the store is remote."""

from typing import TYPE_CHECKING

from tensorwell._group import Group
from tensorwell._tensor import Tensor
from tensorwell._types import DeviceLike
from tensorwell_core.backend import Backend
from tensorwell_core.formats.files import check_path, open_file, save_file
from tensorwell_core.formats.progress import with_progress
from tensorwell_core.members import member_streams
from tensorwell_core.operations import entries, groups
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Stream

if TYPE_CHECKING:
    from tensorwell._store import Store


def load(
    store: "Store", path: StrPath, name: str, ttl: float | None, device: DeviceLike
) -> Tensor | Group:
    with open_file(path) as opened, with_progress(opened, check_path(path).name) as contents:
        if isinstance(contents, Stream):
            return store.put(name, contents, ttl=ttl, device=device)
        return store.put_group(name, contents, ttl=ttl, device=device)


def save(backend: Backend, name: str, path: StrPath, shard_size: int | str) -> None:
    found = backend.run(entries.Find.of(name=name))
    label = check_path(path).name
    if found is not None and found.role == "group":
        group = backend.run(groups.GetGroup(prefix=name))
        with with_progress(member_streams(backend, group), label) as members:
            save_file(path, members, name, shard_size)
    else:
        with backend.reading(name) as stream, with_progress(stream, label) as contents:
            save_file(path, contents, name, shard_size)
