"""Building and running containers: with Docker if an engine answers, and otherwise with podman.

Containers share the host's network and listen on loopback, so neither engine needs a bridge.
"""

import json
import os
import platform
import shutil
import subprocess
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from harness import ROOT, eventually

STORE = "/dev/shm/tensorwell"
LOCKED_DOWN = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]

# Settings that also work where podman itself runs in a container, without systemd.
PODMAN_SETTINGS = """
[containers]
cgroups = "no-conmon"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
DEBIAN = "localhost/tensorwell-test-debian"


def run(*command, check=True, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0 or not check, f"{command}\n{done.stdout}{done.stderr}"
    return done


def unique_name():
    return f"tensorwell-test-{uuid4().hex[:8]}"


def compose_command():
    return ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


class Docker:
    """`BASE_IMAGE` in the environment replaces the base that each Dockerfile names."""

    program = "docker"
    builder = ("docker", "build", "--network=host")
    run_flags = ()
    cgroup_parent = ""

    def __init__(self):
        self.environment = dict(os.environ)
        self.base_image = os.environ.get("BASE_IMAGE")

    def __call__(self, *arguments, **options):
        return run(self.program, *arguments, env=self.environment, **options)

    @contextmanager
    def built(self, dockerfile, context=ROOT):
        tag = unique_name()
        base = [f"--build-arg=BASE_IMAGE={self.base_image}"] if self.base_image else []
        run(*self.builder, *base, "--tag", tag, "--file", dockerfile, context, env=self.environment)
        try:
            yield tag
        finally:
            self("rmi", tag)

    def inspect(self, container):
        return json.loads(self("container", "inspect", container).stdout)[0]

    def check_health(self, container):
        """Docker does so by itself."""

    def is_healthy(self, container):
        self.check_health(container)
        return self.inspect(container)["State"]["Health"]["Status"] == "healthy"

    @contextmanager
    def api(self):
        """The environment in which Compose reaches this engine."""
        yield self.environment


class Podman(Docker):
    """It needs no registry: the base is the host's own Debian, bootstrapped once and kept."""

    program = "podman"
    builder = ("buildah", "bud", "--layers", "--isolation=chroot", "--format=docker")
    # Being relative, it keeps the containers within this process's own limits.
    cgroup_parent = "tensorwell-test"
    # As in Docker, a read-only root has no writable /tmp.
    run_flags = ("--read-only-tmpfs=false", f"--cgroup-parent={cgroup_parent}")

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        (folder / "containers.conf").write_text(PODMAN_SETTINGS)
        self.environment["CONTAINERS_CONF"] = str(folder / "containers.conf")
        if not self.base_image:
            self.base_image = DEBIAN
            if self("image", "exists", DEBIAN, check=False).returncode:
                self._bootstrap_debian()

    def check_health(self, container):
        """Without systemd's timers, podman checks only when asked."""
        self("healthcheck", "run", container, check=False)

    @contextmanager
    def api(self):
        path = self._folder / f"{unique_name()}.sock"
        command = ["podman", "system", "service", "--time=0", f"unix://{path}"]
        with subprocess.Popen(command, env=self.environment) as service:
            try:
                eventually(path.exists)
                yield self.environment | {"DOCKER_HOST": f"unix://{path}"}
            finally:
                service.terminate()

    def _bootstrap_debian(self):
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        mirrors = run("apt-get", "indextargets", "--format=$(REPO_URI)", f"Release: {release}")
        packages = "--include=python3,python3-venv,ca-certificates"
        root, archive = self._folder / "root", self._folder / "root.tar"
        run("debootstrap", "--variant=minbase", packages, release, root, mirrors.stdout.split()[0])
        # So that a build trusts the package index that the host trusts.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/ssl/certs")
        run("tar", "--create", "--exclude=*.deb", "--file", archive, "--directory", root, ".")
        self("import", "--change=ENV PATH=/usr/sbin:/usr/bin", archive, DEBIAN)


@contextmanager
def available_engine():
    if shutil.which("docker") and run("docker", "info", check=False).returncode == 0:
        yield Docker()
        return
    assert shutil.which("podman"), "needs Docker, or root with podman, buildah and debootstrap"
    with tempfile.TemporaryDirectory() as folder:
        yield Podman(Path(folder))


class Container:
    """Started at once, and removed at the end of a `with` block."""

    def __init__(self, engine, image, *flags, command=(), network="host", **settings):
        self.engine, self.name = engine, unique_name()
        variables = [f"--env=TENSORWELL_{name.upper()}={value}" for name, value in settings.items()]
        flags = [f"--name={self.name}", f"--network={network}", *engine.run_flags, *flags]
        engine("run", "--detach", *flags, *variables, image, *command)

    def execute(self, *command, **options):
        return self.engine("exec", self.name, *command, **options)

    def python(self, code):
        return self.execute("python", "-c", program(code)).stdout.strip()

    def logs(self):
        done = self.engine("logs", self.name)
        return done.stdout + done.stderr

    def wait_until_healthy(self):
        def is_healthy():
            assert self.engine.inspect(self.name)["State"]["Running"], self.logs()
            return self.engine.is_healthy(self.name)

        eventually(is_healthy, 90)

    def wait(self):
        return int(self.engine("wait", self.name).stdout)

    def remove(self):
        self.engine("kill", self.name, check=False)
        self.engine("rm", "--force", self.name, check=False)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.remove()


def program(code):
    return "import os, sys, numpy as np, tensorwell as tw\n" + textwrap.dedent(code)
