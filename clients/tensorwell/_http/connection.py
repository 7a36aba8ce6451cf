"""Requests to one service: the token, retries and errors."""

import json
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from tensorwell import protocol
from tensorwell._http.address import Address, Proxy
from tensorwell._http.response import Response
from tensorwell._http.retries import OUTAGES, RETRY_SECONDS, Retries
from tensorwell._http.sockets import TransportError
from tensorwell._http.transport import Request, Transport
from tensorwell_core import fibers
from tensorwell_core.documents import Document
from tensorwell_core.errors import InvalidArgument, Unavailable, quote
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Chunk

T = TypeVar("T")

_LONGEST_SECONDS = 1e6  # a socket counts its timeout in 32 bits of milliseconds
_GATEWAY_ERRORS = (502, 503, 504)


class Connection:
    def __init__(
        self, url: str, timeout: float, ca: StrPath | None = None, *, direct: bool = False
    ) -> None:
        """A `direct` one passes over the proxy that the environment names."""
        self.address = Address.parse(url)
        ca = ca or os.environ.get("TENSORWELL_CA")
        self.ca = os.path.abspath(os.path.expanduser(ca)) if ca else None
        self.url = self.address.url
        self.token: str | None = None
        self.store_id: str | None = None
        self.timeout = timeout
        self._host = self.address.authority
        self._proxy = None if direct else Proxy.to(self.address)
        self._tls = _trusting(self.ca) if self.address.scheme == "https" else None
        self._transports: dict[int, Transport] = {}

    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[Chunk] = b"",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        waits: bool = False,
    ) -> Request:
        """`path` is quoted already. A body in chunks needs its Content-Length in `headers`."""
        all_headers = {"host": self._host}
        if self.token:
            all_headers["authorization"] = f"Bearer {self.token}"
        if self.store_id:
            all_headers[protocol.STORE] = self.store_id
        if isinstance(body, bytes) and method != "GET":
            all_headers["content-length"] = str(len(body))
        if headers:
            all_headers.update(headers)
        seconds = min(timeout or self.timeout, _LONGEST_SECONDS)
        return Request(method, self.address.prefix + path, all_headers, body, seconds, waits)

    def exchange(
        self,
        make_request: Callable[[], Request],
        receive: Callable[[Response], T],
        retries: Retries | None = None,
    ) -> T:
        """Send, and read the answer, until both succeed. `receive` must close the response."""
        while True:
            request = make_request()
            try:
                response = self.transport().send(request)
                try:
                    return receive(response)
                except BaseException:
                    response.close()
                    raise
            except TransportError as error:
                retries = retries or self.retries()
                fibers.sleep(retries.pause_after(error), interruptible=request.waits)

    def json(
        self,
        method: str,
        path: str,
        document: object = None,
        seconds: float = RETRY_SECONDS,
        timeout: float | None = None,
    ) -> Any:
        body = b"" if document is None else msgspec.json.encode(document)
        return self.exchange(
            lambda: self.request(method, path, body, timeout=timeout),
            read_json,
            self.retries(seconds),
        )

    @contextmanager
    def stream(self, make_request: Callable[[], Request]) -> Iterator[Response]:
        """A response whose body the caller consumes as it comes, and so cannot have again."""
        with closing(self.exchange(make_request, checked)) as response:
            try:
                yield response
            except TransportError as error:
                self.retries(0).pause_after(error)

    def retries(self, seconds: float = RETRY_SECONDS, outages: float = OUTAGES) -> Retries:
        return Retries(self.url, min(seconds, self.timeout), outages)

    def transport(self) -> Transport:
        """A forked child must not speak on its parent's sockets."""
        pid = os.getpid()
        if pid not in self._transports:
            self._transports.setdefault(pid, Transport(self.address, self._tls, self._proxy))
        return self._transports[pid]

    def close(self) -> None:
        self.transport().close()


def checked(response: Response) -> Response:
    if response.status_code < 300:
        return response
    body = response.read()
    if "retry-after" not in response.headers and (problem := _our_problem(body)):
        raise protocol.from_problem(problem)
    if response.status_code in _GATEWAY_ERRORS:  # a proxy before a restart, or the service draining
        raise TransportError(f"status {response.status_code}")
    if response.status_code == 413:
        raise InvalidArgument(
            "a proxy in front of the service refuses a body of this size; raise its limit "
            "(client_max_body_size in nginx)"
        )
    raise Unavailable(
        f"the answer, with status {response.status_code}, is not Tensorwell's: {quote(body)}"
    )


def _our_problem(body: bytes) -> Document | None:
    """A gateway's own errors may be problem documents too."""
    with suppress(ValueError):
        match problem := json.loads(body):
            case {"type": str(kind), "detail": str()} if kind.startswith(protocol.PROBLEM_URN):
                return dict(problem)
    return None


def read_json(response: Response) -> Any:
    body = checked(response).read()
    try:
        return msgspec.json.decode(body) if body else None
    except ValueError as error:
        raise Unavailable(f"the answer is not Tensorwell's: {quote(body)}") from error


def _trusting(ca: str | None) -> ssl.SSLContext:
    try:
        if ca:
            return ssl.create_default_context(cafile=ca)
        import httpx  # its choice of authorities is the one that Python's users expect

        return httpx.create_ssl_context()
    except OSError as error:
        raise InvalidArgument(f"cannot read PEM certificates from {ca}: {error}") from error
