"""Sending requests to one service: addresses, the token, retries and errors."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar

import httpx

from tensorwell import protocol
from tensorwell._http.transport import CONNECT_SECONDS, Request, Response, Transport
from tensorwell_core.errors import InvalidArgument, Timeout, Unavailable, quote
from tensorwell_core.store.directory import StrPath
from tensorwell_core.stream import Chunk

T = TypeVar("T")
R = TypeVar("R", bound=Response | httpx.Response)

# Long enough for a service to drain and restart.
RETRY_SECONDS = 30.0
_OUTAGES = 3
# An attempt that lasted this long was being served, so its failure begins another outage.
_SERVED_SECONDS = 1.0
_LONGEST_SECONDS = 1e6  # a socket counts its timeout in 32 bits of milliseconds
_GATEWAY_ERRORS = (502, 503, 504)


class Retries:
    """Decides whether a failed attempt is followed by another, and after what pause."""

    def __init__(self, url: str, seconds: float, outages: float = _OUTAGES) -> None:
        """It rides out that many `outages`, of `seconds` each."""
        self.count = 0
        self._url = url
        self._seconds = seconds
        self._outages = outages
        self._deadline: float | None = None
        self._attempted_at, self._was_away = time.monotonic(), False

    def pause_after(self, error: httpx.TransportError) -> float:
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            raise Timeout(f"the service at {self._url} did not answer in time") from error
        if refusal := _tls_refusal(error):
            raise Unavailable(f"cannot speak TLS with {self._url}: {refusal}") from error
        now = time.monotonic()
        connected = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        was_back = connected and (self._was_away or now - self._attempted_at > _SERVED_SECONDS)
        if self._deadline is None or was_back:
            self._deadline, self._outages = now + self._seconds, self._outages - 1
        if now >= self._deadline or self._outages < 0:
            failure = "lost the connection to" if connected else "cannot reach"
            raise Unavailable(f"{failure} the service at {self._url}: {error}") from error
        self._attempted_at, self._was_away = now, not connected
        self.count += 1
        return 0.0 if self.count == 1 else min(0.01 * 2 ** min(self.count, 8), 0.25)


class Connection:
    def __init__(self, url: str, timeout: float, ca: StrPath | None = None) -> None:
        self._base, self._socket_path = _parse(url)
        ca = ca or os.environ.get("TENSORWELL_CA")
        self.ca = os.path.abspath(os.path.expanduser(ca)) if ca else None
        self.url = url if self._socket_path else str(self._base)
        self.token: str | None = None
        self.store_id: str | None = None
        self.timeout = timeout
        self._host = self._base.netloc.decode()
        self._prefix = self._base.raw_path.decode().rstrip("/")
        self._transports: dict[int, Transport] = {}

    @property
    def is_local(self) -> bool:
        """Whether its address can only be on this host."""
        return self._socket_path is not None or protocol.is_loopback(self._base.host)

    def is_at(self, url: str) -> bool:
        try:
            base, socket_path = _parse(url)
        except InvalidArgument:
            return False
        ours = (str(self._base).rstrip("/"), self._socket_path)
        return (str(base).rstrip("/"), socket_path) == ours

    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[Chunk] = b"",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Request:
        """`path` is quoted already. A body in chunks needs its Content-Length in `headers`."""
        all_headers = {"host": self._host}
        if self.token:
            all_headers["authorization"] = f"Bearer {self.token}"
        if self.store_id:
            all_headers[protocol.STORE] = self.store_id
        if isinstance(body, bytes) and method != "GET":
            all_headers["content-length"] = str(len(body))
        all_headers.update(headers or {})
        seconds = min(timeout or self.timeout, _LONGEST_SECONDS)
        return Request(method, self._prefix + path, all_headers, body, seconds)

    def exchange(
        self,
        make_request: Callable[[], Request],
        receive: Callable[[Response], T],
        retries: Retries | None = None,
    ) -> T:
        """Send, and read the answer, until both succeed. `receive` must close the response."""
        retries = retries or self.retries()
        while True:
            try:
                response = self._transport().send(make_request())
                try:
                    return receive(response)
                except BaseException:
                    response.close()
                    raise
            except httpx.TransportError as error:
                time.sleep(retries.pause_after(error))

    def json(
        self,
        method: str,
        path: str,
        document: object = None,
        seconds: float = RETRY_SECONDS,
        timeout: float | None = None,
    ) -> Any:
        body = b"" if document is None else json.dumps(document).encode()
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
            except httpx.TransportError as error:
                self.retries(0).pause_after(error)

    async def json_async(self, make_request: Callable[[], Request], retries: Retries) -> Any:
        """On a connection of its own, for requests that mostly wait."""
        import asyncio

        options: dict[str, Any] = {
            "uds": self._socket_path,
            "verify": self._tls or _trusting_nobody(),
        }
        while True:
            try:
                async with httpx.AsyncHTTPTransport(**options) as transport:
                    response = await transport.handle_async_request(self._for_httpx(make_request()))
                    await response.aread()
                return read_json(response)
            except httpx.TransportError as error:
                await asyncio.sleep(retries.pause_after(error))

    def retries(self, seconds: float = RETRY_SECONDS, outages: float = _OUTAGES) -> Retries:
        return Retries(self.url, min(seconds, self.timeout), outages)

    def close(self) -> None:
        if transport := self._transports.pop(os.getpid(), None):
            transport.close()

    def _transport(self) -> Transport:
        """A forked child must not speak on its parent's sockets."""
        pid = os.getpid()
        if pid not in self._transports:
            host, port = self._base.raw_host.decode(), self._base.port
            address = (host, (443 if self._tls else 80) if port is None else port)
            self._transports.setdefault(pid, Transport(self._socket_path or address, self._tls))
        return self._transports[pid]

    def _for_httpx(self, request: Request) -> httpx.Request:
        """For one without a body."""
        url = self._base.copy_with(raw_path=request.target.encode())
        limits = httpx.Timeout(request.timeout, connect=min(request.timeout, CONNECT_SECONDS))
        return httpx.Request(
            request.method, url, headers=request.headers, extensions={"timeout": limits.as_dict()}
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return _trusting(self.ca) if self._base.scheme == "https" else None


def checked(response: R) -> R:
    if response.status_code < 300:
        return response
    body = response.read()
    if (
        response.headers.get("content-type") == protocol.PROBLEM_JSON
        and "retry-after" not in response.headers
    ):
        raise protocol.from_problem(json.loads(body))
    if response.status_code in _GATEWAY_ERRORS:  # a proxy before a restart, or the service draining
        raise httpx.RemoteProtocolError(f"status {response.status_code}")
    raise Unavailable(
        f"the answer, with status {response.status_code}, is not Tensorwell's: {quote(body)}"
    )


def read_json(response: Response | httpx.Response) -> Any:
    body = checked(response).read()
    try:
        return json.loads(body) if body else None
    except ValueError as error:
        raise Unavailable(f"the answer is not Tensorwell's: {quote(body)}") from error


def _trusting(ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca) if ca else httpx.create_ssl_context()
    except OSError as error:
        raise InvalidArgument(f"cannot read PEM certificates from {ca}: {error}") from error


@cache
def _trusting_nobody() -> ssl.SSLContext:
    """httpx wants a context even for plain HTTP, and loading certificates is slow."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _tls_refusal(error: BaseException | None) -> str | None:
    """Why a handshake failed, if another would fail in the same way."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({error.verify_message}); ca= or TENSORWELL_CA "
                "names the authority to trust"
            )
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            return "it speaks plain HTTP, so its URL starts with http://"
        error = error.__cause__ or error.__context__
    return None


def _parse(url: str) -> tuple[httpx.URL, str | None]:
    """Its message does not repeat the URL, which may hold a password."""
    malformed = InvalidArgument(
        "a service's URL is http://host:port, https://host:port or unix:///path"
    )
    text = str(url).strip()
    if text.startswith("unix:"):
        if not (path := text.removeprefix("unix:").removeprefix("//")):
            raise malformed
        return httpx.URL("http://localhost"), os.path.abspath(path)
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
        parsed.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        raise malformed from None
    has_address = parsed.host and 0 <= (parsed.port or 0) < 1 << 16
    if parsed.scheme not in ("http", "https") or not has_address or parsed.query or parsed.userinfo:
        raise malformed
    return parsed, None
