"""The log says what happened to which request, and holds neither tokens nor data."""

import re
import time
from datetime import datetime

import pytest
from watched import READ_TOKEN, patched

from harness import eventually
from network.wires import dial, head


def test_a_request_is_logged_under_the_id_in_its_response(guarded):
    with guarded.http() as http:
        first, second = http.get("/v1/tensors/a%20b"), http.get("/healthz")
    assert first.headers["x-request-id"] != second.headers["x-request-id"]
    event = guarded.event_of(first)
    assert datetime.fromisoformat(event.pop("time")).tzinfo
    assert event.pop("ms") >= 0
    assert event == {
        "level": "info",
        "message": "request",
        "request_id": first.headers["x-request-id"],
        "client": "127.0.0.1",
        "method": "GET",
        "path": "/v1/tensors/a%20b",
        "status": 404,
        "error": "NotFound",
        "pid": guarded.process.pid,
    }


@pytest.mark.parametrize(
    ("given", "is_kept"), [("job-7:step.3", True), ('a" level=error', False), ("x" * 200, False)]
)
def test_a_callers_id_is_kept_if_it_is_plain(guarded, given, is_kept):
    with guarded.http() as http:
        response = http.get("/healthz", headers={"x-request-id": given})
    assert (guarded.event_of(response)["request_id"] == given) == is_kept


def test_neither_tokens_nor_data_are_logged(guarded, owner):
    owner.zeros(1, dtype="int8", name="x")
    with guarded.http() as http:
        http.get(f"/v1/usage?token={guarded.token}")
        http.get("/v1/usage", headers={"authorization": "Bearer nearly-the-token"})
        http.delete("/v1/tensors/x", headers={"authorization": f"Bearer {READ_TOKEN}"})
        http.put("/v1/data/y?shape=12&dtype=uint8", content=b"private-data")
        http.get("/v1/data/y")
        last = http.post("/v1/tensors/x:fill", json={"value": "private-value"})
    assert "private-value" in last.text
    assert guarded.event_of(last)["error"] == "InvalidArgument"
    secrets = f"{guarded.token}|{READ_TOKEN}|nearly-the-token|private"
    assert not re.search(secrets, guarded.log.read_text())


def test_by_default_only_trouble_is_logged_as_text_and_a_bug_with_its_traceback(watch):
    breaking = "from tensorwell_service.routes import dashboard\n"
    breaking += "dashboard.preview = lambda engine, name, index, exact: float(index)"
    server = watch("--log-format", "text", "--capacity", "1MiB", command=patched(breaking))
    with server.http() as http:
        http.get("/v1/usage")
        http.get("/v1/tensors/missing")
        refused = http.get("/v1/tensors/a%0Ab", headers={"authorization": ""})
        full = http.post("/v1/tensors", json={"shape": [1 << 20]})
        failed = http.get("/v1/dashboard/preview/x?index=private")
        assert (failed.status_code, failed.json()["title"]) == (500, "TensorwellError")
        assert 'type="TensorwellError"} 1' in http.get("/metrics").text
    text = eventually(lambda: "ValueError" in (text := server.log.read_text()) and text)
    lines = re.findall(r"^\S+Z?\+00:00 (\w+) +(\w+) (?:request_id=(\w+))?", text, re.MULTILINE)
    assert lines == [
        ("INFO", "serving", ""),
        ("WARNING", "request", refused.headers["x-request-id"]),
        ("WARNING", "request", full.headers["x-request-id"]),
        ("ERROR", "request", failed.headers["x-request-id"]),
    ]
    assert re.search(r'status=507 .* error=OutOfMemory detail=".*--capacity', text)
    assert "path=/v1/tensors/a%0Ab" in text
    assert "Traceback" in text
    assert "private" not in text


def test_a_reader_that_hangs_up_before_its_download_is_no_failure(watch):
    server = watch("--access-log")
    with server.connect(shared_memory=True) as store:
        x = store.zeros(1 << 20, name="x")
        with store._backend.edit(x._handle):  # the download has to wait for this writer
            with dial(server) as line:
                line.sendall(head(server, "GET /v1/data/x"))
                time.sleep(0.2)
            time.sleep(0.2)
        eventually(lambda: server.events(path="/v1/data/x"))
        assert server.events(status=500) == []
        assert x.fill_(1)[0].item() == 1
