"""Which store a command works on, and reaching it."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorwell as tw
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.store import directory
from tensorwell_service.cli.commands import Misuse, refuse_blanks
from tensorwell_service.cli.output import tell

if TYPE_CHECKING:
    from tensorwell._http.connection import Connection
    from tensorwell_core.store.local import LocalStore
    from tensorwell_service.tokens import ServedTokens, Tokens

_FLAGS = {
    "dir": ("PATH", "The store's directory."),
    "url": ("URL", "A service, at http://host:port or unix:///path."),
    "token": ("TOKEN", "The service's token. Prefer TENSORWELL_TOKEN, which ps does not show."),
    "ca": ("FILE", "The authority that signed an https service's certificate."),
    "disk_dir": ("PATH", "Where the store in a directory keeps its disk device."),
}


@dataclass(frozen=True)
class Target:
    """A service if there is a `url`, and otherwise a directory."""

    dir: str | None = None
    url: str | None = None
    token: str | None = None
    ca: str | None = None
    disk_dir: str | None = None

    @staticmethod
    def of(flags: dict[str, Any]) -> "Target":
        given = {name: flags[name] for name in _FLAGS if flags.get(name) is not None}
        refuse_blanks(given)
        if "dir" in given and "url" in given:
            raise Misuse("give --dir or --url, not both")
        if "dir" not in given:
            given.setdefault("url", os.environ.get("TENSORWELL_URL") or None)
            if not given["url"] and given.keys() & {"token", "ca"}:
                raise Misuse("--token and --ca are for a service: give --url too")
        if given.get("url") and "disk_dir" in given:
            raise Misuse("--disk-dir needs --dir: a service has its own disk directory")
        return Target(**given)

    @property
    def path(self) -> str:
        return directory.locate(self.dir)

    @property
    def has_store(self) -> bool:
        try:
            os.stat(f"{self.path}/id")
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            raise tw.Unauthorized(f"this user may not open {self.path}; try --url") from None
        return True

    def open(self, *names: str, create: bool = False, timeout: float = 120.0) -> tw.Store:
        """The store, in order to work on these names."""
        if self.url:
            return tw.connect(self.url, self.token, ca=self.ca, timeout=timeout)
        if any(name.startswith(CLUSTER_PREFIX) for name in names) and self.hides_a_cluster():
            raise tw.InvalidArgument(f"on a cluster's node, {CLUSTER_PREFIX} names need --url")
        is_new = not self.has_store
        if not create:
            self._check_exists()
        store = tw.open(self.path, disk_dir=self.disk_dir)
        if is_new:
            tell(f"created a store in {self.path}")
        return store

    def hides_a_cluster(self) -> bool:
        """Whether this is a node's directory, which does not know the cluster's names."""
        if self.url or not self.has_store:
            return False
        with self.insides() as store:
            return store.clustered

    def tell_what_is_hidden(self, prefix: str) -> None:
        if CLUSTER_PREFIX.startswith(prefix) and self.hides_a_cluster():
            tell(f"{CLUSTER_PREFIX} names are left out: they need --url")

    @contextmanager
    def insides(self) -> Iterator["LocalStore"]:
        """The insides of the store in the directory."""
        from tensorwell_core.store.engine import Engine

        with self.open(), closing(Engine.open(self.path)) as engine:
            yield engine.store

    @contextmanager
    def service(self) -> Iterator["Connection"]:
        """For the requests that the client has no call for. It finds the token as a client does."""
        from tensorwell._http.connection import Connection

        with tw.connect(self.url, self.token, ca=self.ca, shared_memory=False) as store:
            address = store._session.address
        with closing(Connection(str(address.url), address.timeout, address.ca)) as connection:
            connection.token = address.token
            yield connection

    @contextmanager
    def tokens(self) -> Iterator["Tokens | ServedTokens"]:
        from tensorwell_service.tokens import ServedTokens, Tokens

        if self.url:
            with self.service() as service:
                yield ServedTokens(service)
        else:
            with self.insides() as store:
                yield Tokens(store)

    def _check_exists(self) -> None:
        """Naming a disk directory is asking for its tensors back, as after a reboot."""
        if self.disk_dir:
            if not os.path.isdir(os.path.expanduser(self.disk_dir)):
                raise tw.NotFound(f"there is no disk directory at {self.disk_dir}")
        elif not self.has_store:
            raise tw.NotFound(
                f"there is no store in {self.path}; name one with --dir or --url, or make one with "
                "serve, put or load"
            )


def on_target(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Target`, with the flags that choose one."""

    @wraps(command)
    def with_flags(**flags: Any) -> None:
        command(Target.of(flags), **{name: flags[name] for name in flags.keys() - _FLAGS.keys()})

    _, *own = inspect.signature(command).parameters.values()
    parameters = own + [_parameter(name, *about) for name, about in _FLAGS.items()]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _parameter(name: str, metavar: str, help: str) -> inspect.Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=help)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )
