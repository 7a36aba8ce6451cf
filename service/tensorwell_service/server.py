"""Starting and stopping the service: its store, its token, its socket and its workers."""

import gc
import resource
import secrets
import signal
from contextlib import closing
from os.path import dirname, realpath

from pydantic import SecretStr

from tensorwell.protocol import check_token
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.store.directory import Directory, locate
from tensorwell_core.store.engine import Engine
from tensorwell_service import logs, tls
from tensorwell_service.app import Api
from tensorwell_service.banner import address, banner
from tensorwell_service.cluster.node_store import become_node
from tensorwell_service.listener import listening
from tensorwell_service.logs import fields, log
from tensorwell_service.settings import Settings
from tensorwell_service.supervisor import STOP_SIGNALS, supervise
from tensorwell_service.worker import Worker


def serve(settings: Settings) -> None:
    logs.configure(settings.log_format, settings.log_level)
    _raise_descriptor_limit()
    context, names = None, []
    if settings.tls_cert:
        context = tls.server_context(settings.tls_cert, settings.tls_key)
        names = tls.certified_names(context, settings.tls_cert)
    if settings.etcd:
        from tensorwell_service.cluster import etcd  # with httpx, a tenth of the time to start

        etcd.tls_context(settings)  # refuses a bad certificate in one line, before any worker
    if settings.uds and realpath(dirname(settings.uds)) == realpath(locate(settings.dir)):
        Engine.open(settings.dir, group=settings.group).close()  # the socket needs its folder
    # Listen first: a second service that was started by mistake must leave the store as it is.
    with listening(settings) as listener:
        if not settings.uds:
            settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        settings, capacity = _prepare_store(settings)
        server = Worker(Api(settings), context)
        for stop in STOP_SIGNALS:  # from before the banner
            signal.signal(stop, server.handle_exit)
        gc.freeze()  # later collections skip the imports, and workers go on sharing their pages
        log.info("serving", extra=fields(at=address(settings), workers=settings.workers))
        print(banner(settings, capacity, names), flush=True)
        if settings.workers > 1:
            supervise(server, settings.workers, listener, settings.drain_seconds)
        else:
            server.run(listener)
    log.info("stopped")


def _prepare_store(settings: Settings) -> tuple[Settings, int]:
    """Done once, so that workers only open it."""
    opened = Engine.open(
        settings.dir, capacity=settings.capacity, disk_dir=settings.disk_dir, group=settings.group
    )
    with closing(opened) as engine:
        if settings.etcd:
            become_node(engine.store)
        elif engine.store.clustered:
            log.warning(
                "this store is a cluster's node, and without --etcd only its local names are "
                "served; `tensorwell leave` frees its replicas and makes it a store of its own"
            )
        directory = engine.store.directory
        token = _token_in_force(directory, settings) if settings.auth else None
        prepared = settings.model_copy(update={"dir": directory.path, "token": token})
        return prepared, engine.store.capacity


def _token_in_force(directory: Directory, settings: Settings) -> SecretStr:
    """The directory keeps it, for the next start and for its owner's clients."""
    given = settings.token and settings.token.get_secret_value()
    read_token = settings.read_token and settings.read_token.get_secret_value()
    token = given or directory.keep_note("token", secrets.token_hex(24))
    if token == read_token:
        raise InvalidArgument("the read-only token must differ from the token that may write")
    try:
        check_token(token)
    except InvalidArgument as error:
        raise InvalidArgument(f"{directory / 'token'} is damaged; remove it ({error})") from None
    if directory.keep_note("token", token) != token:
        directory.make_file("token", token.encode(), replace=True)
    return SecretStr(token)


def _raise_descriptor_limit() -> None:
    """Every waiter has a connection, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
