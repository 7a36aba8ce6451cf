"""Tokens that reach only the names under a prefix. The store keeps their hashes."""

import hashlib
import re
import secrets
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from tensorwell_core.errors import InvalidArgument, NotFound
from tensorwell_core.names import check_prefix
from tensorwell_core.operations import fields
from tensorwell_core.rights import Rights

if TYPE_CHECKING:
    from tensorwell._http.connection import Connection
    from tensorwell_core.store.local import LocalStore

_MARK = "tw_"
_REVOKED = "revoked "  # before the hash, so that no backup brings the token back
_ID_LENGTH = 12
_MAX_TTL_SECONDS = 100 * 365 * 86_400
_LAST_MOMENT = 1e11  # within the years that a date can have


class Grant(msgspec.Struct, frozen=True):
    """What a token may do."""

    id: str
    """The start of the token's hash, which names it and gives nothing away."""
    prefix: str
    read_only: bool
    created: float
    expires: float | None

    @property
    def rights(self) -> Rights:
        return Rights(self.read_only, self.prefix)

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


class Tokens:
    """Nothing is cached, so that every worker sees a revocation at once."""

    def __init__(self, store: "LocalStore") -> None:
        self._records = store.tokens

    def create(self, prefix: str, read_only: bool, ttl: float | None) -> tuple[Grant, str]:
        _check_reach(prefix)
        if ttl is not None and not 0 < fields.seconds(ttl) <= _MAX_TTL_SECONDS:
            raise InvalidArgument("a token's ttl is more than 0 seconds, and at most 100 years")
        for digest, grant in self._all().items():
            if grant.has_expired:
                self._records.remove(digest)
        token, now = _MARK + secrets.token_hex(24), time.time()
        digest = _digest(token.encode())
        grant = Grant(digest[:_ID_LENGTH], prefix, read_only, now, ttl and now + ttl)
        self._add(digest, grant)
        return grant, token

    def find(self, token: bytes) -> Grant | None:
        """Unless it has expired."""
        record = self._records.find(_digest(token))
        return None if record is None or (grant := _decode(record)).has_expired else grant

    def in_force(self) -> list[Grant]:
        return sorted(self.hashes().values(), key=lambda grant: (grant.prefix, grant.created))

    def revoke(self, token_id: str) -> None:
        for digest, grant in self._all().items():
            if grant.id == token_id and not digest.startswith(_REVOKED):
                self._add(_REVOKED + digest, grant)
                self._records.remove(digest)
                return
        raise NotFound("there is no such token; `tensorwell token list` shows their ids")

    def hashes(self) -> dict[str, Grant]:
        """Those in force, by their hashes, as a backup keeps them."""
        return {
            digest: grant
            for digest, grant in self._all().items()
            if not (grant.has_expired or digest.startswith(_REVOKED))
        }

    def add_hashes(self, grants: Mapping[str, Grant]) -> None:
        """Those that this store has revoked stay revoked."""
        for digest, grant in grants.items():
            _check_reach(grant.prefix)
            if not (re.fullmatch("[0-9a-f]{64}", digest) and grant.id == digest[:_ID_LENGTH]):
                raise InvalidArgument("a token's hash is a SHA-256 in hex, and starts with its id")
            if not all(
                0 <= (moment or 0) < _LAST_MOMENT for moment in (grant.created, grant.expires)
            ):
                raise InvalidArgument("a token's times are in seconds since the epoch")
        known = {digest.removeprefix(_REVOKED) for digest in self._records.all()}
        for digest in grants.keys() - known:
            self._add(digest, grants[digest])

    def _add(self, key: str, grant: Grant) -> None:
        self._records.add(key, msgspec.json.encode(grant).decode())

    def _all(self) -> dict[str, Grant]:
        return {digest: _decode(record) for digest, record in self._records.all().items()}


class ServedTokens:
    """The calls of `Tokens`, as requests to a service."""

    def __init__(self, service: "Connection") -> None:
        self._ask = service.json

    def create(self, prefix: str, read_only: bool, ttl: float | None) -> tuple[Grant, str]:
        asked = {"prefix": prefix, "read_only": read_only, "ttl": ttl}
        made = self._ask("POST", "/v1/tokens", asked, seconds=0)
        return msgspec.convert(made, Grant), made["token"]

    def in_force(self) -> list[Grant]:
        return msgspec.convert(self._ask("GET", "/v1/tokens")["items"], list[Grant])

    def revoke(self, token_id: str) -> None:
        self._ask("DELETE", f"/v1/tokens/{quote(token_id, safe='')}")

    def hashes(self) -> dict[str, Grant]:
        return msgspec.convert(self._ask("GET", "/v1/tokens:hashes")["hashes"], dict[str, Grant])

    def add_hashes(self, grants: Mapping[str, Grant]) -> None:
        self._ask("POST", "/v1/tokens:hashes", {"hashes": msgspec.to_builtins(grants)})


def id_of(id_or_token: str) -> str:
    text = id_or_token.strip()
    return _digest(text.encode())[:_ID_LENGTH] if text.startswith(_MARK) else text


def _check_reach(prefix: str) -> None:
    if not check_prefix(prefix):
        raise InvalidArgument("a token's prefix must not be empty, or it would reach all names")
    if not {"", ".", ".."}.isdisjoint(prefix.split("/")[:-1]):
        raise InvalidArgument(f"no name starts with {prefix!r}; a prefix looks like 'team/'")


def _digest(token: bytes) -> str:
    """A token is 192 random bits, so it needs neither salt nor a slow hash."""
    return hashlib.sha256(token).hexdigest()


_decode = msgspec.json.Decoder(Grant).decode
