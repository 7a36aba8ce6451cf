"""The storage of `torch(writable=True)`, which must stay the store's memory wherever it is sent.

torch's `multiprocessing` pickler moves a storage to a shared file of its own, in place. So ours
carry their origin, and the reducer for storages sends that instead, also for views and parameters.
They cannot be of a subclass: `torch.save` knows the storage of uint16 or float8 by its exact type.
"""

import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage


def tie(tensor: torch.Tensor, origin: Callable[[], torch.Tensor]) -> None:
    """`origin` pickles, and gives another tensor on the same memory."""
    storage = tensor.untyped_storage()
    storage.tensorwell_origin = origin
    storage.is_shared = lambda: True
    storage.share_memory_ = weakref.ref(storage)  # a call gives it as it is, and makes no cycle


def _reduce(storage: torch.UntypedStorage) -> Any:
    origin = getattr(storage, "tensorwell_origin", None)
    return reduce_storage(storage) if origin is None else (_map_again, (origin,))


def _map_again(origin: Callable[[], torch.Tensor]) -> torch.UntypedStorage:
    return origin().untyped_storage()


ForkingPickler.register(torch.UntypedStorage, _reduce)
