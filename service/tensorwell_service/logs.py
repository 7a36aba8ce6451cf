"""The log: one line an event on stderr, as text or JSON, with neither tokens nor data."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from typing import Any

log = logging.getLogger("tensorwell")

_BARE_WORD = re.compile(r"[\w./:%@+-]+", re.ASCII)


def configure(format: str, level: str) -> None:
    """Libraries share the format, but are heard only from warnings up: httpx logs every URL."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    logging.basicConfig(level="ERROR" if level == "error" else "WARNING", handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(level.upper())


def fields(**values: object) -> dict[str, Any]:
    """For the `extra` of a logging call. None is left out."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_event(record), default=str)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = _event(record)
        time, level, message = event.pop("time"), event.pop("level"), event.pop("message")
        stack = event.pop("traceback", "")
        pairs = " ".join(f"{name}={_word(value)}" for name, value in event.items())
        return f"{time} {level.upper():7} {message} {pairs}\n{stack}".rstrip()


def _event(record: logging.LogRecord) -> dict[str, Any]:
    """After its first line, asyncio prints objects, which may hold a request."""
    message = record.getMessage().strip()
    event = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "message": message.partition("\n")[0] if record.name == "asyncio" else message,
        **getattr(record, "fields", {}),
        "pid": record.process,
    }
    if record.exc_info and record.exc_info[1]:
        event["traceback"] = _traceback(record.exc_info[1])
    return event


def _traceback(error: BaseException) -> str:
    """Without the exception's message, unless it is of a kind that never quotes a request."""
    summary = type(error).__name__
    if isinstance(error, OSError | MemoryError):
        summary += f": {error}"
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{summary}"


def _word(value: object) -> str:
    text = str(value)
    return text if _BARE_WORD.fullmatch(text) else json.dumps(text)
