"""Behind a real nginx with its default settings, and through the proxy that HTTP_PROXY names."""

import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urljoin

import numpy as np
import pytest
from wires import STALL_SECONDS, make_certificate

import tensorwell as tw
from harness import MiB, eventually, free_port, python
from tensorwell._http.address import Address, Proxy

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /team/store/ {{ proxy_pass {upstream}/; {extra} }}
    }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, server, extra=""):
    if not NGINX:
        pytest.skip("needs nginx")
    port = free_port()
    text = CONFIGURATION.format(port=port, upstream=server.url, extra=extra)
    (folder / "nginx.conf").write_text(text)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}/team/store"
        finally:
            process.kill()


def test_once_loads_once_and_at_once_behind_nginx(hasty_server, hasty_local, tmp_path):
    """The loader outlasts the time for which nginx lets an answer be silent."""
    loads = []

    def load():
        loads.append(None)
        time.sleep(STALL_SECONDS + 0.6)
        return {"a": np.ones(2)}

    def once(url):
        with tw.connect(url, hasty_server.token, shared_memory=False, timeout=20) as store:
            return store.once("g", load, timeout=20).version

    short = f"proxy_read_timeout {STALL_SECONDS}s;"
    with nginx(tmp_path, hasty_server, short) as url, ThreadPoolExecutor() as threads:
        assert len(set(threads.map(once, [url] * 3))) == len(loads) == 1


def test_a_killed_loaders_turn_ends_behind_nginx(server, local, tmp_path):
    code = """
    store = tw.connect(*sys.argv[1:], shared_memory=False, timeout=20)
    store.once("g", lambda: print("loading", flush=True) or input())
    """
    with nginx(tmp_path, server) as url, python(code, url, server.token) as loader:
        assert loader.stdout.readline() == "loading\n"
        with tw.connect(url, server.token, shared_memory=False) as store:
            with pytest.raises(tw.Timeout):
                store.once("g", lambda: pytest.fail("another is loading"), timeout=0.1)
            loader.kill()
            assert store.once("g", lambda: {"a": [7]}, timeout=20)["a"].tolist() == [7]


@pytest.mark.parametrize(
    ("path", "arguments"),
    [("tensors", {"shape": [1]}), ("tensors:ones", {"shape": [1]}), ("tensors/a/b:clone", {})],
)
def test_location_keeps_the_prefix_of_nginx(server, local, tmp_path, path, arguments):
    local.ones(1, name="a/b")
    with nginx(tmp_path, server) as url, server.http() as http:
        for base in (url, server.url):
            made = http.post(f"{base}/v1/{path}", json=arguments | {"name": "c/d é:e"})
            location = urljoin(str(made.url), made.headers["location"])
            assert location == f"{base}/v1/tensors/c/d%20%C3%A9%3Ae"
            assert http.delete(location).status_code == 204


def test_location_after_a_slash_that_nginx_decodes(server, local, tmp_path):
    local.ones(1, name="a/b")
    named = "proxy_set_header X-Forwarded-Prefix /team/store;"
    with nginx(tmp_path, server, named) as url, server.http() as http:
        for base in (url, server.url):
            made = http.post(f"{base}/v1/tensors/a%2Fb:clone", json={"name": "c"})
            assert urljoin(str(made.url), made.headers["location"]) == f"{base}/v1/tensors/c"
            local.delete("c")


def test_a_body_that_nginx_refuses_names_the_setting(server, local, tmp_path):
    with (
        nginx(tmp_path, server) as url,
        tw.connect(url, server.token, shared_memory=False) as store,
    ):
        with pytest.raises(tw.InvalidArgument, match="client_max_body_size"):
            store.put("x", np.ones(MiB))
        local.put("x", np.arange(MiB))
        assert store.read("x")[-1] == MiB - 1


class ForwardProxy(socketserver.ThreadingTCPServer):
    """Whatever host it is asked for, it leads to the test's own server."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.port, self.heads = server.port, []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as line:
            self.server.heads.append(head := client.recv(MiB))
            if head.startswith(b"CONNECT"):
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                line.sendall(head)
            while data := (source := select.select([client, line], [], [])[0][0]).recv(MiB):
                (line if source is client else client).sendall(data)


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


def test_http_proxy_is_used_with_its_password(server, local, environment):
    with ForwardProxy(server) as proxy:
        environment("HTTP_PROXY", f"http://me:p%40ss@{proxy.address}")
        with tw.connect("store.invalid:81", server.token, shared_memory=False) as store:
            assert store.put("x", np.arange(MiB))[-1].item() == MiB - 1
    assert proxy.heads[0].startswith(b"GET http://store.invalid:81/v1/store HTTP/1.1\r\n")
    assert b"proxy-authorization: Basic bWU6cEBzcw==\r\n" in proxy.heads[0]


def test_https_goes_through_a_tunnel_that_sees_no_token(serve, environment, tmp_path):
    certificate = make_certificate(tmp_path, "DNS:store.invalid")
    server = serve("--tls-cert", certificate, "--tls-key", tmp_path / "key.pem")
    with ForwardProxy(server) as proxy:
        environment("https_proxy", proxy.address)
        url = "https://store.invalid"
        with tw.connect(url, server.token, shared_memory=False, ca=certificate) as store:
            assert store.ones(2).tolist() == [1, 1]
    assert proxy.heads[0] == b"CONNECT %b HTTP/1.1\r\nhost: %b\r\n\r\n" % (
        2 * (b"store.invalid:443",)
    )


def test_loopback_and_no_proxy_go_directly(server, local, environment):
    with ForwardProxy(server) as proxy:
        environment("ALL_PROXY", proxy.address)
        server.connect(shared_memory=False).close()
        assert not proxy.heads
        environment("NO_PROXY", "a.invalid, .b.invalid")
        hosts = ["a.invalid:1", "x.b.invalid", "c.invalid"]
        assert [bool(Proxy.to(Address.parse(host))) for host in hosts] == [False, False, True]


def test_a_proxy_that_cannot_be_used_is_named(environment):
    environment("HTTP_PROXY", "socks5://me:secret@127.0.0.1:1")
    with pytest.raises(tw.InvalidArgument, match="HTTP_PROXY.*NO_PROXY") as refusal:
        tw.connect("store.invalid", "token")
    assert "secret" not in str(refusal.value)
    environment("HTTP_PROXY", f"127.0.0.1:{free_port()}")
    with pytest.raises(tw.Unavailable, match="through the proxy"):
        tw.connect("store.invalid", "token")
