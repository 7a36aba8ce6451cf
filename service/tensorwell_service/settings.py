"""The service's settings. Each is a flag of `tensorwell serve` and a `TENSORWELL_*` variable."""

import grp
import ipaddress
import os
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    SecretStr,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorwell.protocol import check_token
from tensorwell_core.sizes import parse_size


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns a name decides what it resolves to."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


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
    deterministic: bool = Field(True, description="Whether REST's new memory holds NaN.")
    lease_seconds: Seconds = Field(60, description="How long a silent client keeps its handles.")
    stall_seconds: Seconds = Field(30, description="How long a transfer may make no progress.")
    drain_seconds: Seconds = Field(25, description="How long requests may go on after SIGTERM.")
    log_format: LogFormat = Field("text", description="text or json.")
    log_level: LogLevel = Field("info", description="debug, info, warning or error.")
    access_log: bool = Field(False, description="Log every request, not only those that fail.")

    etcd: str | None = Field(None, description="Join a cluster: etcd's URLs, between commas.")
    advertise: str | None = Field(None, description="The URL at which other nodes reach this one.")
    replicas: int = Field(2, ge=1, le=16, description="Nodes that hold each cluster tensor.")
    cluster_name: str = Field("tensorwell", description="Keeps clusters on one etcd apart.")
    cluster_token: Token | None = Field(None, description="Between nodes; by default, from etcd.")
    node_seconds: int = Field(10, ge=2, le=600, description="Until a silent node is lost.")
    etcd_user: str | None = Field(None, description="For an etcd with authentication.")
    etcd_password: SecretStr | None = Field(None, description="That user's password.")
    etcd_ca: FilePath | None = Field(None, description="The authority of etcd's certificate.")
    etcd_cert: FilePath | None = Field(None, description="A client certificate for etcd.")
    etcd_key: FilePath | None = Field(None, description="That certificate's key.")

    # These check a field against earlier ones, so that an error can name its flag.

    @field_validator("auth")
    @classmethod
    def _check_auth(cls, auth: bool, info: ValidationInfo) -> bool:
        if not auth and not (info.data.get("uds") or is_loopback(info.data.get("host", ""))):
            raise ValueError("--no-auth is allowed only on a loopback address or with --uds")
        if not auth and info.data.get("read_token"):
            raise ValueError("with --no-auth anyone may write, so --read-token protects nothing")
        return auth

    @field_validator("tls_cert")
    @classmethod
    def _check_cert(cls, cert: File | None, info: ValidationInfo) -> File | None:
        if cert and info.data.get("uds"):
            raise ValueError("TLS is for a port; a Unix socket is guarded by its rights")
        return cert

    @field_validator("tls_key")
    @classmethod
    def _check_key(cls, key: File | None, info: ValidationInfo) -> File | None:
        if key and not info.data.get("tls_cert"):
            raise ValueError("a key needs its certificate: give --tls-cert too")
        return key
