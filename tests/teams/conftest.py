import pytest


@pytest.fixture
def store(request, open_store, path):
    """It is shared with other tests, so its tokens go with the test."""
    yield open_store()
    open_store().delete_prefix("")
    if path == "http":
        with request.getfixturevalue("server").http() as http:
            for token in http.get("/v1/tokens").json()["items"]:
                http.delete(f"/v1/tokens/{token['id']}").raise_for_status()
