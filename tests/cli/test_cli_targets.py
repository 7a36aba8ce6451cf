"""Which store a command reaches, and `token`, `check` and `nodes`."""

import json
import shutil
import socket
import subprocess

import pytest
from command_line import cli_fixture, flags_fixture, invoke  # noqa: F401

import tensorwell as tw
from tensorwell_service.cli.commands import COMMANDS
from tensorwell_service.cli.target import Target

READERS = ["ls", "info x", "get x", "save x x.npy", "rm x", "usage", "token", "check"]


@pytest.fixture
def dead_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize("command", READERS)
def test_a_typo_makes_no_store(command, directory):
    assert f"no store in {directory}" in invoke(*command.split(), "--dir", directory).refusal()
    assert not directory.exists()
    assert "no store" in invoke(*command.split(), "--dir", directory.parent).refusal()
    assert list(directory.parent.iterdir()) == []


def test_put_makes_a_store_and_says_so(directory):
    invoke("put", "x", "absent.npy", "--dir", directory).refusal()
    invoke("put", "a//b", "--dir", directory, stdin=b"1").refusal()
    assert not directory.exists()
    assert "created a store" in invoke("put", "x", "--dir", directory, stdin=b"1").errors
    assert invoke("put", "x", "--dir", directory, stdin=b"2").errors == ""


def test_flags_come_before_variables_and_the_url_before_the_directory(
    directory, server, http, monkeypatch
):
    http.post("/v1/tensors", json={"name": "served", "shape": [1]})
    monkeypatch.setenv("TENSORWELL_DIR", str(directory))
    invoke("put", "local", stdin=b"1")
    assert invoke("ls", "-q").rows == ["local"]
    monkeypatch.setenv("TENSORWELL_TOKEN", server.token)
    assert invoke(f"--url={server.url}", "ls", "-q").rows == ["served"]
    monkeypatch.setenv("TENSORWELL_URL", server.url)
    assert invoke("ls", "-q").rows == ["served"]
    assert invoke("ls", "-q", "--dir", directory).rows == ["local"]
    assert "wrong" in invoke("ls", "--token", "mistaken").refusal()


def test_with_neither_it_is_the_users_own_folder(monkeypatch):
    monkeypatch.delenv("TENSORWELL_DIR")
    monkeypatch.setenv("TENSORWELL_URL", "")
    assert Target.of({}).url is None
    assert Target.of({}).path.startswith("/dev/shm/tensorwell-")


def test_places_that_cannot_be_meant(directory, dead_url):
    assert "--dir is empty" in invoke("rm", "x", "--dir", "").refusal(2)
    assert "--url is empty" in invoke("rm", "x", "--url", "").refusal(2)
    assert "give --url" in invoke("rm", "x", "--token", "t").refusal(2)
    assert "not both" in invoke("ls", "--dir", directory, "--url", dead_url).refusal(2)
    assert "needs --dir" in invoke("ls", "--url", dead_url, "--disk-dir", "d").refusal(2)
    assert "cannot reach" in invoke("ls", "--url", dead_url).refusal()
    assert "http://" in invoke("ls", "--url", "ftp://127.0.0.1:1").refusal()


def test_disk_tensors_are_found_after_a_reboot(directory, tmp_path):
    place = ("--dir", directory, "--disk-dir", tmp_path / "disk")
    assert "--disk-dir" in invoke("put", "x", "--device", "disk", *place[:2], stdin=b"1").errors
    assert invoke("put", "x", "--device", "disk", *place, stdin=b"[1, 2]").status == 0
    shutil.rmtree(directory)
    assert "no disk directory" in invoke("ls", *place[:3], tmp_path / "dsik").refusal()
    assert invoke("get", "x", "--json", *place).json == [1, 2]


def test_a_nodes_directory_does_not_pretend_to_know_the_cluster(directory):
    from tensorwell_service.cluster.node_store import become_node

    invoke("put", "x", "--dir", directory, stdin=b"1")
    with Target(dir=str(directory)).insides() as insides:
        become_node(insides)
    for command in ("ls cluster/", "info cluster/x", "put cluster/x", "rm -rf cluster"):
        assert "--url" in invoke(*command.split(), "--dir", directory, stdin=b"1").refusal()
    listed = invoke("ls", "-q", "--dir", directory)
    assert (listed.rows, "left out" in listed.errors) == (["x"], True)
    assert invoke("ls", "x", "--dir", directory).errors == ""


def test_token(server, directory, monkeypatch):
    assert invoke("token", "--dir", server.directory).text == f"{server.token}\n"
    tw.open(directory).close()
    monkeypatch.setenv("TENSORWELL_DIR", str(directory))
    assert "no token" in invoke("token").refusal()
    (directory / "token").write_text("another store's")
    assert "does not serve" in invoke("token", "--url", server.url).refusal()
    monkeypatch.setenv("TENSORWELL_DIR", str(server.directory))
    assert invoke("token", "--url", server.url, "--json").json == {"token": server.token}
    assert invoke("check", "--url", server.url).status == 0  # the owner needs to give none


def test_check_of_a_sound_store(cli, store):
    store.zeros(5, name="x")
    report = cli("check", "--json").json
    assert (report["tensors"], report["groups"], report["damaged"]) == (1, 0, [])
    assert cli("check").rows[-1].startswith("checked 1 tensor, 0 groups")


def test_check_fails_when_data_is_lost(directory, tmp_path):
    with tw.open(directory, disk_dir=tmp_path) as store:
        files = [store.zeros(5, name=name, device="disk").file for name in ("first", "second")]
    (tmp_path / files[0]).unlink()
    result = invoke("check", "--dir", directory)
    assert result.status == 1
    assert b"damaged: " in result.data
    assert b"first" in result.data
    (tmp_path / files[1]).unlink()
    result = invoke("check", "--dir", directory, "--json")
    assert result.status == 1
    assert "second" in " ".join(json.loads(result.data)["damaged"])


def test_nodes_needs_a_service_in_a_cluster(server):
    assert "--url" in invoke("nodes").refusal(2)
    assert "cluster" in invoke("nodes", "--url", server.url, "--token", server.token).refusal()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_and_a_read_only_token(serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True)
    server = serve("--tls-cert", cert, "--tls-key", key, "--read-token", "reader")
    owner = ("--url", server.url, "--token", server.token)
    assert "not trusted" in invoke("ls", *owner).refusal()
    assert invoke("put", "x", *owner, "--ca", cert, stdin=b"[1]").status == 0
    assert invoke("check", *owner, "--ca", cert, "--json").json["tensors"] == 1
    reader = ("--url", server.url, "--token", "reader", "--ca", cert)
    assert invoke("get", "x", "--json", *reader).json == [1]
    assert "read-only" in invoke("rm", "-f", "x", *reader).refusal()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    assert f"  {command}  " in invoke().text
    assert COMMANDS[command][1] in invoke(command, "-h").text


def test_mistakes_take_one_line_and_status_2(monkeypatch):
    assert "Did you mean 'usage'" in invoke("usge").refusal(2)
    assert "--nope" in invoke("ls", "--nope").refusal(2)
    assert "NAME" in invoke("get").refusal(2)
    assert "bash" in invoke("completion").refusal(2)
    assert "--capacity: a size" in invoke("serve", "--port", 0, "--capacity", "lots").refusal(2)
    monkeypatch.setenv("TENSORWELL_WORKERS", "many")
    assert "TENSORWELL_WORKERS" in invoke("serve", "--port", 0).refusal(2)


@pytest.mark.parametrize("flag", ["--dir", "--disk-dir", "--uds"])
@pytest.mark.parametrize("blank", ["", " "])
def test_serve_refuses_a_blank_path(flag, blank):
    assert f"{flag} is empty" in invoke("serve", "--port", 0, flag, blank).refusal(2)
