"""Making requests' bodies, and reading answers."""

import io
import json

import numpy as np

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npy_with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + data


def safetensors_with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def in_pieces(data, size=7):
    """httpx sends an iterator chunked, with no Content-Length."""
    return (data[start : start + size] for start in range(0, len(data), size))


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response


def put(http, name, array):
    return ok(http.put(f"/v1/data/{name}", content=npy(array))).json()


def get(http, name, **query):
    response = ok(http.get(f"/v1/data/{name}", params={"format": "npy", **query}))
    return np.load(io.BytesIO(response.content))


def problem(response, status, cause):
    """A problem document that names the cause, briefly, and nothing of the service's insides."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    assert document["type"].startswith("urn:tensorwell:problem:")
    assert cause in document["detail"]
    assert len(document["detail"]) < 1000
    for inside in ("/dev/shm", ".py", "Traceback", "sqlite"):
        assert inside not in document["detail"]
    return document
