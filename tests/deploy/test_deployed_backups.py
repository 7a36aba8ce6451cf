"""The commands with which systemd and Compose restore and back up, run outside of them."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from manifests import load, unit

import tensorwell as tw
from harness import free_port

BIN = Path(sys.executable).parent


@contextmanager
def compose(environment, backups):
    """Gives whether it has started."""
    *shell, script = load("compose.yaml")["services"]["tensorwell"]["command"]
    script = script.replace("$$", "$").replace("/var/backups/tensorwell", str(backups))
    options = {"env": environment, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([*shell, script], **options) as container:
        try:
            has_started = any(b"http://" in line for line in container.stdout)
            yield has_started
            container.terminate()
            assert (container.wait(60) == 0) == has_started
        finally:
            if container.poll() is None:
                os.killpg(container.pid, signal.SIGKILL)


@contextmanager
def systemd(environment, backups):
    def command(setting):
        line = unit("tensorwell.service")[setting].replace("/opt/tensorwell/bin", str(BIN))
        line = line.replace("${TENSORWELL_DIR}", environment["TENSORWELL_DIR"]).replace("$$", "$")
        return shlex.split(line.replace("/var/lib/tensorwell-backup", str(backups)))

    has_started = (
        subprocess.run(command("ExecStartPre"), env=environment, check=False).returncode == 0
    )
    if has_started:
        with subprocess.Popen(
            command("ExecStart"), env=environment, stdout=subprocess.PIPE
        ) as main:
            try:
                yield any(b"http://" in line for line in main.stdout)
            finally:
                main.terminate()
    else:
        yield False
    result = {"SERVICE_RESULT": "success" if has_started else "exit-code"}
    subprocess.run(command("ExecStopPost"), env=environment | result, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("running", [compose, systemd])
def test_through_restarts_and_reboots(running, directory, tmp_path):
    backups = tmp_path / "backups"
    environment = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "TENSORWELL_DIR": str(directory),
        "TENSORWELL_DISK_DIR": str(tmp_path / "disk"),
        "TENSORWELL_PORT": str(free_port()),
    }

    def put(name, value, **options):
        with tw.open(directory) as store:
            store.put(name, value, **options)

    def values():
        with tw.open(directory) as store:
            return {name: store.read(name) for name in store}

    with running(environment, backups) as has_started:
        assert has_started
        put("x", 1)
        put("on disk", 1, device="disk")
    put("x", 2)  # a worker goes on while the service restarts
    with running(environment, backups):
        assert values() == {"x": 2, "on disk": 1}

    shutil.rmtree(directory)
    with running(environment | {"TENSORWELL_CAPACITY": "1"}, backups) as has_started:
        assert not has_started
    assert [path.name for path in backups.iterdir()] == ["backup-000002"]

    shutil.rmtree(directory, ignore_errors=True)
    with running(environment, backups):
        assert values() == {"x": 2, "on disk": 1}
    assert [path.name for path in backups.iterdir()] == ["backup-000003"]
