"""The service's settings. Each is a flag of `tensorwell serve` and a `TENSORWELL_*` variable."""

import grp
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorwell.protocol import check_token, is_loopback
from tensorwell_core.sizes import parse_size

_NEEDS = {
    "tls_key": "tls_cert",
    "etcd": "advertise",
    "advertise": "etcd",
    "etcd_password": "etcd_user",
    "etcd_key": "etcd_cert",
}


def _folded(text: object) -> str:
    return str(text).strip().lower()


def _host(text: str) -> str:
    host = _folded(text).strip("[]")
    if not host or "/" in host or host.count(":") == 1:
        raise ValueError("give an address or a name alone, such as 127.0.0.1; see also --port")
    return "127.0.0.1" if host == "localhost" else host


def _socket_path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text.removeprefix("unix://")))


def _group(text: str) -> str:
    try:
        return text if text.isdecimal() else grp.getgrnam(text).gr_name
    except KeyError:
        raise ValueError(f"there is no Unix group {text!r}") from None


def _url(text: str) -> str:
    """The message leaves the text out, which may hold a password."""
    url = text.strip().rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        is_plain = not re.search(r"[\s@?#,]", url) and parts.scheme in ("http", "https", "")
        has_port = parts.port or (parts.scheme and parts.port is None)
        if is_plain and has_port and parts.hostname not in (None, "0.0.0.0", "::"):
            return url
    raise ValueError(
        "give http://host:port or https://host:port, with a host that others can reach"
    )


def _urls(text: str) -> str:
    return ",".join(map(_url, text.replace(",", " ").split() or [text]))


def _origins(text: str) -> str:
    """As browsers send them: in lower case, and without a scheme's usual port."""
    origins = [part.rstrip("/") for part in _folded(text).replace(",", " ").split() or [""]]
    if not all(re.fullmatch(r"https?://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?", o) for o in origins):
        raise ValueError("give each site as https://host or http://host:port, with no path or *")
    return ",".join(o.removesuffix(":443" if o.startswith("https") else ":80") for o in origins)


def _label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", text):
        raise ValueError("give 1 to 64 letters, digits, '_', '.' or '-'")
    return text


Url = Annotated[str, AfterValidator(_url)]
Urls = Annotated[str, AfterValidator(_urls)]
Origins = Annotated[str, AfterValidator(_origins)]
Label = Annotated[str, AfterValidator(_label)]
Host = Annotated[str, AfterValidator(_host)]
SocketPath = Annotated[str, AfterValidator(_socket_path)]
Group = Annotated[str, AfterValidator(_group)]
File = Annotated[FilePath, BeforeValidator(os.path.expanduser)]
LogFormat = Annotated[Literal["text", "json"], BeforeValidator(_folded)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_folded)]
Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]
Token = Annotated[SecretStr, BeforeValidator(check_token)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TENSORWELL_", env_ignore_empty=True, hide_input_in_errors=True
    )

    dir: str | None = Field(None, description="The store's directory, on a tmpfs.")
    host: Host = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8470, ge=0, le=65535, description="The port; 0 takes a free one.")
    uds: SocketPath | None = Field(None, description="Listen on this Unix socket instead.")
    capacity: Size | None = Field(None, description="Such as 8GiB. The store remembers it.")
    disk_dir: str | None = Field(None, description="Where the disk device keeps its files.")
    workers: int = Field(1, ge=1, le=256, description="Processes that serve requests.")
    token: Token | None = Field(None, description="By default, one kept in the directory.")
    read_token: Token | None = Field(None, description="A second token, which may only read.")
    auth: bool = Field(True, description="Whether requests need a token.")
    group: Group | None = Field(None, description="Open the directory to this Unix group.")
    tls_cert: File | None = Field(None, description="Serve HTTPS with this PEM certificate.")
    tls_key: File | None = Field(None, description="Its key, unless that is in the same file.")
    cors_origins: Origins | None = Field(None, description="Sites whose pages may read /zarr.")
    deterministic: bool = Field(True, description="Whether REST's new memory holds NaN.")
    lease_seconds: Seconds = Field(60, description="How long a silent client keeps its handles.")
    stall_seconds: Seconds = Field(30, description="How long a transfer may make no progress.")
    drain_seconds: Seconds = Field(25, description="How long requests may go on after SIGTERM.")
    log_format: LogFormat = Field("text", description="text or json.")
    log_level: LogLevel = Field("info", description="debug, info, warning or error.")
    access_log: bool = Field(False, description="Log every request, not only those that fail.")

    etcd: Urls | None = Field(None, description="Join a cluster: etcd's URLs, between commas.")
    advertise: Url | None = Field(None, description="The URL at which other nodes reach this one.")
    replicas: int = Field(2, ge=1, le=16, description="Nodes that hold each cluster tensor.")
    cluster_name: Label = Field("tensorwell", description="Keeps clusters on one etcd apart.")
    cluster_token: Token | None = Field(None, description="Between nodes; by default, from etcd.")
    node_seconds: int = Field(10, ge=2, le=600, description="Until a silent node is lost.")
    etcd_user: str | None = Field(None, description="For an etcd with authentication.")
    etcd_password: SecretStr | None = Field(None, description="That user's password.")
    etcd_ca: File | None = Field(None, description="The authority of etcd's certificate.")
    etcd_cert: File | None = Field(None, description="A client certificate for etcd.")
    etcd_key: File | None = Field(None, description="That certificate's key.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, message in self._conflicts():
            raise ValidationError.from_exception_data(  # at a field, so that its flag is named
                "Settings",
                [{"type": "value_error", "loc": (name,), "input": None, "ctx": {"error": message}}],
            )
        if self.advertise and "://" not in self.advertise:
            self.advertise = f"{'https' if self.tls_cert else 'http'}://{self.advertise}"
        return self

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.auth and not (self.uds or is_loopback(self.host)):
            yield "host", "with --no-auth, listen on a loopback address or use --uds"
        if not self.auth and self.read_token:
            yield "read_token", "with --no-auth anyone may write, so it would protect nothing"
        if self.uds and self.tls_cert:
            yield "tls_cert", "TLS is for a port; --uds is guarded by the socket's rights"
        if self.uds and self.etcd:
            yield "etcd", "other nodes need a port, and cannot reach --uds"
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                yield name, f"it needs --{needed.replace('_', '-')} too"
