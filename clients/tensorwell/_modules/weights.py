"""A module's weights: finding them, comparing them, and saying how they differ.

Note [Torch's threads]
    A process that has run any parallel torch operator cannot fork: the child's first one waits for
    OpenMP threads that it does not have. A server that forks its workers must be free to call us
    first, so we give torch only views to make. Whatever touches elements is done in NumPy.
"""

import ctypes
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from tensorwell import _interop
from tensorwell._session import Session
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import copying

Module = TypeVar("Module", bound=torch.nn.Module)

_SHOWN_DIFFERENCES = 3
# What torch's wrappers add to keys.
_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"


def check_build(build: object) -> None:
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise InvalidArgument("build must be a function that makes the module, such as a lambda")


def run_build(build: Callable[[], Module]) -> Module:
    module = build()
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgument(f"build must return a torch.nn.Module, not {type(module).__name__}")
    return module


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, and the buffers that it leaves out: a module made on meta needs those too."""
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgument(
            f"expected a torch.nn.Module, not {type(module).__name__}; put_group takes a state dict"
        )
    module = _unwrapped(module)
    weights = module.state_dict(keep_vars=True)
    persistent = set(map(id, weights.values()))
    buffers = module.named_buffers(remove_duplicate=False)
    weights |= {key: buffer for key, buffer in buffers if id(buffer) not in persistent}
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise InvalidArgument(f"the module's state {key!r} is no tensor; put_state stores that")
    return {plain_key(key): tensor for key, tensor in weights.items()}


def plain_key(key: str) -> str:
    """The same whether or not the module, or parts of it, are compiled or checkpointed."""
    return key.replace(f"{_COMPILED}.", "").replace(f"{_CHECKPOINTED}.", "")


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Trainers nest `torch.compile` and data parallelism in either order."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(module.module)
    children = dict(module.named_children())
    return _unwrapped(children[_COMPILED]) if list(children) == [_COMPILED] else module


def return_freed_memory(session: Session) -> None:
    """Or the C library keeps a private copy's pages, for reuse."""
    if session.backend.maps_memory:
        ctypes.CDLL(None).malloc_trim(0)


def check_dense(name: str, tensor: torch.Tensor) -> None:
    """Its elements must lie in a storage, where its strides say."""
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgument(f"{name!r} is still lazy: call the module once in build")
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_neg()
    if is_special or tensor.layout != torch.strided or _interop.is_wrapper(tensor):
        raise InvalidArgument(f"{name!r} is not a dense tensor, and only those can be shared")


def have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """So NaN equals itself, and -0.0 is not 0.0. See Note [Torch's threads]."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    ours, theirs = (copying.chunks(_interop.to_array(tensor)) for tensor in (one, other))
    return all(
        np.array_equal(np.frombuffer(left, np.uint8), np.frombuffer(right, np.uint8))
        for left, right in zip(ours, theirs, strict=True)
    )


def contrast(key: str, ours: torch.Tensor, stored: torch.Tensor) -> str:
    return f"{key!r} is {_describe(ours)} in the module and {_describe(stored)} in the group"


def summary(differences: list[str]) -> str:
    hidden = len(differences) - _SHOWN_DIFFERENCES
    more = f", and {hidden} more" if hidden > 0 else ""
    return "; ".join(differences[:_SHOWN_DIFFERENCES]) + more


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
