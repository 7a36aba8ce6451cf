"""Starting the service: its store, its token, its socket and its workers."""

import errno
import os
import resource
import secrets
import shlex
import signal
import socket
import stat
import sys
from contextlib import closing, suppress
from functools import partial

import uvicorn
from pydantic import SecretStr
from uvicorn.supervisors import Multiprocess

from tensorwell_core.errors import Unavailable
from tensorwell_core.sizes import format_size
from tensorwell_core.store.engine import Engine
from tensorwell_service.app import create_app
from tensorwell_service.cluster.copies import set_clustered
from tensorwell_service.connection import Connection
from tensorwell_service.settings import Settings

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75
_EXAMPLE = '{"shape": [2, 3], "ttl": 600}'


def serve(settings: Settings) -> None:
    _raise_descriptor_limit()
    with _listen(settings) as listener:
        settings, capacity = _prepare_store(settings)
        print(_banner(settings, listener, capacity), flush=True)
        config = uvicorn.Config(
            partial(create_app, settings),
            factory=True,
            http=Connection,
            ws="none",
            lifespan="on",
            workers=settings.workers,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(settings.drain_seconds),
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
        )
        # After draining, uvicorn raises the signal again; a clean stop should exit with 0.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda number, frame: sys.exit(0))
        if settings.workers > 1:
            Multiprocess(config, sockets=[listener]).run()
        else:
            uvicorn.Server(config).run([listener])


def _prepare_store(settings: Settings) -> tuple[Settings, int]:
    """Done once, so that workers only open it. The directory keeps the token that is in force."""
    opened = Engine.open(settings.dir, capacity=settings.capacity, disk_dir=settings.disk_dir)
    with closing(opened) as engine:
        set_clustered(engine.site, bool(settings.etcd))
        directory, token = engine.site.directory, settings.token
        if (
            token
            and directory.keep_note("token", token.get_secret_value()) != token.get_secret_value()
        ):
            directory.make_file("token", token.get_secret_value().encode(), replace=True)
        elif settings.auth:
            token = SecretStr(directory.keep_note("token", secrets.token_hex(24)))
        prepared = settings.model_copy(update={"dir": directory.path, "token": token})
        return prepared, engine.site.catalog.board.capacity


def _listen(settings: Settings) -> socket.socket:
    where = settings.uds or f"{settings.host}:{settings.port}"
    try:
        if settings.uds:
            return _listen_on_path(settings.uds)
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=_BACKLOG
        )
    except OSError as error:
        raise Unavailable(f"cannot listen on {where}: {error.strerror or error}") from error
    # Connections inherit these, so a claim ends within a minute of its client's host vanishing.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 3),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


def _listen_on_path(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        is_socket = stat.S_ISSOCK(os.stat(path).st_mode)
        if is_socket and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)  # its service has ended
    return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)


def _raise_descriptor_limit() -> None:
    """Every waiter has a connection, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _banner(settings: Settings, listener: socket.socket, capacity: int) -> str:
    if settings.uds:
        address = f"unix://{os.path.abspath(settings.uds)}"
        target = f"--unix-socket {shlex.quote(os.path.abspath(settings.uds))} http://localhost"
    else:
        host, port = listener.getsockname()[:2]
        address = _url(host, port)
        target = _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    token = f'-H "Authorization: Bearer $(cat {shlex.quote(f"{settings.dir}/token")})" '
    return (
        f"Tensorwell is serving at {address}\n"
        f"  directory  {settings.dir}\n"
        f"  capacity   {format_size(capacity)}\n"
        f"Try it:\n"
        f"  curl {token if settings.auth else ''}{target}/v1/tensors -d '{_EXAMPLE}'"
    )


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
