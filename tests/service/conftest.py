import pytest
from watched import READ_TOKEN, Watched

from harness import empty_out, shared_folder


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A shared server with a read-only token, which logs every request."""
    folder = tmp_path_factory.mktemp("guarded")
    flags = ("--capacity", "256MiB", "--disk-dir", folder / "disk", "--access-log")
    with (
        shared_folder() as directory,
        Watched(directory, folder, *flags, env={"TENSORWELL_READ_TOKEN": READ_TOKEN}) as server,
    ):
        yield server


@pytest.fixture
def owner(guarded):
    """Its store, mapped, and emptied afterwards."""
    with guarded.connect(shared_memory=True) as store:
        yield store
        empty_out(store, check=False)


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
