"""`torch.load` in a later worker, which reads only what is small. See Note [Hollow tensors].

torch reads some small tensors without any operator, such as a generator's state or the positions
for a split, so those need their true bytes.
"""

import os
from functools import wraps
from typing import IO, Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorwell._prediction import LARGE_BYTES, bytes_of
from tensorwell._saving import running

_MARKED_BYTES = 64
_LEGACY_LENGTH_BYTES = 8

blanks: WeakSet[torch.UntypedStorage] = WeakSet()
"""The storages that were made without values."""

_load_archive = torch.serialization._load
_read_legacy_storage = torch.UntypedStorage._set_from_file


def _in_a_later_build() -> bool:
    hollowing = running.get()
    return hollowing is not None and not hollowing.is_first


def blank(storage: torch.UntypedStorage) -> torch.Tensor:
    """Begin a new storage with NaNs, so that it does not pass for weights. Returns its bytes."""
    blanks.add(storage)
    with _disable_current_modes():
        memory = bytes_of(storage)
        memory[:_MARKED_BYTES] = 0xFF
    return memory


class _SmallRecords:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: type) -> Any:
        if nbytes < LARGE_BYTES:
            return self._archive.get_storage_from_record(name, nbytes, kind)
        return blank(torch.UntypedStorage(nbytes))


@wraps(_load_archive)
def _load(archive: Any, *args: Any, **kwargs: Any) -> Any:
    return _load_archive(
        _SmallRecords(archive) if _in_a_later_build() else archive, *args, **kwargs
    )


def _set_from_file(storage: torch.UntypedStorage, file: IO[bytes], *args: Any) -> Any:
    """The format before the archive has each storage's length and then its bytes."""
    if not _in_a_later_build() or storage.nbytes() < LARGE_BYTES:
        return _read_legacy_storage(storage, file, *args)
    file.seek(_LEGACY_LENGTH_BYTES + storage.nbytes(), os.SEEK_CUR)
    blank(storage)
    return storage


# torch.load calls these, also for those who did `from torch import load`.
torch.serialization._load = _load
torch.UntypedStorage._set_from_file = _set_from_file
