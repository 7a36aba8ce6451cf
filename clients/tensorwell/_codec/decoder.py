"""From MessagePack to a value. Anyone who can write to a store can write these bytes."""

from collections import Counter, OrderedDict
from typing import Any

import numpy as np
from msgspec import msgpack

from tensorwell import _interop
from tensorwell._codec.tags import VECTORS, Tag
from tensorwell_core import arrays, dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, TensorwellError
from tensorwell_core.layout import contiguous

MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    AttributeError,
    RuntimeError,
    SystemError,
)
"""What msgspec, NumPy and torch raise for wrong contents, or for nesting without end."""

_inline_array = msgpack.Decoder(tuple[str, tuple[int, ...], bytearray]).decode


class Decoder:
    """An array in the encoding becomes a private copy, since it lies at any alignment."""

    def decode(self, data: bytes | memoryview, name: str = "value") -> Any:
        try:
            return self._nested(data)
        except MALFORMED as error:
            raise explained(error, name) from None

    def extension(self, code: int, data: memoryview) -> Any:
        vector = VECTORS.get(code)
        if vector is not None:
            return np.frombuffer(bytearray(data), vector)
        return _READERS[code](self, data)

    def member(self, tag: Tag, key: str) -> Any:
        raise ValueError("only a state can refer to members of its group")

    def tensor(self, array: Array) -> Any:
        return _interop.to_torch(array, arrays.layout_of(array))

    def of_torch(self, tag: Tag, contents: Any) -> Any:
        import torch

        if tag is Tag.TORCH_SIZE:
            return torch.Size(contents)
        if tag is Tag.TORCH_DEVICE:
            return torch.device(str(contents))
        if tag is Tag.TORCH_DTYPE:
            if not isinstance(dtype := vars(torch).get(contents), torch.dtype):
                raise ValueError("it names a dtype that torch lacks")
            return dtype
        import tensordict

        if tag is Tag.NON_TENSOR:
            data, batch_size = contents
            return tensordict.NonTensorData(data, batch_size=batch_size)
        items, batch_size, names, on_a_device = contents
        device = "cpu" if on_a_device else None
        return tensordict.TensorDict(dict(items), batch_size, device=device, names=names or None)

    def _nested(self, data: bytes | memoryview) -> Any:
        return msgpack.decode(data, ext_hook=self.extension)


def explained(error: Exception, name: str) -> Exception:
    if isinstance(error, TensorwellError) and not isinstance(error, InvalidArgument):
        return error
    return InvalidArgument(f"{name} cannot be decoded: {type(error).__name__}: {error!s:.300}")


def _array(data: memoryview) -> Array:
    name, shape, contents = _inline_array(data)
    layout = contiguous(dtypes.resolve(name), shape)
    return np.frombuffer(contents, layout.dtype.numpy).reshape(shape)


def _ordered_dict(decoder: Decoder, data: memoryview) -> Any:
    items, metadata = decoder._nested(data)
    ordered: Any = OrderedDict(items)
    if metadata is not None:
        ordered._metadata = metadata
    return ordered


def _member_reader(tag: Tag) -> Any:
    return lambda decoder, data: decoder.member(tag, str(data, "utf-8"))


def _torch_reader(tag: Tag) -> Any:
    return lambda decoder, data: decoder.of_torch(tag, decoder._nested(data))


_READERS: dict[int, Any] = {
    Tag.TUPLE: lambda decoder, data: tuple(decoder._nested(data)),
    Tag.PAIRS: lambda decoder, data: dict(decoder._nested(data)),
    Tag.ORDERED_DICT: _ordered_dict,
    Tag.COUNTER: lambda decoder, data: Counter(dict(decoder._nested(data))),
    Tag.INTEGER: lambda decoder, data: int.from_bytes(data, "little", signed=True),
    Tag.TEXT: lambda decoder, data: str(data, "utf-8", "surrogatepass"),
    Tag.SCALAR: lambda decoder, data: _array(data)[()],
    Tag.ARRAY: lambda decoder, data: _array(data),
    Tag.TORCH_TENSOR: lambda decoder, data: decoder.tensor(_array(data)),
    Tag.TORCH_SIZE: _torch_reader(Tag.TORCH_SIZE),
    Tag.TORCH_DTYPE: _torch_reader(Tag.TORCH_DTYPE),
    Tag.TORCH_DEVICE: _torch_reader(Tag.TORCH_DEVICE),
    Tag.TENSORDICT: _torch_reader(Tag.TENSORDICT),
    Tag.NON_TENSOR: _torch_reader(Tag.NON_TENSOR),
    Tag.ARRAY_MEMBER: _member_reader(Tag.ARRAY_MEMBER),
    Tag.TORCH_MEMBER: _member_reader(Tag.TORCH_MEMBER),
    Tag.MEMBER: _member_reader(Tag.MEMBER),
}

_decoder = Decoder()
decode = _decoder.decode
decode_quickly = msgpack.Decoder(ext_hook=_decoder.extension).decode
"""`decode` with no frame of its own. The caller turns `MALFORMED` into `explained`."""
