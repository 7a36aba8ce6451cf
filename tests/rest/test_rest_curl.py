"""The whole job with curl alone."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from bodies import GRID

from harness import MiB, python

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def curl(server, path, *arguments, data=None):
    command = ["curl", "-gsS", "--fail-with-body", "--noproxy", "*", *map(str, arguments)]
    command += ["-H", f"Authorization: Bearer {server.token}", server.url + path]
    done = subprocess.run(command, input=data, capture_output=True, timeout=60, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def values(server, name):
    return json.loads(curl(server, f"/v1/data/{name}?format=json"))


def test_create_fill_grow_reshape_and_download_across_a_kill(serve, tmp_path):
    server = serve()
    made = curl(server, "/v1/tensors", "-d", '{"name": "x", "shape": [2, 3], "dtype": "float32"}')
    assert json.loads(made)["strides"] == [3, 1]
    assert values(server, "x") == [["nan"] * 3] * 2

    watcher = """
        mapped = tw.open(sys.argv[1])["x"].numpy()
        for _ in range(2):
            print(mapped.sum(), flush=True)
            input()
    """
    with python(watcher, server.directory) as process:
        assert process.stdout.readline() == "nan\n"
        curl(server, "/v1/tensors/x:fill", "-d", '{"value": 1.5}')
        assert process.communicate("\n\n")[0] == "9.0\n"

    curl(server, "/v1/tensors/x:resize", "-d", '{"shape": [3, 3]}')
    curl(server, "/v1/tensors/x:reshape", "-d", '{"shape": [-1], "name": "y"}')
    listing = curl(server, "/v1/tensors")
    server.kill()
    server.start()

    assert curl(server, "/v1/tensors") == listing
    assert values(server, "x") == [[1.5] * 3, [1.5] * 3, ["nan"] * 3]
    curl(server, "/v1/data/y?format=npy", "-o", tmp_path / "y.npy")
    expected = np.array([1.5] * 6 + [np.nan] * 3, np.float32)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected, strict=True)


@pytest.mark.usefixtures("http")
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["-T", "FILE"], id="-T, which waits for 100 Continue"),
        pytest.param(["-T", "-"], id="from a pipe, chunked"),
        pytest.param(["-X", "PUT", "--data-binary", "@FILE"], id="as a form's content type"),
        pytest.param(["--http2", "-T", "FILE"], id="offering an upgrade"),
        pytest.param(["--http2", "-T", "-"], id="offering an upgrade, chunked"),
        pytest.param(["--http1.0", "-T", "FILE"], id="HTTP/1.0"),
    ],
)
def test_ways_to_upload(server, tmp_path, arguments):
    file, array = tmp_path / "a.npy", np.arange(MiB, dtype=np.int32)
    np.save(file, array)
    arguments = [argument.replace("FILE", str(file)) for argument in arguments]
    curl(server, "/v1/data/a", *arguments, data=file.read_bytes())
    assert curl(server, "/v1/data/a") == array.tobytes()


@pytest.mark.usefixtures("http")
def test_an_offered_upgrade_keeps_a_small_body(server):
    curl(server, "/v1/tensors:arange", "--http2", "-d", '{"end": 2, "name": "é"}')
    assert values(server, "é") == [0, 1]


@pytest.mark.usefixtures("http")
def test_a_download_resumes(server, tmp_path):
    curl(server, "/v1/data/x?shape=3,4&dtype=float32", "-T", "-", data=GRID.tobytes())
    file = tmp_path / "x.npy"
    curl(server, "/v1/data/x?format=npy", "-r", "0-130", "-o", file)
    curl(server, "/v1/data/x?format=npy", "-C", "-", "-o", file)
    np.testing.assert_array_equal(np.load(file), GRID)
