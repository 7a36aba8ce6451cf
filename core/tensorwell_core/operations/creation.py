"""What operations that allocate share: placement, contents, and the one rule for `out=`."""

from typing import Any, NamedTuple

from tensorwell_core import blueprint
from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying, random
from tensorwell_core.kernels.copying import Writer
from tensorwell_core.layout import Layout
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Nameable, Operation
from tensorwell_core.operations.context import Context, Edit
from tensorwell_core.rules import overlap, resizing

Values = bytes | Writer
"""One element to repeat, or a function that writes them all."""


class Seeded(Operation[Any]):
    seed: f.Seed = 0

    def __init__(self, **arguments: Any) -> None:
        if "seed" not in arguments:
            arguments["seed"] = random.draw_seed()
        super().__init__(**arguments)


class Creation(Nameable):
    device: f.Device | None = None
    dynamism: f.Dynamism | None = None
    deterministic: f.Flag | None = None

    def create(
        self,
        engine: Context,
        layout: Layout,
        device: Device,
        contents: Contents,
        *,
        deferred: bool = False,
    ) -> Handle:
        device.check_layout(layout)
        if not device.resizable and (deferred or self.dynamism not in (None, "static")):
            raise InvalidArgument(
                f"tensors on the {device.name} device are static, and not deferred"
            )
        dynamism = self.dynamism or ("unbounded" if device.resizable else "static")
        deterministic = engine.is_deterministic(self.deterministic)
        plan = Blueprint(layout, device, dynamism, deterministic, deferred, seed_of(self))
        return engine.create(plan, contents, self.binding())


class Plan(NamedTuple):
    layout: Layout
    values: Values
    device: Device | None = None
    deferred: bool = False


class Factory(Creation):
    dtype: f.DType | None = None
    out: f.Ref | None = None

    @property
    def target(self) -> f.Ref | None:
        return self.out

    def plan(self, engine: Context, dtype: DType | None) -> Plan:
        """Check the arguments and say what to make. `dtype` is None if the caller left it open."""
        raise NotImplementedError

    def run(self, engine: Context) -> Handle:
        if self.out is not None:
            return self._run_into(engine, engine.resolve(self.out))
        layout, values, device, deferred = self.plan(engine, self.dtype)
        contents: Contents
        if isinstance(values, bytes):
            contents = blueprint.Repeating(values)
        else:
            contents = blueprint.writing(layout, values)
        return self.create(
            engine, layout, self.device or device or SHM, contents, deferred=deferred
        )

    def _run_into(self, engine: Context, out: Handle) -> Handle:
        plan = self.plan(engine, self.dtype or out.layout.dtype)
        if self.name or self.ttl or self.attrs or self.dynamism or plan.deferred:
            raise InvalidArgument(
                "out= exists already, so it takes no name, ttl, attrs, dynamism or deferred"
            )
        if self.device not in (None, out.storage.device):
            raise InvalidArgument(
                f"out is on the {out.storage.device.name} device, not the one given"
            )
        with engine.edit(out, deterministic=self.deterministic) as edit:
            layout = resizing.for_out(
                out.layout, plan.layout, out.storage.dynamism, edit.bound_bytes()
            )
            if layout != out.layout:
                edit.check_shape_unchanged()
                edit.set_layout(layout)
            write_values(edit, layout, plan.values)
            return edit.commit(seed_of(self))


def write_values(edit: Edit, layout: Layout, values: Values) -> None:
    if isinstance(values, bytes):
        layout = overlap.without_repeats(layout)
    else:
        check_distinct(layout)
    if (array := edit.array(layout)) is None:
        return
    if isinstance(values, bytes):
        copying.fill(array, values)
    else:
        values(array)


def check_distinct(layout: Layout) -> None:
    if overlap.overlaps_itself(layout):
        raise InvalidArgument(
            "several elements of the target share one memory location, so only a scalar fill can "
            "write it; clone it first"
        )


def seed_of(operation: Operation[Any]) -> int | None:
    return operation.seed if isinstance(operation, Seeded) else None
