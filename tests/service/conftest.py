import pytest
from watched import READ_TOKEN, Watched

from harness import empty_out, shared_folder


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with a read-only token, which logs every request.

    Each file has its own, since tokens, leases, counters and the log stay behind.
    """
    folder = tmp_path_factory.mktemp("guarded")
    flags = ("--capacity", "256MiB", "--disk-dir", folder / "disk", "--access-log")
    with (
        shared_folder() as directory,
        Watched(directory, folder, *flags, env={"TENSORWELL_READ_TOKEN": READ_TOKEN}) as server,
    ):
        yield server


@pytest.fixture
def owner(request, guarded):
    """Its store, mapped, and emptied afterwards."""
    failures = request.session.testsfailed
    with guarded.connect(shared_memory=True) as store:
        yield store
        empty_out(store, check=request.session.testsfailed == failures)


@pytest.fixture
def scoped(guarded):
    """Makes read-only tokens of a prefix for it."""

    def create(prefix):
        with guarded.http() as http:
            made = http.post("/v1/tokens", json={"prefix": prefix, "read_only": True})
        return made.raise_for_status().json()["token"]

    return create


@pytest.fixture
def watch(directory, tmp_path):
    """Like `serve`, with the log kept."""
    servers = []

    def start(*flags, **options):
        servers.append(Watched(directory, tmp_path, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
