"""What is offered, and what real shells make of it."""

import os
import shlex
import shutil
import subprocess

import pytest
from command_line import EXECUTABLE, Terminal, flags_fixture, invoke  # noqa: F401

import tensorwell as tw
from harness import eventually

AWKWARD = 'odd: a=b $(touch ran) `touch ran` \\$x * it\'s "so"! é\\'


def offers(line, *bash_word):
    return invoke("__complete", f"tensorwell {line}", *bash_word).text.splitlines()


@pytest.fixture
def own_store(directory, monkeypatch):
    monkeypatch.setenv("TENSORWELL_DIR", str(directory))
    with tw.open(directory) as store:
        yield store


def test_commands_flags_and_choices():
    assert offers("l") == offers("--dir /tmp l") == ["ls", "link", "load", "limit", "leave"]
    assert offers("rm --re") == ["--recursive"]
    assert "--no-auth" in offers("serve --no")
    assert offers("put x --device ") == ["shm", "disk"]
    assert offers("completion z") == ["zsh"]
    assert offers("--dir ") == offers("unknown ") == offers("ls --nope --dir ") == []


def test_names_come_a_level_at_a_time(own_store):
    for name in ("run/1/a", "run/1/b", "run/2/a", "solo/deep/x", "-dash"):
        own_store.zeros(1, name=name)
    own_store.put_group("model", {"w": [1]})
    assert offers("get ") == ["model", "model/", "run/", "solo/"]
    assert offers("get r") == ["run/1/", "run/2/"]
    assert offers("rm -r model s") == offers("load f.npy s") == offers("ls s") == ["solo/deep/x"]
    assert offers("get -- -") == ["-dash"]
    assert offers("save model ") == offers("load ") == offers("get --index ") == []


def test_names_come_from_the_store_on_the_line(flags, store):
    store.zeros(1, name="here")
    place = shlex.join(flags)
    assert offers(f"{place} info h") == offers(f"info {place} h") == ["here"]


def test_no_store_means_no_offers_and_no_new_store(directory, tmp_path):
    line = f"tensorwell get --dir {directory} --disk-dir {tmp_path} "
    assert invoke("__complete", line) == (0, b"", "")
    assert not directory.exists()


@pytest.mark.parametrize(("opening", "closer"), [("od", ""), ("'od", "'"), ('"od', '"')])
def test_bash_is_given_quoted_names(own_store, tmp_path, opening, closer):
    own_store.zeros(1, name=AWKWARD)
    [offer] = offers(f"get {opening}", "od")
    script = f"printf %s {closer}{offer}{closer}"
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True) == AWKWARD


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", "source <(tensorwell completion bash)"),
        ("zsh -f", "autoload compinit; compinit -Du; source <(tensorwell completion zsh)"),
        ("fish --no-config", "tensorwell completion fish | source"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_a_shell_completes_a_name_as_text_and_then_a_file(own_store, tmp_path, shell, setup):
    if not shutil.which(shell.split()[0]):
        pytest.skip(f"{shell.split()[0]} is not installed")
    own_store.zeros(1, name=AWKWARD)
    (tmp_path / "target.npy").touch()
    path = f"{EXECUTABLE.parent}:{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    with Terminal(*shell.split(), env=env, cwd=tmp_path) as terminal:
        terminal.type(f"{setup}; touch ready\n")
        eventually(lambda: terminal.shown and (tmp_path / "ready").exists(), 60)
        terminal.type("tensorwell sav\todd:\ttarg\t\n")
        eventually(lambda: "target.npy: 132 B" in terminal.shown, 60)
    assert not (tmp_path / "ran").exists()
