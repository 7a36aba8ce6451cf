"""Reaching a service: over TLS, on a Unix socket, and from behind another /dev/shm."""

import asyncio
import pickle
import ssl
import subprocess
import sys

import numpy as np
import pytest
from wires import STALL_SECONDS, dial, head, make_certificate, read_to_the_end

import tensorwell as tw
from harness import GiB, MiB, Server, eventually, shared_folder
from tensorwell._http.connection import Connection, read_json

LARGE = np.arange(4 * MiB, dtype=np.int64)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def tls_server(certificate):
    flags = ("--tls-cert", certificate, "--tls-key", certificate.with_name("key.pem"))
    flags += ("--stall-seconds", STALL_SECONDS, "--capacity", "256MiB")
    with shared_folder() as folder, Server(folder, *flags) as server:
        yield server


def exercise(store):
    x = store.put("x", LARGE)
    np.testing.assert_array_equal(store.read("x"), LARGE)
    np.testing.assert_array_equal(x[::3].numpy(), LARGE[::3])
    assert asyncio.run(tw.AsyncStore(store).wait("x")) == x.version
    assert store.once("g", lambda: {"a": LARGE[:3]})["a"].tolist() == [0, 1, 2]
    with pickle.loads(pickle.dumps(store)) as revived:
        assert revived["x"][5].item() == 5
    store.delete("x")
    store.delete_group("g")


def test_everything_works_over_tls(tls_server, certificate):
    with tls_server.connect(shared_memory=False, ca=certificate) as store:
        exercise(store)
        with pytest.raises(tw.OutOfMemory):
            store.put("x", np.broadcast_to(LARGE, (GiB // 1024, len(LARGE))))


def test_the_authority_comes_from_the_environment_or_aconnect(tls_server, certificate, monkeypatch):
    async def capacity(**options):
        async with await tw.aconnect(tls_server.url, tls_server.token, **options) as store:
            return (await store.usage()).capacity

    assert asyncio.run(capacity(ca=certificate)) == 256 * MiB
    monkeypatch.setenv("TENSORWELL_CA", str(certificate))
    assert asyncio.run(capacity()) == 256 * MiB


def test_a_certificate_that_is_not_trusted(tls_server, certificate, tmp_path):
    for ca in (None, make_certificate(tmp_path)):
        with pytest.raises(tw.Unavailable, match="not trusted.*TENSORWELL_CA"):
            tls_server.connect(ca=ca)
    with pytest.raises(tw.Unavailable, match="mismatch"):
        tw.connect(f"https://localhost:{tls_server.port}", tls_server.token, ca=certificate)


def test_a_refused_certificate_is_not_retried(tls_server):
    connection = Connection(tls_server.url, 60)
    retries = connection.retries()
    with pytest.raises(tw.Unavailable, match="not trusted"):
        connection.exchange(lambda: connection.request("GET", "/healthz"), read_json, retries)
    assert retries.count == 0


def test_a_bundle_that_is_missing_or_no_bundle(tls_server, certificate):
    for ca in (certificate.with_name("missing.pem"), certificate.with_name("key.pem")):
        with pytest.raises(tw.InvalidArgument, match=ca.name):
            tls_server.connect(ca=ca)


def test_the_wrong_scheme(server, tls_server):
    with pytest.raises(tw.Unavailable, match="http://"):
        tw.connect(server.url.replace("http", "https"), server.token)
    with pytest.raises(tw.Unavailable, match="https://"):
        tw.connect(tls_server.url.replace("https", "http"), tls_server.token)


def test_a_stalled_download_over_tls_is_dropped(tls_server, certificate):
    context = ssl.create_default_context(cafile=certificate)
    with (
        tw.open(tls_server.directory) as local,
        context.wrap_socket(dial(tls_server), server_hostname="127.0.0.1") as line,
    ):
        local.put("x", LARGE)
        line.sendall(head(tls_server, "GET /v1/data/x"))
        assert line.recv(12) == b"HTTP/1.1 200"
        local.delete("x")
        eventually(lambda: local.usage().used == 0)
        assert len(read_to_the_end(line)) < LARGE.nbytes / 2


def test_an_idle_tls_connection_does_not_hold_up_a_stop(serve, certificate):
    key = certificate.with_name("key.pem")
    server = serve("--tls-cert", certificate, "--tls-key", key, "--drain-seconds", 600)
    with server.connect(shared_memory=False, ca=certificate):
        server.process.terminate()
        assert server.process.wait(25) == 0  # TLS itself gives up after 30 s


def test_everything_works_on_a_unix_socket_and_across_a_restart(serve, directory):
    server = serve("--uds", directory.with_name("socket"))
    with server.connect(shared_memory=False) as store:
        temporary = store.ones(2)
        server.kill()
        server.start()
        assert temporary.tolist() == [1, 1]
        exercise(store)
    with server.connect() as store:
        assert store.shared_memory


@pytest.mark.parametrize(
    "url",
    [
        "ftp://127.0.0.1",
        "http://",
        "127.0.0.1:99999",
        "http://u:secret@127.0.0.1",
        "unix://",
        "a..b",
    ],
)
def test_a_malformed_url(url):
    with pytest.raises(tw.InvalidArgument, match="http://host:port") as refusal:
        tw.connect(url, "token")
    assert "secret" not in str(refusal.value)


def test_urls_as_people_type_them(server):
    for url in (
        f"{server.url}/",
        f" {server.url}\n",
        f"localhost:{server.port}",
        server.url.upper(),
    ):
        with tw.connect(url, f"{server.token}\n", shared_memory=False) as store:
            assert store.usage().capacity == GiB


def test_a_client_with_another_dev_shm(server, local):
    """As in a container. It even has a store of its own at the service's path."""
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("this host forbids user namespaces")
    code = """
import sys, tensorwell as tw
url, token, path = sys.argv[1:]
for _ in range(2):
    with tw.connect(url, token) as store:
        print(store.shared_memory, store["x"].append_(2).tolist())
    try:
        tw.connect(url, token, shared_memory=True)
    except tw.Unavailable as error:
        print("share that directory" in str(error))
    tw.open(path).close()
"""
    local.ones(1, dtype="int8", name="x")
    private = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
    program = [sys.executable, "-c", code, server.url, server.token, str(server.directory)]
    output = subprocess.check_output([*private, *program], text=True, timeout=100)
    assert output.splitlines() == ["False [1, 2]", "True", "False [1, 2, 2]", "True"]
    assert local["x"].tolist() == [1, 2, 2]
