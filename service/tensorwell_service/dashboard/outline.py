"""States, records and attributes as short lines of text, however large they are."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.limits import MiB
from tensorwell_core.operations.records import STATE
from tensorwell_core.store.engine import Engine
from tensorwell_service import state_json

_MOST_BYTES = MiB
_MOST_LINES, _LINE_LENGTH = 500, 200
_FIRST_RECORDS = 5


def of_state(engine: Engine, group: GroupHandle) -> list[tuple[str, str]]:
    """Each value beside its path."""
    if group.members[STATE].layout.nbytes > _MOST_BYTES:
        raise InvalidArgument("this state is too large to show: read it from /v1/state")
    text = state_json.to_json(state_json.packed_state(engine, group), str(group.whole.name), group)
    lines = list(islice(_lines(json.loads(text), ()), _MOST_LINES + 1))
    return lines if len(lines) <= _MOST_LINES else [*lines[:-1], ("…", "")]


def of_records(engine: Engine, data: Handle, offsets: Handle) -> list[str]:
    """The first few."""
    ends = engine.read(offsets, (slice(1, _FIRST_RECORDS + 1),), None)
    count = int((ends <= _MOST_BYTES).sum())
    if len(ends) and not count:
        raise InvalidArgument("these records are too large to show: read them from /v1/records")
    packed = state_json.packed_records(engine, data, offsets, f":{count}")
    return list(map(line, json.loads(state_json.to_json(packed, str(data.name)))))


def line(value: Any) -> str:
    return _shortened(json.dumps(value, ensure_ascii=False))


def _lines(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    match value:
        case {"tensor": str(), "dtype": str(dtype), "shape": list(shape)}:
            text = _shortened(f"{tuple(shape)} {dtype}")
        case {"records": str(), "length": int(length)}:
            text = f"{length:,} records"
        case dict() if value:
            for key, item in value.items():
                yield from _lines(item, (*path, key))
            return
        case list() if any(isinstance(item, dict) for item in value):
            yield from _lines({str(at): item for at, item in enumerate(value)}, path)
            return
        case _:
            text = line(value)
    yield _shortened("/".join(path)), text


def _shortened(text: str) -> str:
    short = text if len(text) <= _LINE_LENGTH else f"{text[:_LINE_LENGTH]}…"
    return short.encode(errors="backslashreplace").decode()  # a state may hold lone surrogates
