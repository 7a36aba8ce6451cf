"""The health check and the example worker, outside a container."""

import os
import shutil
import subprocess
import sys

import pytest
from containers import run
from manifests import DEPLOY

from harness import MiB, free_port


def health_check(**settings):
    variables = {f"TENSORWELL_{name.upper()}": str(value) for name, value in settings.items()}
    script = DEPLOY / "healthcheck.py"
    done = run(sys.executable, "-I", script, env=os.environ | variables, check=False)
    return done.returncode, done.stderr


def test_the_health_check_passes_only_where_a_service_answers(server):
    assert health_check(host="0.0.0.0", port=server.port) == (0, "")
    status, message = health_check(port=free_port())
    assert status == 1
    assert message.startswith("the service does not answer")


def test_the_health_check_follows_a_unix_socket(serve, directory):
    path = directory.with_name("socket")  # pytest's own folders may have too long a path for one
    serve("--uds", path)
    assert health_check(uds=path) == (0, "")
    assert health_check(uds=f"unix://{path}") == (0, "")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_health_check_follows_tls(serve, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=tensorwell"]
    run(*request, "-out", certificate, "-keyout", key)
    server = serve("--tls-cert", certificate, "--tls-key", key)
    assert health_check(port=server.port, tls_cert=certificate) == (0, "")
    assert health_check(port=server.port)[0] == 1


def test_the_worker_survives_a_full_store_and_the_service_and_stops_cleanly(serve):
    server = serve("--capacity", "16MiB")
    variables = {"TENSORWELL_URL": server.url, "TENSORWELL_DIR": str(server.directory)}
    command = [sys.executable, DEPLOY / "worker/worker.py"]
    options = {"env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
    with server.connect() as store, subprocess.Popen(command, **options) as worker:
        try:
            assert worker.stdout.readline().startswith("attached")
            server.kill()
            store.ones(10 * MiB, dtype="uint8", name="input")
            assert worker.stdout.readline().startswith("skipped")
            store.put("input", [1, 2, 3])
            assert worker.stdout.readline() == "squared 3 elements\n"
            assert store["output"].tolist() == [1, 4, 9]
        finally:
            worker.terminate()
    assert worker.returncode == 0
