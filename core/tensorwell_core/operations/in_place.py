"""Operations that change a tensor, and return it."""

from typing import Any, ClassVar, Self

import numpy as np

from tensorwell_core import dtypes, fibers
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying, random
from tensorwell_core.layout import Layout, Shape, strided
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.operations.context import Context, Edit
from tensorwell_core.operations.creation import (
    Seeded,
    Values,
    check_distinct,
    seed_of,
    write_values,
)
from tensorwell_core.rules import indexing, literals, memory_formats, overlap, resizing, scalars
from tensorwell_core.rules.memory_formats import MemoryFormat
from tensorwell_core.stream import Stream


class InPlace(TensorOperation):
    keeps_result: ClassVar[bool] = False
    keeps_layout: ClassVar[bool] = True

    tensor: f.Ref
    if_version: f.Version | None = None

    @property
    def target(self) -> f.Ref:
        return self.tensor


class _Growing(InPlace):
    deterministic: f.Flag | None = None

    def edit(self, engine: Context) -> Edit:
        handle = engine.resolve(self.tensor)
        return engine.edit(handle, deterministic=self.deterministic, if_version=self.if_version)


class _Resizing(_Growing):
    keeps_layout: ClassVar[bool] = False

    memory_format: f.MemoryFormat | None = None

    def resize(self, engine: Context, shape: Shape, memory_format: MemoryFormat | None) -> Handle:
        with self.edit(engine) as edit:
            edit.check_shape_unchanged()
            layout, dynamism = edit.current.layout, edit.current.storage.dynamism
            edit.set_layout(
                resizing.resized(layout, shape, memory_format, dynamism, edit.bound_bytes())
            )
            return edit.commit()


class Resize(_Resizing, op="resize"):
    """Read the storage in a new shape, growing it if need be. New memory is as `empty` fills."""

    shape: f.Sizes

    def run(self, engine: Context) -> Handle:
        return self.resize(engine, self.shape, self.memory_format)


class ResizeAs(_Resizing, op="resize_as"):
    """`resize`, to another tensor's shape."""

    template: f.Template

    def run(self, engine: Context) -> Handle:
        template, _ = engine.template(self.template)
        if self.memory_format == "preserve_format":
            return self.resize(engine, template.shape, memory_formats.suggested(template))
        return self.resize(engine, template.shape, self.memory_format)


class Reserve(_Growing, op="reserve"):
    """Allocate at least this many bytes now, so that growing up to them allocates nothing."""

    nbytes: f.ByteCount

    def run(self, engine: Context) -> Handle:
        with self.edit(engine) as edit:
            edit.grow(self.nbytes)
            edit.allocate()
            return edit.commit()


class Touch(InPlace, op="touch"):
    """Announce writes that were made through a mapping, by raising the version."""

    def run(self, engine: Context) -> Handle:
        with engine.edit(engine.resolve(self.tensor), if_version=self.if_version) as edit:
            return edit.commit()


class _Writing(InPlace):
    index: f.Index | None = None

    def selection(self, target: Handle) -> indexing.Selection:
        if self.index is None:
            return indexing.Selection(target.layout, None, target.layout.shape)
        return indexing.select(target.layout, self.index)


class _Filling(_Writing):
    def values(self, dtype: DType) -> Values:
        raise NotImplementedError

    def run(self, engine: Context) -> Handle:
        target = engine.resolve(self.tensor)
        selection, dtype = self.selection(target), target.layout.dtype
        values = self.values(dtype)
        with engine.edit(target, if_version=self.if_version) as edit:
            if selection.gather is None:
                write_values(edit, selection.layout, values)
            elif isinstance(values, bytes):
                _scatter(edit, selection, np.frombuffer(values, dtype.numpy).reshape(()))
            else:
                raise InvalidArgument(f"{self.op} takes no index with arrays; assign the values")
            return edit.commit(seed_of(self))


class Fill(_Filling, op="fill"):
    """Set every element, or those of an index, to a value that the dtype can hold."""

    value: f.Scalar

    def values(self, dtype: DType) -> Values:
        return scalars.encode(self.value, dtype)


class Zero(_Filling, op="zero"):
    """Set every element to zero."""

    def values(self, dtype: DType) -> Values:
        return bytes(dtype.itemsize)


class Uniform(Seeded, _Filling, op="uniform"):
    """Fill with uniform values in [low, high)."""

    low: f.Real = 0.0
    high: f.Real = 1.0

    def values(self, dtype: DType) -> Values:
        return random.uniform(dtype, self.seed, self.low, self.high)


class Normal(Seeded, _Filling, op="normal"):
    """Fill with normal values."""

    mean: f.Real = 0.0
    std: f.Real = 1.0

    def values(self, dtype: DType) -> Values:
        return random.normal(dtype, self.seed, self.mean, self.std)


class Random(Seeded, _Filling, op="random"):
    """Fill with uniform integers in [low, high), by default all that the dtype holds exactly."""

    low: f.Integer | None = None
    high: f.Integer | None = None

    def values(self, dtype: DType) -> Values:
        return random.integers(dtype, self.seed, self.low, self.high)


class Bernoulli(Seeded, _Filling, op="bernoulli"):
    """Fill with ones at probability p, and otherwise zeros."""

    p: f.Real = 0.5

    def values(self, dtype: DType) -> Values:
        return random.bernoulli(dtype, self.seed, self.p)


class _Fed(InPlace):
    source: f.Data
    literal: f.Flag = False
    """Whether the source was written out as numbers, which must fit. Arrays are cast unchecked."""

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        if f.is_literal(arguments.get("source")):
            arguments["literal"] = True
        return super().parse(arguments)

    def data(self, engine: Context, dtype: DType) -> tuple[Array | Stream | Handle, Layout]:
        source, layout = engine.source(self.source)
        if dtypes.differ_in_unit(layout.dtype, dtype) and not isinstance(source, Handle):
            source = self.source = engine.stage(source) if isinstance(source, Stream) else source
            return literals.opaque_array(source, dtype), layout._replace(dtype=dtype)
        dtypes.check_cast(layout.dtype, dtype)
        if isinstance(source, Stream) and fibers.is_awaited():  # this call may start over
            source = self.source = engine.stage(source)
        if self.literal and not isinstance(source, Handle):
            source = engine.stage(source) if isinstance(source, Stream) else source
            literals.check_fit(source, dtype)
        return source, layout


class Copy(_Fed, _Writing, op="copy"):
    """Write data into the tensor or an index of it, broadcasting and casting as needed."""

    def run(self, engine: Context) -> Handle:
        target = engine.resolve(self.tensor)
        region, gather, picked = selection = self.selection(target)
        source, given = self.data(engine, region.dtype)
        shape = given.shape
        if self.index is None:
            overlap.check_broadcast(shape, region.shape)
        else:
            shape = overlap.assigned_shape(shape, picked)
        if self.index is None or shape:
            check_distinct(region)
        elif gather is None:  # x[index] = one value is a fill
            region = overlap.without_repeats(region)
        with engine.edit(target, if_version=self.if_version, source=source) as edit:
            data = edit.source(region)
            if gather is not None and data is not None:
                _scatter(edit, selection, data.reshape(shape))
            elif (array := edit.array(region)) is not None and data is not None:
                copying.copy(array, data.reshape(shape))
            return edit.commit()


def _scatter(edit: Edit, selection: indexing.Selection, source: Array) -> None:
    region, gather, shape = selection
    # Index arrays that broadcast can visit far more elements than the tensor has.
    visited = strided(region.dtype, shape, (0,) * len(shape))
    if gather and edit.visit(visited) and (array := edit.array(region)) is not None:
        copying.scatter(array, gather, source)


class Append(_Fed, _Growing, op="append"):
    """Add one row, or several, at the current end of the first dimension."""

    keeps_layout: ClassVar[bool] = False

    def run(self, engine: Context) -> Handle:
        target = engine.resolve(self.tensor)
        source, given = self.data(engine, target.layout.dtype)
        with engine.edit(
            target, self.deterministic, self.if_version, appending=True, source=source
        ) as edit:
            data, current = edit.source(), edit.current
            if current.role == "view" or edit.name_count() > (current.name is not None):
                raise InvalidArgument(
                    "append_ needs a storage to itself, not a view or one with a second name"
                )
            grown, rows = resizing.appended(current.layout, given.shape)
            if (dynamism := current.storage.dynamism) == "unbounded":
                edit.grow_ahead(grown.end)
            else:
                resizing.resized(current.layout, grown.shape, None, dynamism, edit.bound_bytes())
            edit.set_layout(grown)
            if (array := edit.array(rows)) is not None and data is not None:
                copying.copy(array, data)
            return edit.commit()
