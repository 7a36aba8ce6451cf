"""`doctor`, on this host and on ones that are set up badly."""

import json
import socket
import subprocess

import pytest
from command_line import EXECUTABLE, cli_fixture, flags_fixture, invoke  # noqa: F401

import tensorwell as tw
from harness import run_python

CHECKS = ["store", "zero-copy", "tmpfs", "memory", "huge pages"]


def findings(output):
    found = {finding["check"]: finding for finding in json.loads(output)}
    assert list(found) == CHECKS
    for finding in found.values():
        assert (finding["remedy"] is None) == (finding["status"] == "ok")
    return found


def test_zero_copy_is_what_a_client_gets(cli, store):
    found = findings(cli("doctor", "--json").text)
    assert "of 1 GiB" in found["store"]["detail"]
    assert found["zero-copy"]["status"] == ("ok" if store.shared_memory else "warning")
    assert store.shared_memory or "TENSORWELL_DIR" in found["zero-copy"]["remedy"]


def test_it_makes_no_store_and_leaves_nothing(directory):
    assert invoke("doctor", "--dir", directory).rows[0].startswith(f"ok store none in {directory}")
    assert list(directory.parent.iterdir()) == []


def test_a_capacity_that_the_host_cannot_honour(directory):
    tw.open(directory, capacity="1PiB").close()
    found = findings(invoke("doctor", "--dir", directory, "--json").text)
    assert "--shm-size" in found["tmpfs"]["remedy"]
    assert "lower --capacity" in found["memory"]["remedy"]
    assert "remedy: lower --capacity" in invoke("doctor", "--dir", directory).text


def test_a_store_that_cannot_be_used(server, tmp_path):
    def remedy(*flags):
        result = invoke("doctor", "--json", *flags)
        assert result.status == 1
        return findings(result.data)["store"]["remedy"]

    (tmp_path / "file").touch()
    assert "--dir" in remedy("--dir", tmp_path / "file/store")
    assert "tensorwell token" in remedy("--url", server.url)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "start the service" in remedy("--url", f"127.0.0.1:{unused.getsockname()[1]}")


def test_huge_pages_are_what_a_large_tensor_gets(directory):
    program = """
        array = tw.open(sys.argv[1]).zeros(4 << 20).numpy(writable=True)
        array[:] = 1
        with open("/proc/self/smaps_rollup") as lines:
            print(sum(int(line.split()[1]) for line in lines if line.startswith("ShmemPmdMapped")))
    """
    works = int(run_python(program, directory)) > 0
    found = findings(invoke("doctor", "--dir", directory, "--json").text)
    assert (found["huge pages"]["status"] == "ok") == works


def test_huge_pages_are_tried_rather_than_assumed(directory):
    program = """
        import ctypes
        from tensorwell_service.cli import main
        PR_SET_THP_DISABLE = 41
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
        main()
    """
    found = findings(run_python(program, "doctor", "--dir", directory, "--json"))
    assert found["huge pages"]["status"] == "warning"


@pytest.mark.parametrize(
    ("mount", "detail"),
    [("-t tmpfs -o size=64m", "64 MiB, with 64 MiB free, which is small"), ("-t ramfs", "not on")],
)
def test_a_poor_filesystem(tmp_path, mount, detail):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("this host allows no private mounts")
    script = f'mount {mount} none "$1" && "$0" doctor --dir "$1" --json'
    output = subprocess.check_output(["unshare", "-Urm", "sh", "-c", script, EXECUTABLE, tmp_path])
    finding = findings(output)["tmpfs"]
    assert (finding["status"], detail in finding["detail"]) == ("warning", True)
