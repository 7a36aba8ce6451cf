"""`store` runs a test on every path to a store, and fails it if any memory stays behind."""

import importlib
import os
import pkgutil
import signal
from contextlib import suppress

import hypothesis
import pytest

import tensorwell as tw
from harness import Server, empty_out, shared_folder

PATHS = ["embedded", "shared_memory", "http"]
CAPACITY = "1GiB"

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every program that a test interrupts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish(session):
    if any(item.get_closest_marker("hypothesis") for item in session.items):
        _import_every_module()


def _import_every_module():
    """Hypothesis draws on the constants of those imported so far, so its examples would vary."""
    for name in ("tensorwell_core", "tensorwell", "tensorwell_service"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith((".__main__", ".torchrl")):
                with suppress(ImportError):  # it needs torch
                    importlib.import_module(module.name)


@pytest.fixture(scope="session", autouse=True)
def isolated_from_the_users_store():
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORWELL_")]:
            patch.delenv(name)
        patch.setenv("TENSORWELL_DIR", str(folder / "default"))
        yield


@pytest.fixture
def directory():
    """Where a new store can go."""
    with shared_folder() as folder:
        yield folder / "store"


@pytest.fixture
def serve(directory):
    """Starts a server of the test's own on `directory`, with the given flags."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(directory, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def _shared_server(tmp_path_factory, *flags):
    flags += ("--capacity", CAPACITY, "--disk-dir", tmp_path_factory.mktemp("disk"))
    with shared_folder() as folder, Server(folder, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by many tests: use it through `store`, `open_store` or `http`, which clean up."""
    yield from _shared_server(tmp_path_factory)


@pytest.fixture(scope="session")
def server_with_workers(tmp_path_factory):
    yield from _shared_server(tmp_path_factory, "--workers", 4)


@pytest.fixture(scope="session")
def embedded_directory(tmp_path_factory):
    with shared_folder() as folder:
        tw.open(folder, capacity=CAPACITY, disk_dir=tmp_path_factory.mktemp("disk")).close()
        yield folder


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def open_store(request, path):
    """Opens the test's store, as often as it is called."""

    def reach(**options):
        if path == "embedded":
            return tw.open(request.getfixturevalue("embedded_directory"), **options)
        server = request.getfixturevalue("server_with_workers" if path == "workers" else "server")
        return server.connect(shared_memory=path == "shared_memory", **options)

    def opener(**options):
        opened.append(reach(**options))
        return opened[-1]

    opened = []
    with reach() as keeper:
        failures = request.session.testsfailed
        yield opener
        for store in opened:
            store.close()
        # A failure's traceback still holds the test's tensors.
        empty_out(keeper, check=request.session.testsfailed == failures)


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def http(request, server):
    """A plain HTTP client for the shared server."""
    failures = request.session.testsfailed
    with server.http() as client:
        yield client
    with server.connect() as keeper:
        empty_out(keeper, check=request.session.testsfailed == failures)
