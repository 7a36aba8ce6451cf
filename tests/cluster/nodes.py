"""A real etcd, and real nodes around it."""

import os
import shutil
import signal
import subprocess
from base64 import b64encode
from contextlib import ExitStack, contextmanager, suppress

import httpx

import tensorwell as tw
from harness import Server, eventually, free_port, shared_folder, suspend

NODE_SECONDS = 5  # a node that a busy machine holds up for less must stay a member


def encode(text):
    return b64encode(text.encode()).decode()


@contextmanager
def paused(server):
    suspend(server.process)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class EtcdMember:
    def __init__(self, folder, name, scheme, flags):
        self.url = f"{scheme}://127.0.0.1:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.name = name
        self.folder = folder / name
        self.command = [
            *("etcd", "--name", name, "--data-dir", folder / name, *flags),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", self.peer_url, "--initial-advertise-peer-urls", self.peer_url),
        ]
        self.process = None

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, **quiet)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Etcd:
    def __init__(self, size=1, flags=(), verify=None):
        assert shutil.which("etcd"), "these tests need etcd: apt-get install etcd-server"
        self._stack = ExitStack()
        folder = self._stack.enter_context(shared_folder())
        self.http = self._stack.enter_context(httpx.Client(verify=verify or False, trust_env=False))
        scheme = "https" if verify else "http"
        self.members = [EtcdMember(folder, f"m{n}", scheme, flags) for n in range(size)]
        self.urls = ",".join(member.url for member in self.members)
        peers = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.command += ["--initial-cluster", peers]
            member.start()
            self._stack.callback(member.kill)

    def snapshot(self):
        """A function that takes a lone member back to this moment, as a restored backup would."""
        [member] = self.members
        saved = member.folder.with_name("snapshot")
        with paused(member):
            shutil.copytree(member.folder, saved)

        def restore():
            member.kill()
            shutil.rmtree(member.folder)
            saved.rename(member.folder)
            member.start()
            self.wait_until_healthy()

        return restore

    def call(self, method, **request):
        return self.http.post(f"{self.members[0].url}/v3/{method}", json=request).json()

    def put(self, key, value):
        self.call("kv/put", key=encode(key), value=encode(value))

    def wait_until_healthy(self):
        def is_healthy():
            with suppress(httpx.TransportError):
                return self.http.get(f"{self.members[0].url}/health").json()["health"] == "true"

        eventually(is_healthy, 30)

    def __enter__(self):
        with self._stack:
            self.wait_until_healthy()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()


class Node(Server):
    """`mapped` and `remote` are clients of this node."""

    def __init__(self, directory, *flags, **options):
        port = free_port()
        url = f"{'https' if '--tls-cert' in flags else 'http'}://127.0.0.1:{port}"
        super().__init__(directory, "--advertise", url, *flags, port=port, **options)
        self.mapped = self.connect(shared_memory=True)
        self.remote = self.connect(shared_memory=False)

    def members(self, which="items"):
        with self.http(verify=False) as http:
            return http.get("/v1/nodes").json().get(which, [])

    def silent(self):
        return [member["url"] for member in self.members("silent")]

    def replicas(self):
        """How many it holds."""
        return list(self._roles().values()).count("replica")

    def cached(self):
        return list(self._roles().values()).count("cache")

    def _roles(self):
        with tw.open(self.directory) as store:
            return store._backend.store.copies.roles()

    def __exit__(self, *error):
        self.mapped.close()
        self.remote.close()
        self.stop()


class Cluster:
    def __init__(self, etcd, *flags):
        self.nodes = []
        self.etcd = etcd
        self.name = name = os.urandom(4).hex()
        self._flags = ("--etcd", etcd.urls, "--cluster-name", name, "--capacity", "256MiB")
        self._flags += ("--node-seconds", NODE_SECONDS, *flags)
        self._stack = ExitStack()

    def add(self, *flags, directory=None, **options):
        directory = directory or self._stack.enter_context(shared_folder())
        node = Node(directory, *self._flags, *flags, **options)
        self.nodes.append(self._stack.enter_context(node))
        return self.nodes[-1]

    def grow_to(self, size):
        while len(self.nodes) < size:
            self.add()
        self.wait_for_members(size)
        return self.nodes

    def wait_for_members(self, count, via=None):
        eventually(lambda: len((via or self.nodes[-1]).members()) == count, 30)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stack.close()
