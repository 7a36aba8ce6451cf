"""A module without its weights, from which each version of them gets a module of its own.

Nothing is ever swapped under a running request: it keeps its module, and the next gets another.
"""

import copy
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, Generic, NamedTuple, cast

import torch
from torch import nn

from tensorwell import _interop
from tensorwell._group import Group
from tensorwell._modules.blocks import tensors_of
from tensorwell._modules.weights import (
    Module,
    check_dense,
    contrast,
    have_same_bits,
    plain_key,
    run_build,
    summary,
    weights_of,
)
from tensorwell_core import arrays, dtypes
from tensorwell_core.errors import Conflict, InvalidArgument
from tensorwell_core.kernels import copying
from tensorwell_core.layout import contiguous


class _Slot(NamedTuple):
    """One parameter or buffer."""

    keys: list[str]
    """Several, if it is tied."""
    blank: torch.Tensor
    """Its class, shape and dtype, on the meta device."""
    device: torch.device
    default: torch.Tensor | None
    """What `build` gave a non-persistent buffer."""


class Template(Generic[Module]):
    def __init__(self, module: Module, build: Callable[[], Module]) -> None:
        """`module` is left as it is, and not kept."""
        self._build = build
        self._built = weakref.WeakSet(_owners(module))
        weights = _distinct_weights(module)
        persistent = set(map(id, module.state_dict(keep_vars=True).values()))
        self._slots = [
            _Slot(
                keys,
                _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")),
                tensor.device,
                None if id(tensor) in persistent or tensor.is_meta else tensor,
            )
            for tensor, keys in weights
        ]
        self._constants = _constants(module, [tensor for tensor, _ in weights])
        self._skeleton = self._weightless_copy(module, [tensor for tensor, _ in weights])
        self._empties = _empty_containers(self._skeleton)
        self.has_cycles = self._skeleton is None or self._copies_have_cycles()
        """Whether only the garbage collector can free one of its modules."""

    def module_of(self, group: Group) -> Module:
        """On the group's memory. `Conflict` says how the group does not fit."""
        with torch.inference_mode(False):
            weights = self._weights(group)
            return self._rebuilt(weights) if self._skeleton is None else self._copy(weights)

    def _weights(self, group: Group) -> list[torch.Tensor]:
        stored = {plain_key(key): tensor for key, tensor in group.torch().items()}
        differences: list[str] = []
        chosen = [_choose(slot, stored, differences) for slot in self._slots]
        known = {key for slot in self._slots for key in slot.keys}
        differences += (f"the module lacks {key!r}" for key in stored if key not in known)
        if differences:
            raise Conflict(
                f"version {group.version} of {group.prefix!r} does not fit the module that build "
                f"makes: {summary(differences)}"
            )
        return [
            _like(slot.blank, _converted(tensor, slot))
            for slot, tensor in zip(self._slots, chosen, strict=True)
        ]

    def _copy(self, weights: list[torch.Tensor]) -> Module:
        # Most of a module is empty tables of hooks, over which deepcopy would take its time.
        memo: dict[int, Any] = {id(empty): type(empty)() for empty in self._empties}
        memo |= self._constants
        memo |= {id(slot.blank): weight for slot, weight in zip(self._slots, weights, strict=True)}
        return cast(Module, copy.deepcopy(self._skeleton, memo))

    def _rebuilt(self, weights: list[torch.Tensor]) -> Module:
        module = run_build(self._build)
        if not self._built.isdisjoint(_owners(module)):
            raise InvalidArgument(
                "this module cannot be copied, as when a closure refers to it, so build must make "
                "a new one each time that it is called"
            )
        self._built.update(_owners(module))
        built = _distinct_weights(module)
        if [keys for _, keys in built] != [slot.keys for slot in self._slots]:
            raise InvalidArgument("build must make the same module each time that it is called")
        for (tensor, _), weight in zip(built, weights, strict=True):
            if tensor.is_meta:
                torch.utils.swap_tensors(tensor, weight)
            else:
                tensor.data = weight.data
        return module

    def _weightless_copy(self, module: Module, weights: list[torch.Tensor]) -> Module | None:
        """None if a copy would not stand alone. Then each version takes a call of `build`."""
        blanks = {id(old): slot.blank for old, slot in zip(weights, self._slots, strict=True)}
        try:
            skeleton: Module = copy.deepcopy(module, self._constants | blanks)
        except (TypeError, RuntimeError):  # it has a lock, say
            return None
        kept = {id(tensor) for tensor, _ in _distinct_weights(skeleton)}
        is_whole = kept == set(map(id, blanks.values()))  # a scripted module copies its own
        originals = {*blanks, *map(id, module.modules())}
        refers_back = not originals.isdisjoint(map(id, _reachable(skeleton)))
        return skeleton if is_whole and not refers_back else None

    def _copies_have_cycles(self) -> bool:
        blanks = [slot.blank for slot in self._slots]
        return bool(weakref.WeakSet(self._copy(blanks).modules()))


def _distinct_weights(module: nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    weights: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for key, tensor in weights_of(module).items():
        check_dense(key, tensor)
        weights.setdefault(id(tensor), (tensor, []))[1].append(key)
    own = set(map(id, (*module.parameters(), *module.buffers())))
    for tensor, keys in weights.values():
        if id(tensor) not in own:
            raise InvalidArgument(f"the module's state {keys[0]!r} is no parameter or buffer")
    return list(weights.values())


def _constants(module: nn.Module, weights: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Every other tensor that it refers to, by id. All versions share them."""
    own = set(map(id, weights))
    storages = {tensor.untyped_storage() for tensor in weights}
    names = {id(tensor): repr(name) for name, tensor in tensors_of(module)}
    tensors = (value for value in _reachable(module) if type(value) in (torch.Tensor, nn.Parameter))
    others: dict[int, Any] = {id(tensor): tensor for tensor in tensors if id(tensor) not in own}
    for identity, tensor in others.items():
        name = names.get(identity, "a tensor that the module refers to")
        if tensor.is_meta and identity in names:
            raise Conflict(f"no version can fit: {name} is no buffer, and build left it on meta")
        if tensor.layout == torch.strided and tensor.untyped_storage() in storages:
            raise InvalidArgument(
                f"{name} is a view of a weight, and would not follow it: take it in forward"
            )
    return others


def _choose(slot: _Slot, stored: dict[str, torch.Tensor], differences: list[str]) -> Any:
    found = {key: stored[key] for key in slot.keys if key in stored}
    if not found:
        if slot.default is None:
            differences.append(f"the group lacks {slot.keys[0]!r}")
        return slot.default
    (key, tensor), *tied = found.items()
    are_floats = tensor.is_floating_point() and slot.blank.is_floating_point()
    if tensor.shape != slot.blank.shape or not (are_floats or tensor.dtype == slot.blank.dtype):
        if slot.default is None:  # or it is a cache, which may have grown in the trainer
            differences.append(contrast(key, slot.blank, tensor))
        return slot.default
    for other_key, other in tied:
        if other is not tensor and not have_same_bits(tensor, other):
            differences.append(f"{other_key!r} is tied to {key!r} only in the module")
    return tensor


def _converted(tensor: torch.Tensor, slot: _Slot) -> torch.Tensor:
    """In the module's dtype and on its device. See Note [Torch's threads]."""
    if tensor.dtype != slot.blank.dtype:
        layout = contiguous(dtypes.resolve(slot.blank.dtype), tuple(tensor.shape))
        array = arrays.private(layout)
        copying.copy(array, _interop.to_array(tensor))
        tensor = _interop.to_torch(array, layout)
    return tensor if slot.device.type in ("cpu", "meta") else tensor.to(slot.device)


def _like(model: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` as a parameter or a buffer, with the model's class, flags and attributes."""
    is_parameter = isinstance(model, nn.Parameter)
    tensor = type(model)(data, model.requires_grad) if is_parameter else data.detach()
    vars(tensor).update(vars(model))
    return tensor


def _owners(module: nn.Module) -> Iterator[nn.Module]:
    return (part for part in module.modules() if [*part.parameters(False), *part.buffers(False)])


def _empty_containers(module: nn.Module | None) -> list[object]:
    parts = () if module is None else module.modules()
    values = (value for part in parts for value in vars(part).values())
    return [value for value in values if type(value) in (dict, OrderedDict, set) and not value]


def _reachable(start: object) -> Iterator[object]:
    """Through attributes, containers and closures, but not through globals."""
    seen, pending = {}, [start]
    while pending:
        value = pending.pop()
        if id(value) not in seen and not issubclass(type(value), type | ModuleType | FrameType):
            seen[id(value)] = value
            yield value
            pending += _referents(value)


def _referents(value: object) -> Iterable[object]:
    if type(value) is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if type(value) is weakref.ref:
        return (value(),)
    return gc.get_referents(value)
