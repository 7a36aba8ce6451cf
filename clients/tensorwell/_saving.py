"""A `build` that saves its weights. See Note [Hollow tensors].

Savers read memory without any operator, so a later worker's would write hollow bytes. A save to a
path is refused there, before the file is opened. A save to memory, or to a file that `build` has
opened and so emptied already, counts as a look at the values.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from tensorwell._hollow import Hollowing

_TO_A_PATH = {
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "save_pretrained"),  # removes old shards before it writes
}
_TO_MEMORY = {("safetensors.torch", "save")}

running: ContextVar["Hollowing | None"] = ContextVar("running", default=None)


class Refused(BaseException):
    """`InvalidArgument` on its way out of a build, past the `except Exception` of libraries."""


@contextmanager
def watching(hollowing: "Hollowing") -> Iterator[None]:
    token = running.set(hollowing)
    try:
        yield
    finally:
        running.reset(token)


def address_taken(hollowing: "Hollowing", tensor: torch.Tensor) -> None:
    """Loaders take addresses too, to find ties, so only the caller tells a save."""
    callers = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        for frame, _ in walk_stack(sys._getframe())
    }
    if callers & _TO_A_PATH:
        _refuse_if_later(hollowing)
    elif callers & _TO_MEMORY:
        hollowing.fill(tensor.untyped_storage())


def _refuse_if_later(hollowing: "Hollowing", saved: object = None) -> None:
    if not hollowing.is_first:
        raise Refused(
            "build saves a checkpoint, but in this worker the weights have no values until build "
            "returns: save the module that share_module returns instead"
        )


def _before_torch_save(hollowing: "Hollowing", file: object) -> None:
    hollowing.saves_are_looks = not isinstance(file, str | os.PathLike)
    if not hollowing.saves_are_looks:
        _refuse_if_later(hollowing)


def _before_storage_is_saved(storage: torch.UntypedStorage) -> None:
    hollowing = running.get()
    if hollowing and hollowing.saves_are_looks:
        hollowing.fill(storage)


def _precede(owner: object, name: str, check: Callable[..., None]) -> None:
    """Outside a build, the function stays as it was."""
    function = getattr(owner, name)

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if hollowing := running.get():
            check(hollowing, *args[:1])
        return function(*args, **kwargs)

    setattr(owner, name, checked)


# torch.save calls this first, also for those who did `from torch import save`.
_precede(torch.serialization, "_check_save_filelike", _before_torch_save)
_precede(torch.jit.RecursiveScriptModule, "save", _refuse_if_later)
_precede(torch.export, "save", _refuse_if_later)
# Every storage that is saved gets offered to each tagger, until one names its device.
torch.serialization.register_package(0, _before_storage_is_saved, lambda storage, location: None)
