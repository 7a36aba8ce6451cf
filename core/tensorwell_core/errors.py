"""Every exception that Tensorwell raises.

TensorwellError (RuntimeError)
    InvalidArgument (ValueError)
        InvalidIndex (IndexError)
    NotFound (KeyError)
    AlreadyExists
    Conflict
    OutOfMemory (MemoryError)
    Unauthorized
    Unavailable (ConnectionError)
    Timeout (TimeoutError)
"""

import reprlib


class TensorwellError(RuntimeError):
    """The base of the family."""


class InvalidArgument(TensorwellError, ValueError):
    """The call is wrong as it stands, and repeating it will not help."""


class InvalidIndex(InvalidArgument, IndexError):
    """An index or a dimension is out of range."""


class NotFound(TensorwellError, KeyError):
    """No such name, group or storage."""

    __str__ = RuntimeError.__str__  # KeyError would put the message in quotes


class AlreadyExists(TensorwellError):
    """A factory was given a name that is taken."""


class Conflict(TensorwellError):
    """The store is no longer as the caller last saw it, or the target is immutable."""


class OutOfMemory(TensorwellError, MemoryError):
    """The store has no room. `requested` and `free` are bytes, where they are known."""

    def __init__(self, message: str, requested: int | None = None, free: int | None = None) -> None:
        super().__init__(message)
        self.requested = requested
        self.free = free


class Unauthorized(TensorwellError):
    """The token is missing or wrong, or may not do this."""


class Unavailable(TensorwellError, ConnectionError):
    """The service cannot be reached. The call happened wholly or not at all."""


class Timeout(TensorwellError, TimeoutError):
    """The time ran out. The call happened wholly or not at all."""


class WouldBlock(Timeout):
    """The call has changed nothing, and the engine starts it over where it may take its time."""


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"a {x.bit_length()}-bit integer"


_brief = _Brief()
_brief.maxstring = _brief.maxother = 120
_brief.maxlevel = 3


def quote(value: object) -> str:
    """A caller's value for a message, kept short whatever its size."""
    return _brief.repr(value)
