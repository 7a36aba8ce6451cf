"""What client and service agree on beyond the core's JSON: headers and problem documents."""

import ipaddress
import re
import socket
from contextlib import suppress
from typing import Any

from tensorwell_core import errors
from tensorwell_core.documents import Document

SHAPE = "tensorwell-shape"
DTYPE = "tensorwell-dtype"
JSON_LENGTH = "tensorwell-json-length"
"""The body is this many bytes of JSON, and then the arrays that it describes."""
IDEMPOTENCY_KEY = "idempotency-key"
STORE = "tensorwell-store"
"""The id of the store that a request is meant for. Storage ids mean nothing in another."""

PROBLEM_JSON = "application/problem+json"
PROBLEM_URN = "urn:tensorwell:problem:"

STATUSES: dict[type[errors.TensorwellError], int] = {
    errors.InvalidIndex: 400,
    errors.InvalidArgument: 400,
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.Timeout: 408,
    errors.AlreadyExists: 409,
    errors.Conflict: 409,
    errors.Unavailable: 503,
    errors.OutOfMemory: 507,
    errors.TensorwellError: 500,
}


def problem_type(kind: type[errors.TensorwellError]) -> str:
    return PROBLEM_URN + re.sub(r"(?<=.)(?=[A-Z])", "-", kind.__name__).lower()


_BY_TYPE = {problem_type(kind): kind for kind in STATUSES}


def to_problem(error: errors.TensorwellError) -> Document:
    """An RFC 9457 problem document."""
    kind = next(kind for kind in STATUSES if isinstance(error, kind))
    problem: dict[str, Any] = {
        "type": problem_type(kind),
        "title": kind.__name__,
        "status": STATUSES[kind],
        "detail": str(error).encode(errors="backslashreplace").decode(),  # it may quote any input
    }
    if isinstance(error, errors.OutOfMemory):
        problem |= {"requested": error.requested, "free": error.free}
    return problem


def from_problem(problem: Document) -> errors.TensorwellError:
    kind = _BY_TYPE.get(problem["type"], errors.TensorwellError)
    if kind is errors.OutOfMemory:
        return errors.OutOfMemory(problem["detail"], problem.get("requested"), problem.get("free"))
    return kind(problem["detail"])


def check_token(token: object) -> str:
    """Without the newline that a file or a secret often ends in."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
        raise errors.InvalidArgument("a token is printable ASCII characters, with no spaces")
    return token.strip()


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns a name decides what it resolves to."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def skip_pacing_on_loopback(line: socket.socket, host: str) -> None:
    """Before it has a connection. Where BBR is the default, pacing takes a third of the time."""
    if is_loopback(host) and hasattr(socket, "TCP_CONGESTION"):
        with suppress(OSError):  # some sandboxes have no such choice
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
