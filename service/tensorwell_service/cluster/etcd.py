"""etcd's JSON gateway, at whichever of its members answers.

The gateway writes keys and values in base64 and 64-bit integers as strings, and leaves out
whatever is zero, false or empty.
"""

import json
import ssl
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeAlias

import httpx

from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_service.settings import Settings

Clause: TypeAlias = dict[str, Any]

MAX_CLAUSES = 128
"""In one part of a transaction, by the default of etcd's --max-txn-ops."""

# An election takes up to two seconds with etcd's defaults.
_PATIENCE_SECONDS = 3.0
_ATTEMPT_SECONDS = 1.5
_OUTAGE_SECONDS = 0.1
_PAGE_LENGTH = 500
# etcd says nothing on a quiet watch, so only a new one proves that its member is still there.
_QUIET_WATCH_SECONDS = 5.0
# gRPC's codes for what another attempt may not meet: canceled, unknown, deadline exceeded,
# resource exhausted, internal and unavailable.
_TRANSIENT = (1, 2, 4, 8, 13, 14)
# Exhausted by its code, yet it lasts, and reads go on.
_QUOTA_IS_FULL = "database space exceeded"
_UNAUTHENTICATED = 16
# Invalid arguments by their code, yet a new login cures them.
_STALE_LOGIN = ("revision of auth store is old", "user name is empty")


class Entry(NamedTuple):
    key: str
    value: str | None
    """None in the event of a deletion."""
    revision: int


class Answer(NamedTuple):
    succeeded: bool
    revision: int
    found: list[list[Entry]]
    """For each step, what it read."""


class Compacted(Exception):
    """etcd no longer has the history that a watch needs."""


class _Retry(Exception):
    pass


class _NoGateway(_Retry):
    pass


class Etcd:
    """Keys are given and returned without the cluster's root. Every read is linearizable."""

    def __init__(self, settings: Settings) -> None:
        self.interruptions = 0
        """It rises whenever etcd has been out of reach."""
        self._clock_offset = 0.0
        self._urls = _parse_urls(settings.etcd or "")
        self._root = f"/{settings.cluster_name}/".encode()
        self._user, self._password = settings.etcd_user, settings.etcd_password
        self._token: str | None = None
        self._outage: str | None = None
        self._probing = threading.Lock()
        self._http = httpx.Client(
            verify=tls_context(settings),
            # A member that has lost its quorum then says so at once, and ends its watches.
            headers={"grpc-metadata-hasleader": "true"},
            timeout=_ATTEMPT_SECONDS,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )

    # Clauses.

    def get(self, key: str) -> Clause:
        return {"request_range": {"key": self._key(key)}}

    def under(self, prefix: str, after: str = "", limit: int = 0) -> Clause:
        return {"request_range": self._span(prefix, after) | {"limit": limit}}

    def put(self, key: str, value: str, lease: int = 0) -> Clause:
        entry = {"key": self._key(key), "value": _encode(value.encode()), "lease": str(lease)}
        return {"request_put": entry}

    def delete(self, key: str) -> Clause:
        return {"request_delete_range": {"key": self._key(key)}}

    def delete_under(self, prefix: str) -> Clause:
        return {"request_delete_range": self._span(prefix)}

    def is_at(self, key: str, revision: int) -> Clause:
        """A key that does not exist is at revision zero."""
        return {"key": self._key(key), "target": "MOD", "mod_revision": str(revision)}

    def equals(self, key: str, value: str) -> Clause:
        return {"key": self._key(key), "target": "VALUE", "value": _encode(value.encode())}

    def exists(self, key: str) -> Clause:
        return self.is_at(key, 0) | {"result": "GREATER"}

    def is_below(self, key: str, value: str) -> Clause:
        return self.equals(key, value) | {"result": "LESS"}

    def only_if(self, condition: Clause, step: Clause) -> Clause:
        return {"request_txn": {"compare": [condition], "success": [step]}}

    def none_under(self, prefix: str) -> Clause:
        return self._span(prefix) | {"target": "MOD", "mod_revision": "0"}

    # Calls.

    def transact(
        self, then: Sequence[Clause], when: Sequence[Clause] = (), otherwise: Sequence[Clause] = ()
    ) -> Answer:
        """It may be sent more than once, so a write must be safe to repeat."""
        answer = self._call("kv/txn", {"compare": when, "success": then, "failure": otherwise})
        ranges = [step.get("response_range", {}) for step in answer.get("responses", ())]
        found = [[self._entry(pair) for pair in step.get("kvs", ())] for step in ranges]
        return Answer(answer.get("succeeded", False), int(answer["header"]["revision"]), found)

    def read(self, *steps: Clause) -> list[list[Entry]]:
        return self.transact(steps).found

    def keep(self, key: str, value: str, lease: int = 0) -> str:
        """The key's value, which becomes `value` if it had none."""
        answer = self.transact([self.put(key, value, lease)], [self.is_at(key, 0)], [self.get(key)])
        return value if answer.succeeded else str(answer.found[0][0].value)

    def scan(self, prefix: str) -> tuple[list[Entry], int]:
        """Every key with this prefix, as of one revision."""
        entries: list[Entry] = []
        revision = 0
        while True:
            span = self._span(prefix, entries[-1].key if entries else "")
            page = self._call("kv/range", span | {"limit": _PAGE_LENGTH, "revision": str(revision)})
            revision = revision or int(page["header"]["revision"])
            entries += map(self._entry, page.get("kvs", ()))
            if not page.get("more"):
                return entries, revision

    def watch(self, after: int) -> Iterator[list[Entry]]:
        """Changes since a revision, a transaction never split. It ends when it has been quiet."""
        request = {"create_request": self._span("") | {"start_revision": str(after + 1)}}
        timeout = httpx.Timeout(_ATTEMPT_SECONDS, read=_QUIET_WATCH_SECONDS)
        url = f"{self._urls[0]}/v3/watch"
        try:
            with self._http.stream(
                "POST", url, json=request, headers=self._credentials(), timeout=timeout
            ) as response:
                for line in filter(None, response.iter_lines()):
                    result = json.loads(line).get("result")
                    if result and "compact_revision" in result:
                        raise Compacted
                    if not result or result.get("canceled"):
                        self._token = None
                        break
                    yield [self._event(event) for event in result.get("events", ())]
        except httpx.ReadTimeout:
            return
        except (httpx.TransportError, ValueError) as error:
            self.interruptions += 1
            raise Unavailable(f"the watch on etcd broke: {error}") from error
        self.interruptions += 1
        raise Unavailable("etcd ended the watch")

    def grant(self, seconds: float) -> int:
        return int(self._call("lease/grant", {"TTL": round(seconds)})["ID"])

    def renew(self, lease: int) -> bool:
        """False if the lease has ended."""
        return "TTL" in self._call("lease/keepalive", {"ID": str(lease)})["result"]

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", {"ID": str(lease)})

    def now(self) -> float:
        """etcd's time, to within a second, so that nodes agree whatever their own clocks say."""
        return time.time() + self._clock_offset

    def close(self) -> None:
        self._http.close()

    def _call(self, method: str, request: Clause) -> Any:
        """While etcd is down, one thread at a time waits for it: local names need the others."""
        if outage := self._outage:
            if not self._probing.acquire(timeout=_OUTAGE_SECONDS):
                raise Unavailable(outage)
            try:
                if self._outage:
                    return self._insist(method, request, _OUTAGE_SECONDS)
            finally:
                self._probing.release()
        return self._insist(method, request, _PATIENCE_SECONDS)

    def _insist(self, method: str, request: Clause, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            url = self._urls[0]
            try:
                if self._user and not self._token:
                    password = self._password.get_secret_value() if self._password else ""
                    login = {"name": self._user, "password": password}
                    self._token = self._post(url, "auth/authenticate", login, {})["token"]
                answer = self._post(url, method, request, self._credentials())
            except (httpx.TransportError, _Retry) as error:
                self.interruptions += 1
                self._urls = sorted(self._urls, key=lambda other: other == url)
                if time.monotonic() >= deadline:
                    cause = f"etcd is unreachable or has no quorum: {error}"
                    self._outage = outage = str(error) if isinstance(error, _NoGateway) else cause
                    raise Unavailable(outage) from error
                time.sleep(0.02)
            else:
                self._outage = None
                return answer

    def _post(self, url: str, method: str, request: Clause, headers: dict[str, str]) -> Any:
        asked = time.time()
        response = self._http.post(f"{url}/v3/{method}", json=request, headers=headers)
        try:
            answer = response.json()
        except ValueError:
            if response.status_code == httpx.codes.NOT_FOUND:
                raise _NoGateway(
                    f"{url} answers, but has no JSON gateway at /v3: give the client URL of etcd "
                    "3.4 or later, started with --enable-grpc-gateway"
                ) from None
            raise _Retry(f"{response.status_code} {response.text[:200].strip()}") from None
        if response.is_success and "error" not in answer:
            self._set_clock(response.headers.get("date"), asked)
            return answer
        # A streaming call, such as a keep-alive, nests its failure.
        failure = answer["error"] if isinstance(answer.get("error"), dict) else answer
        code, message = failure.get("code", failure.get("grpc_code")), failure.get("message")
        if self._user and (
            code == _UNAUTHENTICATED or any(text in str(message) for text in _STALE_LOGIN)
        ):
            self._token = None
            raise _Retry(message)
        if code in _TRANSIENT and _QUOTA_IS_FULL not in str(message):
            raise _Retry(message)
        raise Unavailable(f"etcd refused this node: {message}")

    def _set_clock(self, date: str | None, asked: float) -> None:
        """Correct it no more than the answer proves necessary: `Date` has whole seconds."""
        if date:
            second = parsedate_to_datetime(date).timestamp()
            least, most = second - time.time(), second + 1 - asked
            self._clock_offset = min(max(self._clock_offset, least), most)

    def _credentials(self) -> dict[str, str]:
        token = self._token
        return {"authorization": token} if token else {}

    def _key(self, key: str) -> str:
        return _encode(self._root + key.encode())

    def _span(self, prefix: str, after: str = "") -> Clause:
        first = self._root + prefix.encode()
        start = max(first, self._root + after.encode() + b"\0") if after else first
        end = first[:-1] + bytes([first[-1] + 1])  # no byte of UTF-8 is 0xFF
        return {"key": _encode(start), "range_end": _encode(end)}

    def _entry(self, pair: Clause) -> Entry:
        key = b64decode(pair["key"]).removeprefix(self._root).decode()
        return Entry(key, b64decode(pair.get("value", "")).decode(), int(pair["mod_revision"]))

    def _event(self, event: Clause) -> Entry:
        entry = self._entry(event["kv"])
        return entry._replace(value=None) if event.get("type") == "DELETE" else entry


def tls_context(settings: Settings) -> ssl.SSLContext:
    if "https://" not in (settings.etcd or ""):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's authorities is slow
    try:
        context = ssl.create_default_context(cafile=settings.etcd_ca)
        if settings.etcd_cert:
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key)
    except OSError as error:
        raise InvalidArgument(f"cannot use --etcd-ca, --etcd-cert or --etcd-key: {error}") from None
    return context


def _parse_urls(text: str) -> list[str]:
    urls = text.replace(",", " ").split()
    return [(url if "://" in url else f"http://{url}").rstrip("/") for url in urls]


def _encode(raw: bytes) -> str:
    return b64encode(raw).decode()
