"""The Compose files, as they are but for the images' names and the network."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from mmap import PAGESIZE

import pytest
import yaml
from containers import compose_command, run, unique_name
from manifests import DEPLOY, documented, load

import tensorwell as tw
from harness import MiB, eventually, free_port
from tensorwell_core.sizes import parse_size

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]


class Project:
    def __init__(self, engine, environment, *files):
        self._engine, self._environment = engine, environment
        self._command = [*compose_command(), f"--project-name={unique_name()}"]
        self._command += [f"--file={file}" for file in files]

    def __call__(self, *arguments):
        return run(*self._command, *arguments, env=self._environment).stdout.strip()

    def follow(self, commands):
        """What the manual's commands print."""
        script = commands.replace("docker compose", shlex.join(self._command))
        return run(
            "bash", "-eo", "pipefail", "-c", script, env=self._environment, stdin=subprocess.DEVNULL
        ).stdout

    def up(self, *arguments):
        command = [*self._command, "up", "--detach", "--wait", "--no-build", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=self._environment, **output) as process:

            def is_up():
                for container in self("ps", "--quiet").split():
                    self._engine.check_health(container)
                return process.poll() is not None

            try:
                eventually(is_up, 180)
            finally:
                process.kill()
            assert process.returncode == 0, process.stdout.read() + self("logs")


@contextmanager
def project(engine, file, folder, services, volumes=(), **variables):
    """`services` and `volumes` override what `file` says."""
    on_the_host = {"network_mode": "host", "cgroup_parent": engine.cgroup_parent, "ports": "RESET"}
    services = {name: on_the_host | override for name, override in services.items()}
    text = yaml.safe_dump({"services": services, "volumes": dict(volumes)}).replace(
        "RESET", "!reset []"
    )
    (folder / "override.yaml").write_text(text)
    with engine.api() as environment:
        compose = Project(engine, environment | variables, DEPLOY / file, folder / "override.yaml")
        try:
            compose.up()
            yield compose
        finally:
            compose("down", "--volumes")


def on_loopback(port, **settings):
    settings |= {"host": "127.0.0.1", "port": port, "url": f"http://127.0.0.1:{port}"}
    return {f"TENSORWELL_{name.upper()}": str(value) for name, value in settings.items()}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def compose(engine, image, port, tmp_path_factory):
    override = {"image": image, "environment": on_loopback(port)}
    trainer = yaml.safe_load(documented("my-trainer", "yaml"))["trainer"]
    trainer["environment"] |= on_loopback(port)
    trainer |= {"image": image, "user": "1234:1234", "profiles": ["on-request"]}
    services = {"tensorwell": override, "worker": override, "trainer": trainer}
    volumes = load("compose.yaml")["volumes"]
    if engine.program == "podman":  # Debian 12's takes any size= for a disk quota
        options = volumes["store"]["driver_opts"]
        size = re.search(r"size=(\w+)", options["o"])
        options["o"] = options["o"].replace(size[0], f"nr_blocks={parse_size(size[1]) // PAGESIZE}")
    folder = tmp_path_factory.mktemp("compose")
    with project(engine, "compose.yaml", folder, services, volumes) as compose:
        yield compose


@pytest.fixture
def store(compose, port):
    token = compose("exec", "-T", "tensorwell", "tensorwell", "token")
    with tw.connect(f"http://127.0.0.1:{port}", token) as store:
        yield store


def squares(store, values):
    version = store.put("input", values).version
    store.wait("output", newer_than=version, timeout=60)
    return store.read("output").tolist()


def test_a_new_user_can_follow_the_manual(compose, port):
    printed = compose.follow(documented("tensorwell put input").replace("8470", str(port)))
    assert "[1,4,9]" in printed
    assert "attached to the store's memory" in printed


def test_the_manuals_own_worker_attaches_as_another_user(compose, store):
    code = documented("shared_memory=True", "python")
    compose("run", "--rm", "--no-deps", "-T", "trainer", "python", "-c", code)
    eventually(lambda: "output" in store and store.read("output").tolist() == [16, 25, 36])


def test_replacing_the_service_keeps_the_tensors_the_token_and_the_worker(compose, store):
    store.put("kept", [7])
    before = [compose("ps", "--quiet", name) for name in ("tensorwell", "worker")]
    compose.up("--force-recreate", "--no-deps", "tensorwell")
    assert compose("ps", "--quiet", "tensorwell") != before[0]
    assert compose("ps", "--quiet", "worker") == before[1]
    assert store.read("kept").tolist() == [7]
    assert squares(store, [4]) == [16]


@pytest.mark.parametrize("service", ["tensorwell", "worker"])
def test_either_container_has_room_for_the_whole_capacity(compose, store, service):
    eventually(lambda: store.usage().held == 0)
    size = store.usage().free - 4 * MiB
    if service == "tensorwell":
        store.ones(size, dtype="uint8", name="all")
    else:
        code = f"import tensorwell as tw; tw.open().ones({size}, dtype='uint8', name='all')"
        compose("exec", "-T", "worker", "python", "-c", code)
    assert store.read("all", -1) == 1
    with pytest.raises(tw.OutOfMemory, match="capacity"):
        store.empty(8 * MiB, dtype="uint8")
    store.delete("all")
    eventually(lambda: store.usage().pooled == 0, 120)


def test_both_containers_stop_cleanly(engine, compose):
    containers = compose("ps", "--quiet").split()
    compose("stop")
    assert [engine.inspect(name)["State"]["ExitCode"] for name in containers] == [0, 0]
    compose.up()


def test_the_cluster_outlives_a_node_and_a_restart_of_etcd(engine, image, tmp_path):
    ports = {f"node{number}": free_port() for number in (1, 2, 3)}
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    etcd_url, token = f"http://127.0.0.1:{free_port()}", "a-token-for-the-tests"
    overrides = {
        name: {
            "image": image,
            "environment": on_loopback(port, etcd=etcd_url, advertise=urls[name]),
        }
        for name, port in ports.items()
    }
    with ExitStack() as stack:
        folder = DEPLOY / "cluster"
        overrides["etcd"] = {
            "image": stack.enter_context(engine.built(folder / "etcd.Dockerfile", folder)),
            "environment": {
                "ETCD_LISTEN_CLIENT_URLS": etcd_url,
                "ETCD_ADVERTISE_CLIENT_URLS": etcd_url,
                "ETCD_LISTEN_PEER_URLS": f"http://127.0.0.1:{free_port()}",
                "ETCDCTL_ENDPOINTS": etcd_url,
            },
        }
        compose = stack.enter_context(
            project(engine, "cluster/compose.yaml", tmp_path, overrides, TENSORWELL_TOKEN=token)
        )

        def all_have_joined():
            members = compose("exec", "-T", "node3", "tensorwell", "nodes")
            return all(url in members for url in urls.values())

        def read_through_node1():
            with tw.connect(urls["node1"], token) as store, suppress(tw.Unavailable):
                return store.read("cluster/x").tolist()

        eventually(all_have_joined, 60)
        printed = compose.follow(documented("stop node1"))
        assert json.loads(printed.splitlines()[-1]) == [1, 2, 3]

        compose.up("--force-recreate", "--no-deps", "etcd")
        compose.up("--no-deps", "node1")
        assert eventually(read_through_node1, 60) == [1, 2, 3]
