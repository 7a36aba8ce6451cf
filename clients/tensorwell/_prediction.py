"""What a torch operator would return, worked out without touching any data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorwell_core.limits import KiB

Arguments = dict[str, Any]

LARGE_BYTES = 16 * KiB
"""From here on, a later worker does not make a tensor's values."""


def predict(operator: Any, arguments: Arguments) -> Any:
    """The result as meta tensors, or None if it depends on values."""
    try:
        result = _elementwise(operator, arguments)
        if result is None:
            result = call(operator, _on_meta(arguments))
    except Exception:  # if the call itself is wrong, the first worker's real one will say so
        return None
    leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
    return result if leaves and all(map(is_dense, leaves)) else None


def by_name(operator: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def call(operator: Any, arguments: Arguments) -> Any:
    keywords = dict(arguments)
    names = [argument.name for argument in operator._schema.arguments if not argument.kwarg_only]
    positional = [keywords.pop(name) for name in names if name in keywords]
    return operator(*positional, **keywords)


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_dense(value: object) -> bool:
    """Whether it is a tensor whose elements lie in a storage, where its strides say."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_large(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes >= LARGE_BYTES


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _elementwise(operator: Any, arguments: Arguments) -> torch.Tensor | None:
    """The usual cases, since most meta kernels import torch's compiler, at 70 MB a process."""
    inputs = tensors_in(arguments)
    usual_orders = (None, torch.preserve_format, torch.contiguous_format)
    if arguments.get("memory_format") not in usual_orders or "stride" in arguments:
        return None
    if "size" in arguments and not inputs:
        shape, arguments = arguments["size"], arguments | {"size": [0]}
    elif _keeps_shape(operator) and all(tensor.is_contiguous() for tensor in inputs):
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    else:
        return None

    def no_elements(tensor: torch.Tensor) -> torch.Tensor:
        # Beside others, a tensor with no dimensions has less say in the result's dtype.
        return torch.ones(() if shape and not tensor.ndim else (0,), dtype=tensor.dtype)

    sample = call(operator, _map_tensors(no_elements, arguments))
    return torch.empty(shape, dtype=sample.dtype, device="meta") if is_dense(sample) else None


def _keeps_shape(operator: Any) -> bool:
    is_elementwise = torch.Tag.pointwise in operator.tags or operator._schema.name.endswith("_like")
    return is_elementwise and not operator._schema.is_mutable


def _on_meta(arguments: Arguments) -> Arguments:
    def twin(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    moved = _map_tensors(twin, arguments)
    return moved | {"device": torch.device("meta")} if "device" in moved else moved


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments) -> Arguments:
    changed: Arguments = tree_map_only(torch.Tensor, change, arguments)
    return changed
