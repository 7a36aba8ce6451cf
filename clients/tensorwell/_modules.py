"""One copy of a module's weights for many processes. See Note [Hollow tensors]."""

import ctypes
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import torch

from tensorwell._group import Group
from tensorwell._hollow import NOTE, Hollowing, MissingNote, check_not_abandoned
from tensorwell._interop import identity
from tensorwell._module_memory import Block, blocks_of
from tensorwell._saving import Refused
from tensorwell_core.errors import Conflict, InvalidArgument

if TYPE_CHECKING:
    from tensorwell._store import Store

Module = TypeVar("Module", bound=torch.nn.Module)

_is_building = ContextVar("is_building", default=False)


def share_module(
    store: "Store", prefix: str, build: Callable[[], Module], key: str | None
) -> Module:
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise InvalidArgument("build must be a function that makes the module, such as a lambda")
    if _is_building.get():
        raise InvalidArgument("build cannot call share_module: share the parts or the whole")
    built: list[tuple[Module, list[Block]]] = []

    def load() -> dict[str, torch.Tensor]:
        hollowing = Hollowing()
        built.append(_build(build, hollowing))
        _, blocks = built[0]
        for block in blocks:
            if hollowing.is_hollow(block.tensors[0]):
                block.move_out()  # so that what stays hollow is what a later worker will find
        hollowing.fill_the_rest()
        return _members(blocks) | hollowing.notes

    group = store.once(prefix, load, key)
    if built:
        module, blocks = built.pop()
        _move(blocks, group.torch())
    else:
        module = _rebuild(build, group)
    if store.shared_memory:
        ctypes.CDLL(None).malloc_trim(0)  # or the C library keeps what was freed, for reuse
    return module


def _build(build: Callable[[], Module], hollowing: Hollowing) -> tuple[Module, list[Block]]:
    token = _is_building.set(True)
    try:
        module = hollowing.run(build)
        if not isinstance(module, torch.nn.Module):
            raise InvalidArgument(
                f"build must return a torch.nn.Module, not {type(module).__name__}"
            )
        blocks = blocks_of(module, hollowing.is_hollow)
        check_not_abandoned([block.tensors[0] for block in blocks])
    except Refused as refused:
        raise InvalidArgument(*refused.args) from refused
    finally:
        _is_building.reset(token)
    return module, blocks


def _rebuild(build: Callable[[], Module], group: Group) -> Module:
    stored = group.torch()
    notes = {key: stored.pop(key) for key in group if key.startswith(NOTE)}
    hollowing = Hollowing(notes)
    try:
        module, blocks = _build(build, hollowing)
        if differences := list(_differences(_members(blocks), stored)):
            more = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
            raise _mismatch(group, "; ".join(differences[:3]) + more)
        _move(blocks, stored)
        hollowing.fill_the_rest()
    except MissingNote as error:
        raise _mismatch(group, f"only this build needs the values of {error}") from None
    finally:
        hollowing.abandon()
    if 0 < len(hollowing.notes) < len(notes):
        raise _mismatch(group, "the first build read more of its tensors' values")
    return module


def _members(blocks: list[Block]) -> dict[str, torch.Tensor]:
    return {key: tensor for block in blocks for key, tensor in block.members().items()}


def _move(blocks: list[Block], stored: dict[str, torch.Tensor]) -> None:
    for block in blocks:
        block.move_to(stored[next(iter(block.members()))])


def _differences(ours: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> Iterator[str]:
    our_holders: dict[object, str] = {}
    stored_holders: dict[int, str] = {}
    for key, tensor in ours.items():
        if key not in stored:
            yield f"the group lacks {key!r}"
        elif _describe(tensor) != _describe(stored[key]):
            yield f"{key!r} is {_describe(tensor)} here and {_describe(stored[key])} there"
        else:
            here = our_holders.setdefault(identity(tensor), key)
            there = stored_holders.setdefault(id(stored[key]), key)
            if here != there:
                other, side = (here, "module") if here != key else (there, "group")
                yield f"{key!r} is tied to {other!r} only in the {side}"
    yield from (f"the module lacks {key!r}" for key in stored if key not in ours)


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _mismatch(group: Group, how: str) -> Conflict:
    return Conflict(
        f"build does not make the module that is stored as {group.prefix!r}: {how}. If the model "
        "has changed, pass a new key"
    )
