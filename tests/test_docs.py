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
FENCED = re.compile(r"```.*?```", re.DOTALL)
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


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(folder, link):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


def links_of(page):
    text = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text()))
    links = [link for link in re.findall(r"\]\(([^)]+)\)", text) if "://" not in link]
    return [page.name + link if link.startswith("#") else link for link in links]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [link for link in links_of(page) if not exists(page.parent, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links_of(ROOT / "README.md")}
    assert set(PAGES[1:]) - listed == set()


def test_pages_that_the_code_names_exist():
    folders = ("core", "clients", "service", "examples", "deploy", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    sources = [path.read_text() for path in files if "__pycache__" not in path.parts]
    named = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", "\n".join(sources)))
    assert named
    assert [link for link in named if not exists(ROOT, link)] == []
