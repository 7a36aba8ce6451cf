import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from harness import ROOT


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture
def path():
    return "http"


@pytest.fixture
def run(server, store):
    def run_example(name, *arguments):
        settings = {"TENSORWELL_DIR": str(server.directory), "TENSORWELL_URL": server.url}
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        return subprocess.check_output(command, env=os.environ | settings, text=True)

    return run_example


@needs("torch")
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["--tiny"], id="tiny"),
        pytest.param([], id="real", marks=needs("transformers")),
    ],
)
def test_share_model(run, arguments):
    output = run("share_model.py", *arguments)
    weights, shared, private = map(int, re.findall(r"(\d+) MiB", output))
    assert private - shared > 2 * weights  # three copies fewer, less some noise


@needs("torch")
def test_data_loader(run):
    assert "2 workers read 10000 samples" in run("data_loader.py")


@needs("torch")
def test_resume_training(run):
    output = run("resume_training.py")
    assert "examples/killed goes on after step 24" in output
    assert "all 28 tensors equal those of a run that was never killed" in output


def test_publish_weights(run):
    assert run("publish_weights.py").count("reached step 50") == 3


@needs("gymnasium")
def test_replay_buffer(run):
    before, killed_at, last, after = map(int, re.findall(r"\d+", run("replay_buffer.py")))
    assert last > killed_at + 5000
    assert after > 5 * before


def test_camera_pipeline(run):
    output = run("camera_pipeline.py")
    assert "in the right place in 120 of 120 frames" in output
    assert "another got its frames: [0]" in output


@needs("torch")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["--tiny"], id="tiny"),
        pytest.param([], id="real", marks=[pytest.mark.slow, needs("transformers")]),
    ],
)
def test_serve_model(run, arguments):
    output = run("serve_model.py", *arguments)
    assert "rolled back to step 2\n3 workers served 5 versions of 4 different models\n" in output
    assert int(re.search(r"all (\d+) answers match their version", output)[1]) >= 15
