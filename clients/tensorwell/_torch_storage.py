"""The storage of `torch(writable=True)`, which must stay the store's memory wherever it is sent.

torch's `multiprocessing` pickler moves a plain storage to a shared file of its own, in place. It
finds its reducers by exact type, so it leaves this class to ours, also for views and parameters.
"""

from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from tensorwell_core.errors import InvalidArgument

if TYPE_CHECKING:
    from tensorwell._tensor import Tensor


class StoreMemory(torch.UntypedStorage):  # type: ignore[misc]
    origin: "Tensor"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """torch makes a copy by calling the original's class, and a copy is not the store's."""
        return torch.UntypedStorage(*args, **kwargs)

    def is_shared(self) -> bool:
        return True

    def share_memory_(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        """Only the dtypes for which torch has no typed storage come here, such as uint16."""
        raise InvalidArgument(
            "torch cannot save a tensor of this dtype from writable=True; save its clone()"
        )


def tie(tensor: torch.Tensor, origin: "Tensor") -> None:
    """Mark the storage of what `origin.torch(writable=True)` gave."""
    storage = tensor.untyped_storage()
    storage.__class__ = StoreMemory
    storage.origin = origin


def _map_again(origin: "Tensor") -> torch.UntypedStorage:
    return origin.torch(writable=True).untyped_storage()


ForkingPickler.register(StoreMemory, lambda storage: (_map_again, (storage.origin,)))
