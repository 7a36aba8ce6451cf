"""The image, run with a read-only root and no capabilities."""

import os
import signal
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from containers import LOCKED_DOWN, STORE, Container, program
from manifests import DEPLOY, containers_of, environment_of, pod_of

import tensorwell as tw
from harness import ROOT, MiB, eventually, free_port, shared_folder

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]

TOKEN = "a-token-for-the-tests"
# The host's user may be root, and the containers' must not be.
UID = os.getuid() or 10001
USER = f"--user={UID}:{os.getgid()}"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def url(port):
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def folder():
    with shared_folder() as folder:
        os.chown(folder, UID, os.getgid())
        folder.chmod(0o770)
        yield folder


@pytest.fixture
def start(engine, image, folder):
    with ExitStack() as stack:

        def start(*flags, **options):
            return stack.enter_context(Container(engine, image, *LOCKED_DOWN, *flags, **options))

        yield start


@pytest.fixture
def start_service(start, port):
    def start_service(*flags, **settings):
        service = start(*flags, **{"host": "127.0.0.1", "port": port, "token": TOKEN} | settings)
        service.wait_until_healthy()
        return service

    return start_service


def test_it_serves_with_no_volume_and_no_privileges(start_service, url):
    service = start_service(token="", workers=2)
    assert service.python("print(os.getuid(), os.getgid())") == "10001 10001"
    for path in ("/tmp/file", "/opt/tensorwell/file"):
        assert service.execute("touch", path, check=False).returncode

    token = service.execute("tensorwell", "token").stdout.strip()
    with tw.connect(url, token) as store:
        assert not store.shared_memory
        assert store.full((2,), 1.5, name="x").tolist() == [1.5, 1.5]
    assert token not in service.logs()
    with httpx.Client(base_url=url, trust_env=False) as http:
        assert "tensorwell_tensors 1" in http.get("/metrics").text
        assert [http.get(path).status_code for path in ("/", "/readyz")] == [200, 200]
        assert http.get("/v1/tensors").status_code == 401


def test_it_holds_the_locked_dependencies_and_no_build_tools(engine, image):
    frozen = engine("run", "--rm", "--network=none", *engine.run_flags, image, "pip", "freeze")
    installed = {line.lower().replace("_", "-") for line in frozen.stdout.splitlines()}
    locked = set((ROOT / "requirements/runtime.txt").read_text().split())
    assert [line.split()[0] for line in installed - locked] == ["tensorwell"]


def test_containers_and_the_host_share_a_tensor_that_outlives_the_service(
    start, start_service, folder, url, monkeypatch
):
    service = start_service(USER, f"--volume={folder}:{STORE}")
    monkeypatch.setenv("TENSORWELL_DIR", str(folder))
    with tw.connect(url, shared_memory=True) as host, tw.connect(url, shared_memory=False) as http:
        http.zeros(MiB, dtype="int64", name="x")
        mapped = host["x"].numpy(writable=True)

        # It answers each number that the host writes, with no call to the store in between.
        echo = """
            import time
            x = tw.connect(shared_memory=True)["x"].numpy(writable=True)
            while True:
                x[-1] = -x[0]
                time.sleep(0.01)
        """
        command = ["python", "-c", program(echo)]
        start(USER, f"--volume={folder}:/elsewhere", command=command, dir="/elsewhere", url=url)

        def exchange(number):
            mapped[0] = number
            eventually(lambda: mapped[-1] == -number, 60)

        exchange(1)
        assert http.read("x", -1) == -1

        service.remove()
        exchange(2)
        start_service(USER, f"--volume={folder}:{STORE}")
        assert http.read("x", -1) == -2
        http["x"][0] = 3
        eventually(lambda: mapped[-1] == -3)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_an_upload_finish_and_exits_with_0(
    engine, start_service, folder, port, workers
):
    service = start_service(USER, f"--volume={folder}:{STORE}", workers=workers)
    head = (
        "PUT /v1/data/x?shape=4&dtype=uint8 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n"
        f"Authorization: Bearer {TOKEN}\r\nExpect: 100-continue\r\n\r\n"
    )

    def has_stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    with socket.create_connection(("127.0.0.1", port), 60) as upload:
        upload.sendall(head.encode())
        assert upload.recv(4096).startswith(b"HTTP/1.1 100")
        engine("kill", f"--signal={signal.SIGTERM.name}", service.name)
        eventually(has_stopped_listening)
        upload.sendall(bytes([1, 2, 3, 4]))
        assert upload.recv(4096).startswith(b"HTTP/1.1 20")
    assert service.wait() == 0
    with tw.open(folder) as store:
        assert store["x"].tolist() == [1, 2, 3, 4]


def test_the_health_check_fails_when_nothing_serves(engine, start, port):
    idle = start(
        "--health-start-period=1s", "--health-retries=1", command=["sleep", "90"], port=port
    )

    def complaints():
        assert not engine.is_healthy(idle.name)
        checks = engine.inspect(idle.name)["State"]["Health"]["Log"] or []
        return "".join(check["Output"] for check in checks)

    assert "does not answer" in eventually(complaints, 60)


@pytest.mark.parametrize(
    ("limits", "capacity", "remedy"),
    [
        (["--shm-size=64m"], "8GiB", "--shm-size"),
        (["--shm-size=8g", "--memory=400m"], "8GiB", "--memory"),
        (["--shm-size=8g", "--memory=400m"], "", "capacity"),
    ],
    ids=["small tmpfs", "small memory limit", "default capacity"],
)
def test_a_container_that_runs_out_refuses_and_lives(start_service, url, limits, capacity, remedy):
    start_service(*limits, capacity=capacity)
    with tw.connect(url, TOKEN) as store:

        def fill():
            for number in range(100):
                store.full(16 * MiB, number, dtype="uint8", name=str(number))

        with pytest.raises(tw.OutOfMemory, match=remedy):
            fill()
        assert store.read("1", -1) == 1


def as_in_kubernetes(pod, name):
    """The flags that give a container the user, rights, limit and settings of its manifest."""
    container = containers_of(pod)[name]
    context = pod["securityContext"] | container["securityContext"]
    memory = container["resources"]["limits"]["memory"].removesuffix("i")
    return [
        f"--user={context.get('runAsUser', 10001)}:{context.get('runAsGroup', 10001)}",
        f"--memory={memory}",
        *(f"--group-add={group}" for group in context.get("supplementalGroups", [])),
        *(f"--cap-add={capability}" for capability in context["capabilities"].get("add", [])),
        *(f"--env={name}={value}" for name, value in environment_of(container).items()),
    ]


def check_the_worker_answers(start, pod, volume, url):
    flags = [*as_in_kubernetes(pod, "worker"), volume, f"--volume={DEPLOY / 'worker'}:/example:ro"]
    worker = start(*flags, command=containers_of(pod)["worker"]["command"], url=url, token=TOKEN)
    assert "attached" in eventually(worker.logs, 60)
    with tw.connect(url, TOKEN, shared_memory=False) as store:
        store.put("input", np.arange(MiB))
        store.wait("output", timeout=60)
        assert store.read("output", 12) == 144


needs_root = pytest.mark.skipif(os.getuid() != 0, reason="it stands in for the kubelet")


@needs_root
@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=oct)
def test_the_sidecars_containers_work_together(start, start_service, folder, url, mode):
    os.chown(folder, 0, 0)
    folder.chmod(mode)
    pod, volume = pod_of("sidecar/deployment.yaml"), f"--volume={folder}:/dev/shm"
    start_service(*as_in_kubernetes(pod, "tensorwell"), volume)
    check_the_worker_answers(start, pod, volume, url)


@needs_root
def test_the_daemonsets_containers_work_together(start, start_service, folder, url):
    os.chown(folder, 0, 0)
    folder.chmod(0o755)
    pod, volume = pod_of("daemonset/daemonset.yaml"), f"--volume={folder}:{STORE}"

    def start_pod():
        [first] = pod["initContainers"]
        setup = start(*as_in_kubernetes(pod, first["name"]), volume, command=first["command"])
        assert setup.wait() == 0, setup.logs()
        return start_service(*as_in_kubernetes(pod, "tensorwell"), volume)

    start_pod().remove()
    start_pod()
    check_the_worker_answers(start, pod_of("worker/deployment.yaml"), volume, url)
