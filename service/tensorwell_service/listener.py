"""The socket on which the service listens."""

import errno
import os
import shutil
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensorwell.protocol import skip_pacing_on_loopback
from tensorwell_core.errors import Unavailable
from tensorwell_service.settings import Settings

BACKLOG = 4096


@contextmanager
def listening(settings: Settings) -> Iterator[socket.socket]:
    with ExitStack() as cleanup:
        try:
            if settings.uds:
                _remove_if_abandoned(settings.uds)
                cleanup.callback(_remove_if_abandoned, settings.uds)
                listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                _listen_on_path(listener, settings.uds, settings.group)
            else:
                listener = cleanup.enter_context(_listen_on_port(settings.host, settings.port))
        except OSError as error:
            where = settings.uds or f"{settings.host}, port {settings.port}"
            cause = str(error.strerror or error).partition(" (while attempting")[0]
            raise Unavailable(f"cannot listen on {where}: {cause}") from error
        yield listener


def _listen_on_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(
        (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
    )
    skip_pacing_on_loopback(listener, host)
    # Connections inherit these, so a claim ends within a minute of its client's host vanishing.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 3),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


def _listen_on_path(listener: socket.socket, path: str, group: str | None) -> None:
    """Nobody can connect before `listen`, by when the socket has its rights."""
    listener.bind(path)
    if group:
        shutil.chown(path, group=int(group) if group.isdecimal() else group)
    os.chmod(path, 0o660 if group else 0o600)
    listener.listen(BACKLOG)


def _remove_if_abandoned(path: str) -> None:
    """A socket that answers belongs to another service, such as our successor."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
