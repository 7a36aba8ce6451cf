"""The unit, installed as the manual says, under a real systemd in a container with no network."""

import pytest
from containers import Container, program
from manifests import DEPLOY, documented

from harness import eventually

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]

DOCKERFILE = """
FROM {image}
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends systemd dbus
RUN useradd alice
HEALTHCHECK NONE
WORKDIR /checkout
CMD ["/lib/systemd/systemd"]
"""


def succeeds(machine, *command):
    return machine.execute(*command, check=False).returncode == 0


@pytest.fixture(scope="module")
def machine(engine, image, tmp_path_factory):
    if engine.program != "podman":
        pytest.skip("Docker runs systemd only in a privileged container")
    folder = tmp_path_factory.mktemp("systemd")
    (folder / "Dockerfile").write_text(DOCKERFILE.format(image=image))
    # systemd mounts the store, and gives the service a view of the filesystem of its own.
    flags = ["--systemd=always", "--cap-add=SYS_ADMIN", f"--volume={DEPLOY}:/checkout/deploy:ro"]
    commands = documented("systemctl enable").replace("sudo ", "")
    with (
        engine.built(folder / "Dockerfile", folder) as tag,
        Container(engine, tag, *flags, network="none") as machine,
    ):
        eventually(lambda: succeeds(machine, "systemctl", "is-active", "multi-user.target"), 90)
        machine.execute("sh", "-c", "echo TENSORWELL_WORKERS=2 > /etc/default/tensorwell")
        machine.execute("env", "USER=alice", "sh", "-ec", commands)
        yield machine


def as_alice(machine, code):
    """What `code` prints. When it ends, RemoveIPC cleans up after her, as on logging out."""
    session = ["systemd-run", "--quiet", "--wait", "--pipe", "--uid=alice", "-pRemoveIPC=yes"]
    python = ["-ETENSORWELL_DIR=/run/tensorwell", "/opt/tensorwell/bin/python", "-c"]
    eventually(lambda: succeeds(machine, "python", "/opt/tensorwell/healthcheck.py"), 90)
    return machine.execute(*session, *python, program(code)).stdout.strip()


def test_a_members_tensors_outlive_removeipc_and_the_service(machine):
    as_alice(
        machine,
        """
        tw.connect(shared_memory=True).full(1 << 22, 7.0, name="hers")
        tw.connect(shared_memory=False).full(1 << 22, 8.0, name="the service's")
        tw.connect(shared_memory=False).full(4, 9.0, name="on disk", device="disk")
        tw.open("/dev/shm/unprotected").ones(4, name="doomed")
        """,
    )
    eventually(lambda: machine.execute("ls", "/dev/shm").stdout == "")

    machine.execute("systemctl", "stop", "tensorwell")
    assert machine.execute("systemctl", "show", "-PResult", "tensorwell").stdout == "success\n"
    machine.execute("systemctl", "start", "tensorwell")
    read_all = """
        for store in (tw.connect(shared_memory=True), tw.connect(shared_memory=False)):
            print(*(store.read(name, -1) for name in store))
    """
    assert as_alice(machine, read_all).splitlines() == ["7.0 9.0 8.0"] * 2


def test_others_cannot_open_the_store(machine):
    command = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "ls"]
    assert "Permission denied" in machine.execute(*command, "/run/tensorwell", check=False).stderr
