"""Ports, TLS, Unix sockets and groups, each with the command that the banner offers."""

import grp
import os
import shutil
import signal
import socket
import ssl
import stat
import subprocess

import numpy as np
import pytest
from watched import refusal

import tensorwell as tw
from harness import MiB, eventually, run_python
from tensorwell_service import tls
from tensorwell_service.banner import banner
from tensorwell_service.listener import listening
from tensorwell_service.settings import Settings

pytestmark = pytest.mark.skipif(
    not (shutil.which("curl") and shutil.which("openssl")), reason="needs curl and openssl"
)


def certificate(folder, name, *options, password="pass:"):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes"] if password == "pass:" else ["-passout", password]
    command += ["-subj", f"/CN={name}", "-out", cert, "-keyout", key, *options]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_banners_command_works_and_shows_no_token(guarded, owner):
    assert guarded.paste_banner()["name"] in owner
    assert guarded.token not in guarded.banner


def test_the_banner_leads_to_loopback_when_listening_everywhere():
    text = banner(Settings(host="::", dir="/store"), MiB, [])
    assert "http://[::1]:8470/v1/tensors" in text


def test_tls_carries_large_tensors_and_does_not_delay_a_stop(watch, tmp_path):
    cert, key = certificate(tmp_path, "own", "-addext", "subjectAltName=IP:127.0.0.1")
    server = watch("--tls-cert", cert, "--tls-key", key, "--drain-seconds", 10)
    assert server.url.startswith("https://")
    assert server.paste_banner()["shape"] == [2, 3]
    with pytest.raises(tw.TensorwellError, match="certificate"):
        server.connect()
    data = np.random.default_rng(0).random(MiB)
    with server.connect(ca=cert, shared_memory=False) as store:
        store.put("x", data)
        assert np.array_equal(store.read("x"), data)
    with server.http(verify=ssl.create_default_context(cafile=cert)) as idle:
        assert idle.get("/readyz").is_success
        assert server.stop() == 0
    assert {event["level"] for event in server.events()} == {"info"}  # draining did not time out


def test_the_banners_command_works_with_an_authoritys_certificate_for_a_name(watch, tmp_path):
    authority, its_key = certificate(tmp_path, "authority")
    signed = ("-CA", authority, "-CAkey", its_key, "-addext", "basicConstraints=CA:FALSE")
    cert, key = certificate(tmp_path, "leaf", *signed, "-addext", "subjectAltName=DNS:*.gpu.test")
    (both := tmp_path / "it's both.pem").write_text(key.read_text() + cert.read_text())
    assert watch("--tls-cert", both, "--workers", 2).paste_banner()["shape"] == [2, 3]


def test_a_key_that_cannot_be_used_is_refused_with_the_cause(tmp_path, directory):
    cert, _ = certificate(tmp_path, "one")
    other, encrypted = certificate(tmp_path, "other", password="pass:secret")
    with pytest.raises(tw.InvalidArgument, match="encrypted"):
        tls.server_context(other, encrypted)
    with pytest.raises(tw.InvalidArgument, match="its own key"):
        tls.server_context(cert, certificate(tmp_path, "third")[1])
    assert "PEM" in refusal(directory, "--tls-cert", cert)
    assert not directory.exists()


def test_a_certificate_that_clients_will_refuse_is_warned_of(tmp_path, caplog):
    cert, key = certificate(tmp_path, "client", "-addext", "extendedKeyUsage=clientAuth")
    assert tls.certified_names(tls.server_context(cert, key), cert) == []
    assert "purpose" in caplog.text


def test_a_socket_is_private_replaces_a_dead_one_and_is_removed(directory, tmp_path, watch):
    path = directory.parent / "it's a.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    server = watch("--uds", path)
    assert mode(path) == 0o600
    assert server.paste_banner()["shape"] == [2, 3]
    with tw.connect(f"unix://{path}", token=server.token, shared_memory=False) as store:
        assert store.usage().tensors == 1
    assert server.stop() == 0
    assert not path.exists()


def test_a_socket_in_a_new_stores_directory_outlasts_a_worker(directory, watch):
    server = watch("--uds", directory / "socket", "--no-auth", "--workers", 2)
    assert server.paste_banner()["shape"] == [2, 3]
    first = eventually(lambda: len(server.workers()) == 2 and server.workers())
    os.kill(first[0], signal.SIGTERM)
    eventually(lambda: first[0] not in server.workers())
    assert server.paste_banner()["shape"] == [2, 3]
    assert server.stop() == 0
    assert not (directory / "socket").exists()


def test_a_path_in_use_is_left_alone(directory):
    settings = Settings(uds=str(path := directory.parent / "socket"))
    with listening(settings):
        with pytest.raises(tw.Unavailable, match="already in use"), listening(settings):
            pass
        assert path.is_socket()
    path.write_text("notes")
    with pytest.raises(tw.Unavailable, match="already in use"), listening(settings):
        pass
    assert path.read_text() == "notes"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_group_gets_the_directory_and_the_socket_and_others_neither(directory, serve):
    directory.parent.chmod(0o755)
    group = next(entry for entry in grp.getgrall() if entry.gr_gid)
    path = directory.parent / "socket"
    serve("--group", group.gr_name, "--uds", path)
    assert (mode(path), path.stat().st_gid) == (0o660, group.gr_gid)
    visit = """
        import os
        url, directory, gid = sys.argv[1:]
        os.environ["TENSORWELL_DIR"] = directory
        with tw.connect(url) as store:  # imports all, while it may still read the interpreter
            store.ones(1).numpy()
        for groups in ([int(gid)], []):
            if pid := os.fork():
                os.waitpid(pid, 0)
                continue
            os.setgroups(groups), os.setgid(54321), os.setuid(54321)
            for reach in (lambda: tw.connect(url, shared_memory=True), tw.open):
                try:
                    print(reach().ones(1).item(), flush=True)
                except tw.TensorwellError as error:
                    print(type(error).__name__, flush=True)
            os._exit(0)
    """
    outcomes = run_python(visit, f"unix://{path}", directory, group.gr_gid).split()
    assert outcomes == ["1.0", "1.0", "Unavailable", "Unauthorized"]
