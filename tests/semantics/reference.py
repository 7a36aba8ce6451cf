"""PyTorch as the reference. Each function amends one call, as docs/differences.md describes."""

import ctypes
from functools import cache

import numpy as np
import torch

REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError)


def storage_bytes(tensor):
    """The storage itself. `numpy()` would forbid it to grow."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    return np.frombuffer((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr()), "u1")


def offsets(tensor):
    """Each element's place in the storage, in row-major order."""
    places = np.array([tensor.storage_offset()])
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = np.add.outer(places, np.arange(size) * stride).ravel()
    return places


def _byte_places(tensor):
    return offsets(tensor)[:, None] * tensor.itemsize + np.arange(tensor.itemsize)


def elements(tensor):
    """One row of bytes for each element."""
    return storage_bytes(tensor)[_byte_places(tensor)]


def write(tensor, data):
    storage_bytes(tensor)[_byte_places(tensor).ravel()] = np.frombuffer(data, np.uint8)


def stand_in(tensor):
    """The same layout on a storage of its own, for calls that fail half-way."""
    copy = torch.empty(0, dtype=tensor.dtype)
    storage = tensor.untyped_storage().clone()
    return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def refuse(condition):
    if condition:
        raise RuntimeError("Tensorwell refuses this")


def check_distinct(target):
    refuse(len(np.unique(offsets(target))) < target.numel())


@cache
def _fill(dtype):
    return elements(torch.empty(1, dtype=dtype))[0]


def empty_strided(size, stride, **options):
    """The gaps are filled too."""
    refuse(min((*size, *stride), default=0) < 0)
    tensor = torch.empty_strided(size, stride, **options)
    memory = storage_bytes(tensor)
    memory[:] = np.resize(_fill(tensor.dtype), memory.size)
    return tensor


def resize_(tensor, size, **options):
    """A failure changes nothing, and growth makes room for every element and keeps every byte."""
    refuse(min(size, default=0) < 0)
    stand_in(tensor).resize_(size, **options)
    old = storage_bytes(tensor).copy()
    if options and tensor.shape == size:
        tensor.resize_(0)
    tensor.resize_(size, **options)
    if ragged := old.size % tensor.itemsize:
        storage_bytes(tensor)[old.size - ragged : old.size] = old[-ragged:]
    return tensor


def resize_as_(tensor, template, **options):
    if options.get("memory_format") == torch.preserve_format:
        strides = torch.empty(0).resize_as_(template.float(), **options).stride()
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        plain = strides == torch.empty(template.shape).stride()
        options["memory_format"] = torch.contiguous_format if plain else formats[template.ndim]
    return resize_(tensor, template.shape, **options)


def check_range(value, dtype):
    """At a size at which PyTorch does check."""
    refuse(dtype == torch.float8_e8m0fnu and isinstance(value, int) and value < 0)
    torch.empty(1 if dtype == torch.complex32 else 2, dtype=dtype).fill_(value)


def full(size, value, **options):
    tensor = torch.full(size, value, **options)
    check_range(value, tensor.dtype)
    return tensor


def linspace(start, end, steps, **options):
    """A dtype is available for every number of steps, or for none."""
    torch.linspace(start, end, 2, **options)
    return torch.linspace(start, end, steps, **options)


def tensor(data, dtype=None):
    """Floats are truncated for uint64, as for the other integers."""
    return (
        torch.tensor(data).to(dtype) if dtype == torch.uint64 else torch.tensor(data, dtype=dtype)
    )


def fill_(tensor, value):
    check_range(value, tensor.dtype)
    return tensor.fill_(value)


def snapshot(source):
    """The source, read whole before anything is written."""
    copy = torch.empty(source.shape, dtype=source.dtype)
    write(copy, elements(source).tobytes())
    return copy


def copy_(target, source):
    check_distinct(target)
    return target.copy_(snapshot(source))


def assign_(tensor, index, source):
    """One value is a fill, which may write an expanded target."""
    region = tensor[index]
    if not isinstance(source, torch.Tensor):
        fill_(region, source)
        return tensor
    if not region.ndim or source.ndim:
        check_distinct(region)
        tensor[index] = snapshot(source)
    else:
        value = snapshot(source).to(tensor.dtype)
        write(region, elements(value).tobytes() * region.numel())
    return tensor


def into(out, result, *, is_scalar_fill):
    """The one rule for `out=`."""
    refuse(out.shape != result.shape and out.numel())
    if out.shape != result.shape:
        resize_(out, result.shape)
    if not is_scalar_fill:
        check_distinct(out)
    write(out, elements(result).tobytes())
    return out


def unspecified(source, dtype):
    """The elements whose cast to `dtype` C leaves open, or whose bits PyTorch's CPU code picks."""
    source = snapshot(source).reshape(-1)
    if source.dtype == torch.bool:
        return elements(source)[:, 0] > 1
    is_real = dtype.is_floating_point or dtype.is_complex
    if source.dtype in (dtype, torch.bool) or dtype == torch.bool:
        return np.zeros(source.numel(), bool)
    values = source.to(torch.complex128).numpy()
    if is_real or not (source.is_floating_point() or source.is_complex()):
        return np.isnan(values)
    return ~(abs(values.real) < 2**31 - 200)
