"""Where a tensor can live, and what each place can do. Callers ask before they allocate."""

from msgspec import Struct

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.layout import Layout
from tensorwell_core.rules.memory_formats import is_contiguous


class Device(Struct, frozen=True):
    name: str
    holds_data: bool = True
    supports_strides: bool = True
    resizable: bool = True
    durable: bool = False
    """Its files outlast a reboot, describe themselves, and may be slow to reach."""
    charged: bool = True
    """Its bytes count against the capacity."""

    def check_layout(self, layout: Layout) -> None:
        if not (self.supports_strides or is_contiguous(layout)):
            raise InvalidArgument(f"the {self.name} device holds only row-major tensors")


SHM = Device("shm")
META = Device("meta", holds_data=False)
DISK = Device("disk", supports_strides=False, resizable=False, durable=True, charged=False)

DEVICES = {device.name: device for device in (SHM, META, DISK)}


def resolve(spec: object) -> Device:
    """The device for a name or a `torch.device`. PyTorch's "cpu" is our "shm"."""
    if isinstance(spec, Device):
        return spec
    name = str(spec).strip().lower()
    if device := DEVICES.get("shm" if name == "cpu" else name):
        return device
    raise InvalidArgument(f"unknown device {quote(spec)}; known: {', '.join(DEVICES)}")
