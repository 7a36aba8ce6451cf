"""What is kept of a step, so that a retry of its request can answer without applying it again.

A change commits its receipt in its own transaction, so whatever is killed, a retry finds either
both or neither.
"""

import hashlib
from operator import attrgetter

import msgspec

from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.store.index.schema import decode_layout, encode_layout

_of_storage = attrgetter(
    "dynamism", "capacity", "allocated", "frozen", "start", "written", "seed", "file"
)
_of_name = attrgetter("name", "bound", "role", "expires")


def digest(scope: str, key: str) -> str:
    """Callers with different prefixes cannot reach each other's receipts."""
    return hashlib.blake2b(f"{scope}\t{key}".encode(), digest_size=12).hexdigest()


def encode(result: Handle | int) -> str:
    """Attributes are left out, since they have no bound."""
    if isinstance(result, int):
        return str(result)
    storage = result.storage
    facts = (storage.id, storage.device.name, _of_storage(storage), _of_name(result))
    return msgspec.json.encode((*facts, encode_layout(result.layout))).decode()


def decode(text: str) -> Handle | int:
    if text.isdecimal():
        return int(text)
    storage_id, device, storage, name, layout = msgspec.json.decode(text)
    return Handle(Storage(storage_id, DEVICES[device], *storage), decode_layout(layout), *name)
