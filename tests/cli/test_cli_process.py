"""The real executable: pipes, signals and a terminal."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from command_line import EXECUTABLE, Terminal, flags_fixture, npy_bytes, start  # noqa: F401

from harness import MiB, eventually

pytestmark = pytest.mark.parametrize("path", ["embedded"])


def test_help_and_version_import_nothing_heavy(path, directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_DIR", str(directory))
    program = """
import sys
from tensorwell_service.cli import run
assert [run(["--help"]), run(["__complete", "tensorwell l"]), run(["--version"])] == [0, 0, 0]
assert not {"numpy", "pydantic_settings", "rich"} & sys.modules.keys()
assert run(["ls"]) == 1
assert not {"fastapi", "httpx", "pydantic_settings", "rich"} & sys.modules.keys()
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.endswith(f"ls\nlink\nload\nlimit\nleave\ntensorwell {version('tensorwell')}\n")


def test_get_pipes_into_put(flags, store):
    x = store.rand(5 * MiB, name="x")
    with (
        start("get", "x", *flags) as source,
        start("put", "y", *flags, stdin=source.stdout) as sink,
    ):
        assert sink.communicate()[1] == source.stderr.read() == b""
    assert (source.returncode, sink.returncode, store["y"].digest()) == (0, 0, x.digest())


@pytest.mark.parametrize("command", ["ls", "get x"])
def test_a_closed_pipe_ends_it_quietly(flags, store, command):
    store.zeros(MiB, name="x")
    with start(*command.split(), *flags) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_full_disk_is_an_error(flags):
    with open("/dev/full", "wb") as full, start("usage", *flags, stdout=full) as process:
        assert process.stderr.read() == b"tensorwell: No space left on device\n"
    assert process.returncode == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_put_changes_nothing(flags, store, stop):
    store.put("x", [1])
    with start("put", "x", *flags) as process:
        process.stdin.write(npy_bytes(np.zeros(MiB))[: 3 * MiB])
        process.stdin.flush()
        process.send_signal(stop)
        assert (process.wait(30), process.stderr.read()) == (-stop, b"")
    assert (store.read("x").tolist(), store.usage().held) == ([1], 0)


def test_an_interrupted_save_keeps_the_old_file(flags, store, tmp_path):
    store.link("x", store.ones(1).expand(200, MiB))
    (file := tmp_path / "x.npy").write_text("old")
    with start("save", "x", file, *flags) as process:
        eventually(lambda: any(draft.stat().st_size for draft in tmp_path.glob(".*")), 60)
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [file])
    assert file.read_text() == "old"


def test_closed_streams_cause_no_traceback(flags):
    script = '"$0" put x "$@" <&- >&-'
    done = subprocess.run(
        ["sh", "-c", script, EXECUTABLE, *flags], capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (1, b"tensorwell: standard input: it is empty\n")


def test_a_waiting_reader_blocks_no_writer_and_gets_no_mixture(flags, store):
    x = store.zeros(6 * MiB, name="x")
    with start("get", "x", "-f", "raw", *flags) as process:
        assert os.read(process.stdout.fileno(), 1) == b"\0"
        x.fill_(1)
        data, errors = process.communicate()
    assert (process.returncode, b"was written to" in errors) == (1, True)
    assert data == bytes(len(data))


def test_a_replaced_tensor_is_still_sent_whole(flags, store):
    nbytes = store.zeros(6 * MiB, name="x").nbytes
    with start("get", "x", "-f", "raw", *flags) as process:
        first = os.read(process.stdout.fileno(), 1)
        store.put("x", np.ones(6 * MiB, "float32"))
        assert first + process.communicate()[0] == bytes(nbytes)
    assert process.returncode == 0


def test_a_terminal_gets_text_and_never_binary(flags, store):
    store.arange(3, name="x")
    script = '"$0" get x "$@"; "$0" save x - "$@"; "$0" put y "$@"; echo "status $?"'
    with Terminal("sh", "-c", script, EXECUTABLE, *flags) as terminal:
        eventually(lambda: "status 2" in terminal.shown, 60)
        text, binary, typed, _ = terminal.shown.splitlines()
    assert text == "[0 1 2]"
    assert "garble" in binary
    assert "pipe the data in" in typed


def test_a_terminal_gets_a_bar_and_ctrl_c_gives_the_cursor_back(flags, store, tmp_path):
    fifo = tmp_path / "[red]slow"
    os.mkfifo(fifo)
    with Terminal(EXECUTABLE, "load", fifo, "x", *flags) as terminal, fifo.open("wb") as pipe:
        pipe.write(npy_bytes(np.zeros(MiB))[: 3 * MiB])
        eventually(lambda: "2.0/8.0 MiB" in terminal.shown)
        terminal.type("\x03")
        assert terminal.process.wait(30) == -signal.SIGINT
        assert "[red]slow" in terminal.shown
        assert "\x1b[?25h" in terminal.shown
        assert "Traceback" not in terminal.shown
    assert "x" not in store


def test_a_terminal_sees_what_is_being_deleted(flags, store):
    for number in range(3):
        store.zeros(1, name=f"[red]run/{number}")
    with Terminal(EXECUTABLE, "rm", "-r", "[red]run", *flags) as terminal:
        assert terminal.process.wait(30) == 0
        assert "[red]run" in terminal.shown
    assert list(store) == []
