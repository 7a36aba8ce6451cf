"""The service's settings. Each is a flag of `tensorwell serve` and a `TENSORWELL_*` variable."""

from typing import Annotated

from pydantic import BeforeValidator, Field, FilePath, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensorwell.protocol import check_token
from tensorwell_core.sizes import parse_size

Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]
Token = Annotated[SecretStr, BeforeValidator(check_token)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORWELL_", env_ignore_empty=True)

    dir: str | None = Field(None, description="The store's directory, on a tmpfs.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8470, ge=0, le=65535, description="The port; 0 takes a free one.")
    uds: str | None = Field(None, description="Listen on this Unix socket instead.")
    capacity: Size | None = Field(None, description="Such as 8GiB. The store remembers it.")
    disk_dir: str | None = Field(None, description="Where the disk device keeps its files.")
    workers: int = Field(1, ge=1, le=256, description="Processes that serve requests.")
    token: Token | None = Field(None, description="By default, one kept in the directory.")
    read_token: Token | None = Field(None, description="A second token, which may only read.")
    auth: bool = Field(True, description="Whether requests need a token.")
    deterministic: bool = Field(True, description="Whether REST's new memory holds NaN.")
    lease_seconds: Seconds = Field(60, description="How long a silent client keeps its handles.")
    stall_seconds: Seconds = Field(30, description="How long a transfer may make no progress.")
    drain_seconds: Seconds = Field(25, description="How long requests may go on after SIGTERM.")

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
