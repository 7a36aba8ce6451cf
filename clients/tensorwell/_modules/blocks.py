"""A module's tensors as the members of a group, and back."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from tensorwell._modules.weights import check_dense
from tensorwell_core.errors import InvalidArgument

# The widest element: a block that begins at a multiple of it keeps all its tensors aligned.
_ALIGNMENT = 16


@dataclass
class Block:
    """Bytes that one or more tensors read. Sharing these keeps strides, ties and overlaps."""

    begin: int
    end: int
    named: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.end - self.begin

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
        for tensor in {id(tensor): tensor for tensor in self.named.values()}.values():
            offset = (_span(tensor)[0] - self.begin) // tensor.itemsize
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty(0, dtype=tensor.dtype, device="cpu")
                moved.set_(storage, offset, tensor.shape, tensor.stride())
                tensor.data = moved.conj() if tensor.is_conj() else moved

    def _bytes(self) -> torch.Tensor:
        storage = next(iter(self.named.values())).untyped_storage()
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        return empty.set_(storage, self.begin, (self.nbytes,))

    def _is_whole(self, tensor: torch.Tensor) -> bool:
        is_plain = tensor.is_contiguous() and not tensor.is_conj()
        return is_plain and _span(tensor) == (self.begin, self.end)


def blocks_of(module: torch.nn.Module) -> list[Block]:
    """In the module's order."""
    named = {name: _checked(name, tensor) for name, tensor in tensors_of(module)}
    by_storage: dict[object, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, tensor in named.items():
        if tensor.numel():
            by_storage[tensor.untyped_storage()].append((name, tensor))
    blocks = [block for tensors in by_storage.values() for block in _merge(tensors)]
    position = {name: index for index, name in enumerate(named)}
    return sorted(blocks, key=lambda block: min(map(position.__getitem__, block.named)))


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers under all their names, then tensors in attributes and containers."""
    return _walk(module, "", set())


def _merge(tensors: list[tuple[str, torch.Tensor]]) -> list[Block]:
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
        block.named[name] = tensor
    return blocks


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in steps)
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def _walk(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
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
    check_dense(name, tensor)
    if not tensor.is_cpu:
        raise InvalidArgument(
            f"{name!r} is on the {tensor.device} device: build the module on the CPU"
        )
    return tensor
