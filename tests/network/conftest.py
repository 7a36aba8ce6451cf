import pytest
from wires import LEASE_SECONDS, STALL_SECONDS, Proxy

import tensorwell as tw
from harness import Server, empty_out, shared_folder


@pytest.fixture(scope="session")
def hasty_server():
    flags = ("--capacity", "1GiB", "--stall-seconds", STALL_SECONDS)
    flags += ("--lease-seconds", LEASE_SECONDS)
    with shared_folder() as folder, Server(folder, *flags) as server:
        yield server


def _local(request, server):
    failures = request.session.testsfailed
    with tw.open(server.directory) as store:
        yield store
        empty_out(store, check=request.session.testsfailed == failures)


@pytest.fixture
def local(request, server):
    """The shared server's store, with no network between. All its memory must come back."""
    yield from _local(request, server)


@pytest.fixture
def hasty_local(request, hasty_server):
    yield from _local(request, hasty_server)


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def remote(server, local, proxy):
    """A client behind the proxy. Every fault that the test asked for must have happened."""
    with tw.connect(proxy.url, server.token, shared_memory=False) as store:
        yield store
    assert not proxy.faults
