"""Operations that make a tensor from existing data."""

from typing import Any, ClassVar, Self

from tensorwell_core import dtypes
from tensorwell_core.devices import SHM, Device
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Layout, Shape, contiguous
from tensorwell_core.names import Binding
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.context import Context
from tensorwell_core.operations.creation import Creation
from tensorwell_core.operations.views import with_others_shape
from tensorwell_core.rules import literals, memory_formats, views


class _Copying(Creation):
    def arrange(self, source: Layout, device: Device) -> Layout:
        """The copy's layout."""
        raise NotImplementedError

    def copy_from(self, engine: Context, source: f.Source) -> Handle:
        source, source_layout = engine.source(source)
        device = self.device or (source.storage.device if isinstance(source, Handle) else SHM)
        layout = self.arrange(source_layout, device)
        dtypes.check_cast(source_layout.dtype, layout.dtype)
        if not device.holds_data:
            return self.create(engine, layout, device, memoryview(b""))
        # A reshaped copy is row-major, so it can be written in the source's shape.
        same_shape = layout.shape == source_layout.shape
        target = layout if same_shape else contiguous(layout.dtype, source_layout.shape)
        if isinstance(source, Handle):
            with engine.snapshot(source) as snapshot:
                contents = engine.contents_from(target, snapshot.as_source())
                return self.create(engine, layout, device, contents)
        return self.create(engine, layout, device, engine.contents_from(target, source))


class FromData(_Copying, op="tensor"):
    """A row-major copy of the data."""

    keeps_floats_exact: ClassVar[bool] = False
    """Or else Python's floats become float32, as in PyTorch."""

    data: f.Data
    dtype: f.DType | None = None

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        dtype = arguments.get("dtype")
        if f.is_literal(arguments.get("data")) and not (dtype is None and cls.keeps_floats_exact):
            known = None if dtype is None else dtypes.resolve(dtype)
            arguments["data"] = literals.to_array(arguments["data"], known)
        return super().parse(arguments)

    def arrange(self, source: Layout, device: Device) -> Layout:
        return contiguous(self.dtype or source.dtype, source.shape)

    def run(self, engine: Context) -> Handle:
        return self.copy_from(engine, self.data)


class Put(FromData, op="put"):
    """Store a row-major copy of the data under a name, replacing what was there."""

    has_route: ClassVar[bool] = False
    keeps_floats_exact: ClassVar[bool] = True

    if_version: f.Version | None = None

    def binding(self) -> Binding:
        if self.name is None:
            raise InvalidArgument("put needs a name")
        return Binding(self.name, self.ttl, True, self.if_version, self.attrs)


class _Derived(_Copying):
    """Copies a tensor only if it must."""

    tensor: f.Ref

    def without_copy(self, source: Handle) -> Handle | None:
        return None

    def locally(self) -> Handle | None:
        if isinstance(self.tensor, Handle) and self.binding() is None:
            return self._shared(self.tensor)
        return None

    def run(self, engine: Context) -> Handle:
        source = engine.resolve(self.tensor)
        if shared := self._shared(source):
            return engine.alias(shared, self.binding())
        return self.copy_from(engine, source)

    def _shared(self, source: Handle) -> Handle | None:
        storage = source.storage
        if self.device in (None, storage.device) and self.dynamism in (None, storage.dynamism):
            return self.without_copy(source)
        return None


class Clone(_Derived, op="clone"):
    """A copy that keeps the order of strides, where the device has strides."""

    memory_format: f.MemoryFormat | None = None

    def arrange(self, source: Layout, device: Device) -> Layout:
        return memory_formats.like(
            source, source.dtype, self.memory_format, device.supports_strides
        )


class Contiguous(_Derived, op="contiguous"):
    """The tensor itself if it has the memory format, and otherwise a copy that does."""

    memory_format: f.MemoryFormat = "contiguous_format"

    def without_copy(self, source: Handle) -> Handle | None:
        return source if memory_formats.is_contiguous(source.layout, self.memory_format) else None

    def arrange(self, source: Layout, device: Device) -> Layout:
        return memory_formats.formatted(source.dtype, source.shape, self.memory_format)


class To(_Derived, op="to"):
    """The tensor in another dtype, device or memory format; itself, if it is so already."""

    dtype: f.DType | None = None
    memory_format: f.MemoryFormat | None = None
    copy: f.Flag = False

    def without_copy(self, source: Handle) -> Handle | None:
        formats = (None, "preserve_format", memory_formats.suggested(source.layout))
        unchanged = self.dtype in (None, source.layout.dtype) and self.memory_format in formats
        return source if unchanged and not self.copy else None

    def arrange(self, source: Layout, device: Device) -> Layout:
        dtype = self.dtype or source.dtype
        return memory_formats.like(source, dtype, self.memory_format, device.supports_strides)


class _Reshaping(_Derived):
    def new_shape(self, source: Layout) -> Shape:
        raise NotImplementedError

    def without_copy(self, source: Handle) -> Handle | None:
        layout = views.try_view(source.layout, self.new_shape(source.layout))
        return None if layout is None else source.view(layout)

    def arrange(self, source: Layout, device: Device) -> Layout:
        return contiguous(source.dtype, views.infer_shape(source.numel, self.new_shape(source)))


class Reshape(_Reshaping, op="reshape"):
    """A view with the given shape if there is one, and otherwise a copy. One size may be -1."""

    shape: f.Sizes

    def new_shape(self, source: Layout) -> Shape:
        return self.shape


class ReshapeAs(Creation, op="reshape_as"):
    """`reshape`, to another tensor's shape."""

    tensor: f.Ref
    other: f.Template

    def run(self, engine: Context) -> Handle:
        return with_others_shape(Reshape, self, engine)


class Flatten(_Reshaping, op="flatten"):
    """`reshape`, merging a run of dimensions into one."""

    start_dim: f.Dim = 0
    end_dim: f.Dim = -1

    def new_shape(self, source: Layout) -> Shape:
        return views.flattened_shape(source, self.start_dim, self.end_dim) or source.shape

    def without_copy(self, source: Handle) -> Handle | None:
        if views.flattened_shape(source.layout, self.start_dim, self.end_dim) is None:
            return source
        return super().without_copy(source)
