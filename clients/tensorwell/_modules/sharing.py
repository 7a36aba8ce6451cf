"""One copy of a module's weights for many processes, each of which builds the module."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from tensorwell import _once
from tensorwell._group import Group, find_group
from tensorwell._modules import weights
from tensorwell._modules.blocks import Block, blocks_of
from tensorwell._modules.weights import Module
from tensorwell._session import Session
from tensorwell_core.errors import Conflict
from tensorwell_core.names import check_name
from tensorwell_core.operations import fields

Moves = list[tuple[Block, torch.Tensor]]

_RETRY_SECONDS = 0.02


def share_module(
    session: Session, prefix: str, build: Callable[[], Module], key: str | None
) -> Module:
    weights.check_build(build)
    prefix, key = check_name(prefix), None if key is None else fields.key(key)
    is_read_only = session.address.read_only  # it may claim nothing, so it waits for nobody
    with nullcontext() if is_read_only else _own_turn(session, prefix):
        module = weights.run_build(build)
        blocks = blocks_of(module)
        while (moves := _plan(session, prefix, blocks, key)) is None:
            pass
        for block, memory in moves:
            block.move_to(memory)
        weights.return_freed_memory(session)
    return module


@contextmanager
def _own_turn(session: Session, prefix: str) -> Iterator[None]:
    """So that there is one private copy at a time."""
    while True:
        with _once.turn(session, prefix) as ours:
            if ours:
                yield
                return
        time.sleep(_RETRY_SECONDS)


def _plan(session: Session, prefix: str, blocks: list[Block], key: str | None) -> Moves | None:
    """Where the blocks go, once published if need be. None if the name changed meanwhile."""
    group = find_group(session, prefix)
    if group is not None:
        if key is None:
            moves = _equal_blocks(blocks, group.torch())
            if 2 * _nbytes(block for block, _ in moves) >= _nbytes(blocks):
                return moves
            _once.check_replaceable(group, "has other weights than build makes")
        elif _once.suits(group, key):
            return _all_blocks(blocks, group)
    group = _once.replace(session, prefix, _members(blocks), key, _once.version_of(group))
    return None if group is None else _all_blocks(blocks, group)


def _nbytes(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _equal_blocks(blocks: list[Block], stored: dict[str, torch.Tensor]) -> Moves:
    moves = {}  # by memory, since two blocks on one would be tied
    for block in blocks:
        key, ours = next(iter(block.members().items()))
        if key in stored and weights.have_same_bits(ours, stored[key]):
            moves[id(stored[key])] = block, stored[key]
    return list(moves.values())


def _all_blocks(blocks: list[Block], group: Group) -> Moves:
    stored = group.torch()
    if differences := list(_differences(_members(blocks), stored)):
        raise Conflict(
            f"build does not make the module that is stored as {group.prefix!r}: "
            f"{weights.summary(differences)}. If the model has changed, pass a new key"
        )
    return [(block, stored[next(iter(block.members()))]) for block in blocks]


def _members(blocks: list[Block]) -> dict[str, torch.Tensor]:
    return {key: tensor for block in blocks for key, tensor in block.members().items()}


def _differences(ours: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> Iterator[str]:
    our_holders: dict[int, str] = {}
    stored_holders: dict[int, str] = {}
    for key, tensor in ours.items():
        if key not in stored:
            yield f"the group lacks {key!r}"
        elif (tensor.dtype, tensor.shape) != (stored[key].dtype, stored[key].shape):
            yield weights.contrast(key, tensor, stored[key])
        else:
            here = our_holders.setdefault(id(tensor), key)
            there = stored_holders.setdefault(id(stored[key]), key)
            if here != there:
                other, side = (here, "module") if here != key else (there, "group")
                yield f"{key!r} is tied to {other!r} only in the {side}"
    yield from (f"the module lacks {key!r}" for key in stored if key not in ours)
