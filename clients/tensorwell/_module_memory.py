"""A module's tensors as the members of a group, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from tensorwell._prediction import bytes_of, is_dense
from tensorwell_core.errors import InvalidArgument

# The widest element: a block that begins at a multiple of it keeps all its tensors aligned.
_ALIGNMENT = 16


@dataclass
class Block:
    """Bytes that one or more tensors read. Sharing these keeps strides, ties and overlaps."""

    begin: int
    end: int
    named: dict[str, torch.Tensor] = field(default_factory=dict)
    bases: list[torch.Tensor] = field(default_factory=list)
    """What the named ones are views of. Left behind, these would keep the private memory."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        distinct = {id(tensor): tensor for tensor in (*self.named.values(), *self.bases)}
        return list(distinct.values())

    def members(self) -> dict[str, torch.Tensor]:
        """One tensor under a key for each name. A key says so if its tensor lies otherwise."""
        whole = next(filter(self._is_whole, self.named.values()), None)
        stored = self._bytes() if whole is None else whole.data.as_subclass(torch.Tensor)
        members = {}
        for name, tensor in self.named.items():
            is_plain = (tensor.shape, tensor.dtype) == (stored.shape, stored.dtype)
            place = f"{tensor.dtype}{list(tensor.shape)} by {tensor.stride()}"
            place += f" at {_span(tensor)[0] - self.begin}"
            members[name if is_plain and self._is_whole(tensor) else f"{name} as {place}"] = stored
        return members

    def move_to(self, memory: torch.Tensor) -> None:
        """Point the tensors at other bytes. Each stays the object it was, with all its flags."""
        storage = memory.untyped_storage()
        for tensor in self.tensors:
            offset = (_span(tensor)[0] - self.begin) // tensor.itemsize
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty(0, dtype=tensor.dtype, device="cpu")
                moved.set_(storage, offset, tensor.shape, tensor.stride())
                moved = moved.conj() if tensor.is_conj() else moved
                tensor.data = moved._neg_view() if tensor.is_neg() else moved
        self.begin, self.end = 0, self.end - self.begin

    def move_out(self) -> None:
        """Leave the storage, to a copy of its bytes."""
        self.move_to(self._bytes().clone())

    def _bytes(self) -> torch.Tensor:
        return bytes_of(self.tensors[0].untyped_storage())[self.begin : self.end]

    def _is_whole(self, tensor: torch.Tensor) -> bool:
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return is_plain and _span(tensor) == (self.begin, self.end)


def blocks_of(module: torch.nn.Module, is_own: Callable[[torch.Tensor], bool]) -> list[Block]:
    """In the module's order. `is_own` says whose base may move with it."""
    named = {name: _checked(name, tensor) for name, tensor in _walk(module, "", set())}
    by_storage: dict[object, list[tuple[str | None, torch.Tensor]]] = defaultdict(list)
    for name, tensor in named.items():
        if tensor.numel():
            by_storage[tensor.untyped_storage()].append((name, tensor))
            if tensor._base is not None and is_own(tensor._base):
                by_storage[tensor._base.untyped_storage()].append((None, tensor._base))
    blocks = [block for tensors in by_storage.values() for block in _merge(tensors) if block.named]
    position = {name: index for index, name in enumerate(named)}
    return sorted(blocks, key=lambda block: min(map(position.__getitem__, block.named)))


def _merge(tensors: list[tuple[str | None, torch.Tensor]]) -> list[Block]:
    """Tensors that only lie side by side, as in a mapped checkpoint, get a block each."""
    blocks: list[Block] = []
    for name, tensor in sorted(tensors, key=lambda pair: _span(pair[1])[0]):
        begin, end = _span(tensor)
        if not blocks or begin >= blocks[-1].end:
            blocks.append(Block(begin, end))
        block = blocks[-1]
        block.end = max(block.end, end)
        if (begin - block.begin) % tensor.itemsize:
            block.begin -= block.begin % _ALIGNMENT
        if name is None:
            block.bases.append(tensor)
        else:
            block.named[name] = tensor
    return blocks


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in steps)
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def _walk(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers under all their names, then tensors in attributes and containers."""
    if id(value) in seen:
        return
    if isinstance(value, torch.Tensor):
        seen.add(id(value))
        yield path, value
    elif isinstance(value, torch.nn.Module):
        parts = {
            name: part for name, part in value.named_modules(prefix=path) if id(part) not in seen
        }
        registered = [
            *value.named_parameters(path, remove_duplicate=False),
            *value.named_buffers(path, remove_duplicate=False),
        ]
        seen.update(map(id, [*parts.values(), *(tensor for _, tensor in registered)]))
        yield from registered
        for prefix, part in parts.items():
            for name, attribute in vars(part).items():
                yield from _walk(attribute, f"{prefix}.{name}".lstrip("."), seen)
    elif isinstance(value, list | tuple | dict):
        seen.add(id(value))
        # By position, since a dict's keys may be anything.
        for index, item in enumerate(value.values() if isinstance(value, dict) else value):
            yield from _walk(item, f"{path}[{index}]", seen)


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgument(f"{name!r} is still lazy: call the module once in build")
    if not is_dense(tensor):
        raise InvalidArgument(f"{name!r} is not a dense tensor, and only those can be shared")
    if not tensor.is_cpu:
        raise InvalidArgument(
            f"{name!r} is on the {tensor.device} device: build the module on the CPU"
        )
    return tensor
