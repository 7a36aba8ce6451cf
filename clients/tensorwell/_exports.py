"""The calls that read a tensor's memory without any operator. See Note [Hollow tensors]."""

from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tensorwell import _saving
from tensorwell._prediction import is_dense, tensors_in

if TYPE_CHECKING:
    from tensorwell._hollow import Hollowing

_EXPORTS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)
_TEXTS = (torch.Tensor.__repr__, torch.Tensor.__format__)  # these switch dispatch modes off
_FROM_LISTS = (
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.Tensor.new_tensor,
    torch.Tensor.new,
)
_NUMBERS = (
    torch.Tensor.__float__,
    torch.Tensor.__int__,
    torch.Tensor.__index__,
    torch.Tensor.__bool__,
    torch.Tensor.__complex__,
)


class Exports(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, hollowing: "Hollowing") -> None:
        super().__init__()
        self._hollowing = hollowing

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _EXPORTS and is_dense(args[0]):
            self._hollowing.expose(args[0].untyped_storage())
        elif _skips_dispatch(function) and self._hollowing.is_hollow(args[0]):
            self._hollowing.fill(args[0].untyped_storage())
        elif function is torch.Tensor.data_ptr or function is torch.Tensor.untyped_storage:
            _saving.address_taken(self._hollowing, args[0])
        elif function is torch.Tensor.tolist:
            args = (self._true_copy(args[0]),)
        elif function in _FROM_LISTS:
            args = tuple(map(self._true_list, args))
            kwargs = {name: self._true_list(value) for name, value in (kwargs or {}).items()}
        return function(*args, **kwargs or {})

    def _true_list(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and tensors_in(value):  # a torch.Size must stay one
            return tree_map_only(torch.Tensor, self._true_copy, value)
        return value

    def _true_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._hollowing.is_hollow(tensor):
            tensor = tensor.detach().clone()
            self._hollowing.fill(tensor.untyped_storage())
        return tensor


def _skips_dispatch(function: Any) -> bool:
    """Numbers do so only at times, as while `torch.Tensor([...])` reads its list."""
    if function in _NUMBERS:
        return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))
    return function in _TEXTS
