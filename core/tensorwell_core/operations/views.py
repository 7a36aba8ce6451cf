"""Operations that read a storage with another layout. They move no data."""

from typing import Any, ClassVar

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Layout
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Nameable
from tensorwell_core.operations.context import Context
from tensorwell_core.rules import indexing, views


class ViewOperation(Nameable):
    tensor: f.Ref

    def layout(self, source: Handle) -> Layout:
        raise NotImplementedError

    def run(self, engine: Context) -> Handle:
        source = engine.resolve(self.tensor)
        return engine.alias(source.view(self.layout(source)), self.binding())


class View(ViewOperation, op="view"):
    """The same elements in another shape, or the same bytes as another dtype."""

    example: ClassVar[dict[str, Any]] = {"shape": [-1]}

    shape: f.Sizes | None = None
    dtype: f.DType | None = None

    def layout(self, source: Handle) -> Layout:
        if self.shape is not None and self.dtype is None:
            return views.view(source.layout, self.shape)
        if self.dtype is not None and self.shape is None:
            return views.view_dtype(source.layout, self.dtype)
        raise InvalidArgument("view takes either a shape or a dtype")


class Index(ViewOperation, op="index"):
    """Basic indexing: integers, slices, None and an ellipsis."""

    index: f.Index

    def layout(self, source: Handle) -> Layout:
        return indexing.basic(source.layout, self.index)


class Unflatten(ViewOperation, op="unflatten"):
    """Split one dimension into several."""

    example: ClassVar[dict[str, Any]] = {"sizes": [1, 2]}

    dim: f.Dim
    sizes: f.Sizes

    def layout(self, source: Handle) -> Layout:
        return views.unflatten(source.layout, self.dim, self.sizes)


class Squeeze(ViewOperation, op="squeeze"):
    """Drop dimensions of size one: the given ones, or all."""

    dim: f.Dims | None = None

    def layout(self, source: Handle) -> Layout:
        return views.squeeze(source.layout, self.dim)


class Unsqueeze(ViewOperation, op="unsqueeze"):
    """Insert a dimension of size one."""

    dim: f.Dim

    def layout(self, source: Handle) -> Layout:
        return views.unsqueeze(source.layout, self.dim)


class Permute(ViewOperation, op="permute"):
    """Reorder all dimensions."""

    dims: f.Dims

    def layout(self, source: Handle) -> Layout:
        return views.permute(source.layout, self.dims)


class Transpose(ViewOperation, op="transpose"):
    """Swap two dimensions."""

    dim0: f.Dim
    dim1: f.Integer

    def layout(self, source: Handle) -> Layout:
        return views.transpose(source.layout, self.dim0, self.dim1)


class T(ViewOperation, op="t"):
    """Transpose a tensor of at most two dimensions."""

    def layout(self, source: Handle) -> Layout:
        return views.t(source.layout)


class Movedim(ViewOperation, op="movedim"):
    """Move some dimensions, keeping the others in order."""

    source: f.Dims
    destination: f.Dims

    def layout(self, source: Handle) -> Layout:
        return views.movedim(source.layout, self.source, self.destination)


class Expand(ViewOperation, op="expand"):
    """Repeat dimensions of size one by a stride of zero. -1 keeps a size."""

    shape: f.Sizes

    def layout(self, source: Handle) -> Layout:
        return views.expand(source.layout, self.shape)


class ViewAs(Nameable, op="view_as"):
    """`view`, with another tensor's shape."""

    tensor: f.Ref
    other: f.Template

    def run(self, engine: Context) -> Handle:
        return with_others_shape(View, self, engine)


class ExpandAs(Nameable, op="expand_as"):
    """`expand`, to another tensor's shape."""

    tensor: f.Ref
    other: f.Template

    def run(self, engine: Context) -> Handle:
        return with_others_shape(Expand, self, engine)


def with_others_shape(operation: type[Nameable], call: Nameable, engine: Context) -> Handle:
    """Run `operation` on the arguments of `call`, whose `other` gives the shape."""
    arguments = {name: getattr(call, name) for name in call.kinds}
    arguments["shape"] = engine.template(arguments.pop("other"))[0].shape
    return operation(**arguments).run(engine)


class Narrow(ViewOperation, op="narrow"):
    """A run of positions along one dimension."""

    dim: f.Dim
    start: f.Integer
    length: f.Integer

    def layout(self, source: Handle) -> Layout:
        return views.narrow(source.layout, self.dim, self.start, self.length)


class Select(ViewOperation, op="select"):
    """One position along a dimension, which is dropped."""

    dim: f.Dim
    index: f.Integer

    def layout(self, source: Handle) -> Layout:
        return views.select(source.layout, self.dim, self.index)


class Diagonal(ViewOperation, op="diagonal"):
    """A diagonal of two dimensions, as the last dimension."""

    offset: f.Integer = 0
    dim1: f.Dim = 0
    dim2: f.Integer = 1

    def layout(self, source: Handle) -> Layout:
        return views.diagonal(source.layout, self.offset, self.dim1, self.dim2)


class Unfold(ViewOperation, op="unfold"):
    """Sliding windows along one dimension."""

    dimension: f.Dim
    size: f.Integer
    step: f.Integer

    def layout(self, source: Handle) -> Layout:
        return views.unfold(source.layout, self.dimension, self.size, self.step)


class AsStrided(ViewOperation, op="as_strided"):
    """Any layout that stays within the storage."""

    shape: f.Sizes
    strides: f.Strides
    offset: f.Integer | None = None

    def layout(self, source: Handle) -> Layout:
        capacity = source.storage.capacity
        return views.as_strided(source.layout, self.shape, self.strides, self.offset, capacity)
