"""Our own OpenAPI document, as schemathesis reads it, against the real service."""

import os
import subprocess
import sys

import pytest
from bodies import GRID, put

# Not negative_data_rejection: the service takes more than the schema says, such as `"shape": 3`.
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance,ignored_auth"
)
# 507 is the right answer to a huge shape. Waits and claims are left out: they take their time.
CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "507"]

[parameters]
"header.Tensorwell-Store" = "{store}"
"""


def schemathesis(server, folder, *options):
    with server.http() as http:
        store = http.get("/v1/store").json()["id"]
    (folder / "schemathesis.toml").write_text(CONFIG.format(store=store))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["-H", f"Authorization: Bearer {server.token}", "--checks", CHECKS, "--seed", "1"]
    command += ["--exclude-path-regex", "^/v1/(wait|claims)/", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--warnings", "off", "--no-color", *options]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr


def stock_table(http, example):
    """A table `x` with a row and a reader. Returns the take, for an example that needs one."""
    fields = {"obs": ["int64", [2]], "reward": "float32"}
    http.put("/v1/tables/x", json={"fields": fields, "rows": 4}).raise_for_status()
    http.post("/v1/tables/x:add", json={"row": {"obs": [0, 0], "reward": 0}}).raise_for_status()
    reader = {"reader": "workers"}
    http.post("/v1/tables/x:create_reader", json=reader).raise_for_status()
    if "take" not in example:
        return {}
    return {"take": http.post("/v1/tables/x:take", json=reader).json()["take"]}


def test_every_json_example_in_the_document_works(http):
    failures, draft = {}, ""
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        body = methods.get("post", {}).get("requestBody", {}).get("content", {})
        for example in body.get("application/json", {}).get("schema", {}).get("examples", []):
            http.delete("/v1/tensors/x")
            arguments = example
            if path.startswith("/v1/tables/"):
                arguments = example | stock_table(http, example)
            elif example.get("name") != "x":
                put(http, "x", GRID[:2, :3])
            response = http.post(
                path.replace("{name}", "x").replace("{draft}", draft), json=arguments
            )
            if path == "/v1/drafts":
                draft = response.json()["id"]
            if not response.is_success:
                failures[path] = response.json()["detail"]
    assert failures == {}


def test_a_few_generated_requests_for_every_route(serve, tmp_path):
    server = serve("--capacity", "64MiB", "--disk-dir", tmp_path / "disk")  # drafts stay a while
    with server.http() as http:
        put(http, "x", GRID)
    schemathesis(server, tmp_path, "--phases", "examples,fuzzing", "--max-examples", "3")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_many_generated_requests(serve, tmp_path):
    server = serve("--capacity", "64MiB", "--disk-dir", tmp_path / "disk")
    with server.http() as http:
        put(http, "x", GRID)
        schemathesis(server, tmp_path, "--max-examples", "100")
        assert http.post("/v1/check").json()["damaged"] == []
