"""Tensorwell as users install it, away from this checkout."""

import ast
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from itertools import chain

import pytest
from containers import run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tensorwell as tw
from harness import ROOT, Server

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that this is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(folder, *arguments):
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *arguments)
    return folder


def check_it_works(environment, directory):
    program = """
import sys, tensorwell as tw, tensorwell_core, tensorwell_service
assert all(m.__file__.startswith(sys.prefix) for m in (tw, tensorwell_core, tensorwell_service))
assert not {"fastapi", "torch"} & set(sys.modules)
tw.connect(*sys.argv[1:], shared_memory=True).arange(3, name="x")
"""
    with Server(directory, command=[environment / "bin/tensorwell"]) as server:
        run(environment / "bin/python", "-I", "-c", program, server.url, server.token)
        with server.http() as http:
            assert http.get("/v1/data/x?format=npy").content.endswith((2).to_bytes(8, "little"))
            page = http.get("/")
            assets = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
            assert assets
            assert {http.get(path).status_code for path in ["/", *assets]} == {200}


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {
        str(path.relative_to(package.parent))
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {f"{package.name}/py.typed" for package in PACKAGES} < held
    assert "tensorwell_service/dashboard/static/dashboard.html" in held


def test_the_wheel_works_outside_the_checkout(wheel, directory, tmp_path):
    environment = install(tmp_path / "venv", "--no-deps", "--no-index", "--no-compile", wheel)
    # It borrows our dependencies, but not our editable install: a .pth does not load other .pths.
    [site] = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    check_it_works(environment, directory)


def test_everything_that_the_packages_import_is_a_declared_dependency():
    imported = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    project = PROJECT["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {Requirement(line).name.replace("-", "_") for line in requirements}
    ours = {package.name for package in PACKAGES}
    assert imported - sys.stdlib_module_names - ours - declared == set()


def test_the_lock_satisfies_the_declared_dependencies():
    locked = (ROOT / "requirements/runtime.txt").read_text()
    pins = re.findall(r"^([\w-]+)==(\S+)", locked, re.MULTILINE)
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        versions = [pin for name, pin in pins if name == canonicalize_name(requirement.name)]
        assert versions, f"run `make lock` for {requirement}"
        assert all(version in requirement.specifier for version in versions), requirement


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_installs_from_a_git_url_with_the_newest_dependencies(directory, tmp_path):
    check_it_works(install(tmp_path / "venv", f"git+{ROOT.as_uri()}"), directory)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_make_serve_works_in_a_fresh_clone(directory, tmp_path):
    clone = tmp_path / "a clone"
    run("git", "clone", ROOT, clone)
    command = ["make", "--silent", "serve", f"ARGS=--port 0 --dir {directory}"]
    path = os.environ["PATH"].replace(f"{sys.prefix}/bin:", "")
    options = {"env": os.environ | {"PATH": path}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=clone, process_group=0, **options) as make:
        try:
            url = next(line for line in make.stdout if "is serving at" in line).split()[-1]
            with tw.connect(url, (directory / "token").read_text(), shared_memory=False) as store:
                assert store.ones(2).tolist() == [1, 1]
        finally:
            os.killpg(make.pid, signal.SIGINT)
    assert run("git", "status", "--porcelain", cwd=clone).stdout == ""
