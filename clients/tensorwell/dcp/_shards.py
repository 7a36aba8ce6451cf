"""What the writer and the reader have in common."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorwell._async import AsyncStore
from tensorwell._store import Store
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.names import check_name


class NamedStorage:
    def __init__(self, store: Store | AsyncStore, name: str) -> None:
        self._store = store.blocking if isinstance(store, AsyncStore) else store
        if not isinstance(self._store, Store):
            raise InvalidArgument(f"expected a store, not {type(store).__name__}")
        self._name = check_name(name)

    def reset(self, checkpoint_id: Any = None) -> None:
        """torch's `checkpoint_id` is a name in the store."""
        if checkpoint_id is not None:
            self._name = check_name(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """A name alone does not say which store."""
        return False


def region(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[Any, ...]:
    """The index of a shard in its whole tensor. It gives a view even of a scalar."""
    return (*(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True)), ...)


def finished(result: object) -> torch.futures.Future:
    future = torch.futures.Future()
    future.set_result(result)
    return future
