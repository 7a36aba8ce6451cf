"""TorchRL's replay buffer on a table, which processes share with its priorities."""

import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data.replay_buffers import Sampler, Storage, TensorDictReplayBuffer, Writer

from tensorwell._rows import Rows
from tensorwell._table import Table
from tensorwell_core import dtypes
from tensorwell_core.errors import InvalidArgument, NotFound
from tensorwell_core.layout import Shape

__all__ = ["TableReplayBuffer", "fields_of"]

_ADDED_BY_SAMPLING = ("index", "priority_weight")


def fields_of(example: TensorDictBase) -> dict[str, tuple[str, Shape]]:
    """The fields of a table for rows like these. The parts of a nested key are joined by `/`."""
    return {
        key: (dtypes.resolve(value.dtype).name, tuple(value.shape[example.batch_dims :]))
        for key, value in _flat(example).items()
    }


class TableReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A `TensorDictReplayBuffer` whose `"index"` holds the ids of a table's rows.

    With `alpha`, it draws in proportion to `(priority + eps) ** alpha`, and `"priority_weight"` is
    each row's importance weight to the power `beta`, divided by the largest in the batch. Other
    keywords, such as `batch_size` and `transform`, are TorchRL's.
    """

    def __init__(
        self,
        table: Table,
        *,
        alpha: float | None = None,
        beta: float = 1.0,
        eps: float = 1e-8,
        priority_key: str = "td_error",
        **options: Any,
    ) -> None:
        self.table = table
        options.setdefault("collate_fn", _as_it_is)
        super().__init__(
            storage=_Storage(table),
            writer=_Writer(table, priority_key),
            sampler=_Sampler(table, alpha, beta, eps),
            priority_key=priority_key,
            **options,
        )

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        priority = data.get(self.priority_key, None)
        if priority is not None and self.sampler.alpha is not None:
            self.update_priority(data["index"], priority)

    def share(self, shared: bool = True) -> Self:
        """It is shared already, and TorchRL's own locks would stay taken by a killed process."""
        super().share(False)
        return self

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        # Other processes cannot wake TorchRL's wait, but with an event it looks every 0.1 s.
        event = cancel_event or threading.Event()
        return bool(super().wait_until_sampleable(min_items, timeout, event))


class _KeptInTheStore:
    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidArgument(
            "a table's rows are only added: use store.save, store.load or store.delete on its name"
        )

    state_dict = load_state_dict = dumps = loads = set = _empty = _refuse


class _Storage(_KeptInTheStore, Storage):  # type: ignore[misc]
    def __init__(self, table: Table) -> None:
        super().__init__(table.rows)
        self.table = table
        self.drawn: tuple[torch.Tensor, Rows] | None = None
        """The sampler's index and its rows, which may be overwritten before `get` asks for them."""

    def get(self, index: Any) -> TensorDictBase:
        """Rows by their ids. A slice or a negative integer counts the rows held."""
        drawn, self.drawn = self.drawn, None
        if drawn and index is drawn[0]:
            return _nested(drawn[1])
        if isinstance(index, slice) or (isinstance(index, int) and index < 0):
            try:
                return self._read(np.asarray(self._ids()[index], np.int64))
            except NotFound:  # a writer has just displaced one
                return _nested(self.table.latest(self.max_size))[index]
        return self._read(index)

    def contains(self, item: int) -> bool:
        return int(item) in self._ids()

    def _ids(self) -> range:
        status = self.table.status()
        return range(status.next_id - status.length, status.next_id)

    def _read(self, ids: Any) -> TensorDictBase:
        return _nested(self.table.read(np.ravel(ids))).reshape(np.shape(ids))

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[TensorDictBase]:
        yield from self.get(slice(None))


class _Writer(_KeptInTheStore, Writer):  # type: ignore[misc]
    def __init__(self, table: Table, priority_key: str) -> None:
        super().__init__()
        self._table = table
        self._not_stored = {priority_key, *_ADDED_BY_SAMPLING} - table.fields.keys()

    @property
    def _write_count(self) -> int:
        return self._table.status().next_id

    def add(self, data: TensorDictBase) -> int:
        return self._table.add(self._stored(data))

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        return torch.from_numpy(self._table.extend(self._stored(data)))

    def _stored(self, data: TensorDictBase) -> dict[str, torch.Tensor]:
        return {key: value for key, value in _flat(data).items() if key not in self._not_stored}


class _Sampler(_KeptInTheStore, Sampler):  # type: ignore[misc]
    requires_shared_state = False

    def __init__(self, table: Table, alpha: float | None, beta: float, eps: float) -> None:
        self._table, self.alpha, self.beta, self.eps = table, alpha, beta, eps

    def sample(self, storage: _Storage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        seed = int(torch.randint(1 << 62, (), generator=self._rng))
        rows = self._table.sample(batch_size, seed, prioritized=self.alpha is not None)
        index = torch.from_numpy(rows.ids)
        storage.drawn = (index, rows)
        if self.alpha is None:
            return index, {}
        chances = torch.from_numpy(rows.probabilities)
        return index, {"priority_weight": ((chances.min() / chances) ** self.beta).float()}

    def update_priority(self, index: Any, priority: Any, *, storage: object = None) -> None:
        """A row that has several values gets the largest."""
        index, priority = torch.as_tensor(index), torch.as_tensor(priority).detach().double()
        count = len(index) if index.ndim else 1
        if self.alpha is not None and count:
            largest = (
                priority.reshape(count, -1).amax(1) if priority.numel() > 1 else priority.sum()
            )
            self._table.set_priorities(
                index.reshape(count, -1)[:, 0], (largest + self.eps) ** self.alpha
            )


def _flat(data: TensorDictBase) -> dict[str, torch.Tensor]:
    leaves = data.items(include_nested=True, leaves_only=True)
    return {key if isinstance(key, str) else "/".join(key): value for key, value in leaves}


def _nested(rows: Rows) -> TensorDictBase:
    leaves = {tuple(key.split("/")): value for key, value in rows.torch().items()}
    return TensorDict(leaves, batch_size=[len(rows.ids)])


def _as_it_is(batch: TensorDictBase) -> TensorDictBase:
    return batch
