"""A TypeScript client, generated from the OpenAPI document by other people's tools."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm"),
]


def test_it_passes_tsc_strict_and_runs_the_main_job(serve, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    server = serve()
    for name in ("package.json", "job.ts"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    with server.http() as http:
        (tmp_path / "openapi.json").write_bytes(http.get("/openapi.json").content)
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")
    run("node_modules/.bin/openapi-typescript", "openapi.json", "--output", "api.ts")
    run("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "job.ts")
    program = """
        import { job } from "./job.js";
        console.log(JSON.stringify(await job(...process.argv.slice(1))));
    """
    printed = run("node", "--input-type=module", "--eval", program, "--", server.url, server.token)
    assert json.loads(printed) == {
        "shape": [2, 4],
        "refusal": "urn:tensorwell:problem:conflict",
        "values": [7, 8, *[1.5] * 6],
        "max": 8,
        "grid": "complex64",
    }
