"""Operations that make a tensor from nothing but their arguments."""

from typing import Any, ClassVar

from tensorwell_core import dtypes
from tensorwell_core.devices import Device
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import random
from tensorwell_core.layout import Layout, contiguous, strided
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.context import Context
from tensorwell_core.operations.creation import Factory, Plan, Seeded, Values
from tensorwell_core.rules import memory_formats, scalars, sequences


class _Composed(Factory):
    """A factory made of two independent halves: where the elements go, and what they are."""

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        raise NotImplementedError

    def values(self, engine: Context, dtype: DType) -> Values:
        raise NotImplementedError

    def default_dtype(self) -> DType:
        return dtypes.FLOAT32

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        layout, device = self.arrange(engine, dtype)
        return Plan(layout, self.values(engine, layout.dtype), device)


class _Shaped(_Composed):
    shape: f.Sizes
    memory_format: f.MemoryFormat | None = None

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        dtype = dtype or self.default_dtype()
        return memory_formats.formatted(dtype, self.shape, self.memory_format), None


class _Like(_Composed):
    tensor: f.Template
    memory_format: f.MemoryFormat | None = None

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        template, device = engine.template(self.tensor)
        strides = (self.device or device).supports_strides
        return memory_formats.like(
            template, dtype or template.dtype, self.memory_format, strides
        ), device


class _Unwritten(_Composed):
    deferred: f.Flag = False

    def values(self, engine: Context, dtype: DType) -> Values:
        return dtype.fill if engine.is_deterministic(self.deterministic) else bytes(dtype.itemsize)

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        layout, values, device, _ = super().plan(engine, dtype)
        return Plan(layout, values, device, self.deferred)


class _Zeros(_Composed):
    def values(self, engine: Context, dtype: DType) -> Values:
        return bytes(dtype.itemsize)


class _Ones(_Composed):
    def values(self, engine: Context, dtype: DType) -> Values:
        return scalars.encode(1, dtype)


class _Full(_Composed):
    fill_value: f.Scalar

    def default_dtype(self) -> DType:
        return scalars.inferred(self.fill_value)

    def values(self, engine: Context, dtype: DType) -> Values:
        return scalars.encode(self.fill_value, dtype)


class Empty(_Unwritten, _Shaped, op="empty"):
    """A tensor that holds NaN, or the largest integer, until it is written."""

    example: ClassVar[dict[str, Any]] = {"name": "x", "dtype": "float32"}


class EmptyLike(_Unwritten, _Like, op="empty_like"):
    """`empty`, with another tensor's shape, dtype, device and order of strides."""


class EmptyStrided(_Unwritten, op="empty_strided"):
    """`empty` with the given strides. The gaps between elements are filled too."""

    shape: f.Sizes
    strides: f.Strides

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        if self.device and not self.device.supports_strides:
            raise InvalidArgument(f"the {self.device.name} device does not support strides")
        return strided(dtype or self.default_dtype(), self.shape, self.strides), None


class EmptyPermuted(_Unwritten, op="empty_permuted"):
    """`empty` with its dimensions laid out in the given order, outermost first."""

    shape: f.Sizes
    physical_layout: f.Dims

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        dtype = dtype or self.default_dtype()
        return memory_formats.permuted(dtype, self.shape, self.physical_layout), None


class _Inheriting(_Composed):
    tensor: f.Template

    def arrange(self, engine: Context, dtype: DType | None) -> tuple[Layout, Device | None]:
        template, device = engine.template(self.tensor)
        self.device = self.device or device
        return super().arrange(engine, dtype or template.dtype)


class NewEmpty(_Inheriting, Empty, op="new_empty"):
    """`empty`, with another tensor's dtype and device."""

    example: ClassVar[dict[str, Any]] = {}


class NewEmptyStrided(_Inheriting, EmptyStrided, op="new_empty_strided"):
    """`empty_strided`, with another tensor's dtype and device."""


class Zeros(_Zeros, _Shaped, op="zeros"):
    """A tensor of zeros."""


class ZerosLike(_Zeros, _Like, op="zeros_like"):
    """`zeros`, laid out like another tensor."""


class Ones(_Ones, _Shaped, op="ones"):
    """A tensor of ones."""


class OnesLike(_Ones, _Like, op="ones_like"):
    """`ones`, laid out like another tensor."""


class Full(_Full, _Shaped, op="full"):
    """A tensor of one value, whose type decides the dtype unless that is given."""


class FullLike(_Full, _Like, op="full_like"):
    """`full`, laid out like another tensor."""


class Rand(Seeded, _Shaped, op="rand"):
    """Uniform values in [0, 1)."""

    def values(self, engine: Context, dtype: DType) -> Values:
        return random.uniform(dtype, self.seed)


class Randn(Seeded, _Shaped, op="randn"):
    """Standard normal values."""

    def values(self, engine: Context, dtype: DType) -> Values:
        return random.normal(dtype, self.seed)


class Randint(Seeded, _Shaped, op="randint"):
    """Uniform integers in [low, high)."""

    low: f.Integer = 0
    high: f.Integer

    def default_dtype(self) -> DType:
        return dtypes.INT64

    def values(self, engine: Context, dtype: DType) -> Values:
        return random.integers(dtype, self.seed, self.low, self.high)


class Randperm(Seeded, Factory, op="randperm"):
    """The integers below n, shuffled."""

    n: f.Integer

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        layout = contiguous(dtype or dtypes.INT64, (self.n,))
        return Plan(layout, random.permutation(layout.dtype, self.seed, self.n))


class Arange(Factory, op="arange"):
    """start, start + step, and so on, short of end."""

    start: f.Scalar = 0
    end: f.Scalar
    step: f.Scalar = 1

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        dtype, length, writer = sequences.arange(self.start, self.end, self.step, dtype)
        return Plan(contiguous(dtype, (length,)), writer)


class Linspace(Factory, op="linspace"):
    """Evenly spaced values, with both ends included."""

    start: f.Scalar
    end: f.Scalar
    steps: f.Integer

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        dtype, writer = sequences.linspace(self.start, self.end, self.steps, dtype)
        return Plan(contiguous(dtype, (self.steps,)), writer)


class Eye(Factory, op="eye"):
    """An n by m matrix with ones on its diagonal."""

    n: f.Integer
    m: f.Integer | None = None

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        shape = (self.n, self.n if self.m is None else self.m)
        layout = contiguous(dtype or dtypes.FLOAT32, shape)
        return Plan(layout, sequences.eye(layout.dtype))
