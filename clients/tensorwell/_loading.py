"""`torch.load` in a later worker, which reads only what is small. See Note [Hollow tensors].

torch reads some small tensors without any operator, such as a generator's state or the positions
for a split, so those need their true bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorwell._prediction import LARGE_BYTES, bytes_of

_is_sparing = ContextVar("is_sparing", default=False)
_load_archive = torch.serialization._load


@contextmanager
def sparingly() -> Iterator[None]:
    token = _is_sparing.set(True)
    try:
        with torch.serialization.skip_data():  # for the format that is no archive
            yield
    finally:
        _is_sparing.reset(token)


class _SmallRecords:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: type) -> Any:
        if nbytes < LARGE_BYTES:
            return self._archive.get_storage_from_record(name, nbytes, kind)
        with _disable_current_modes():
            return bytes_of(torch.UntypedStorage(nbytes))


@wraps(_load_archive)
def _load(archive: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_sparing.get():
        return _load_archive(archive, *args, **kwargs)
    state = torch.serialization._serialization_tls
    skipped, state.skip_data = state.skip_data, False
    try:
        return _load_archive(_SmallRecords(archive), *args, **kwargs)
    finally:
        state.skip_data = skipped


# torch.load calls this, also for those who did `from torch import load`.
torch.serialization._load = _load
