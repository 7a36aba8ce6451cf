import pytest


@pytest.fixture
def store(request, open_store, path):
    """It is shared with other tests, so its limits and tokens go with the test."""
    yield open_store()
    keeper = open_store()
    for limit in keeper.limits():
        keeper.set_limit(limit.prefix, None)
    keeper.delete_prefix("")
    if path == "http":
        with request.getfixturevalue("server").http() as http:
            for token in http.get("/v1/tokens").json()["items"]:
                http.delete(f"/v1/tokens/{token['id']}").raise_for_status()
