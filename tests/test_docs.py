"""Every page's examples, run in order against a new server.

A `python` block runs as a program of its own. In a `console` block, each `$` command runs in bash,
and must print the lines after it, in which `...` stands for anything. Other blocks are not run.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
HEAVY = re.compile(r"(?m)^(?:import|from) (dask|jax|pandas|scipy|tensorstore|xarray|zarr)\b")
DOCUMENTED_URL = "http://127.0.0.1:8470"


def runnable():
    """A page that imports other people's large libraries is slow, and skipped without them."""
    for page in PAGES:
        code = "".join(block for _, block in BLOCK.findall(page.read_text()))
        needed = HEAVY.findall(code)
        missing = [name for name in needed if not importlib.util.find_spec(name)]
        marks = [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"needs {missing}")]
        if code:
            yield pytest.param(page, id=page.name, marks=marks if needed else ())


@pytest.mark.parametrize("page", list(runnable()))
def test_examples_run(page, serve, tmp_path):
    if "curl " in page.read_text() and not shutil.which("curl"):
        pytest.skip("needs curl")
    server = serve("--capacity", "2GiB", "--disk-dir", tmp_path / "disk")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TENSORWELL_DIR": str(server.directory),
        "TENSORWELL_URL": server.url,
        "TOKEN": server.token,
        "URL": server.url,
    }

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        return done.returncode, done.stdout + done.stderr

    for language, block in BLOCK.findall(page.read_text().replace(DOCUMENTED_URL, server.url)):
        if language == "console":
            for command, expected in COMMAND.findall(block):
                status, output = run("bash", "-o", "pipefail", "-c", command)
                pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("...")))
                assert re.fullmatch(pattern, " ".join(output.split())), f"{command}\n{output}"
                assert expected or status == 0, command
        elif "torch" not in block or importlib.util.find_spec("torch"):
            (tmp_path / "example.py").write_text(block)
            status, output = run(sys.executable, "example.py")
            assert status == 0, f"{block}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = [link for link in re.findall(r"\]\(([^)#]+)", text) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []
