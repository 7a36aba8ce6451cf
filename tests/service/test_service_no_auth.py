"""Without tokens, a web page that the user opens must not reach the store."""

import shutil

import pytest
from watched import Watched

from harness import shared_folder


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with (
        shared_folder() as folder,
        Watched(folder, tmp_path_factory.mktemp("log"), "--no-auth") as it,
    ):
        yield it


def status(server, path="/v1/usage", **headers):
    headers = {name.replace("_", "-"): value.format(server.port) for name, value in headers.items()}
    with server.http(headers=headers) as http:
        return http.get(path).status_code


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_banners_command_works(unguarded):
    assert unguarded.paste_banner()["shape"] == [2, 3]
    assert unguarded.token is None


def test_the_client_needs_no_token(unguarded):
    with unguarded.connect(shared_memory=False) as store:
        assert store.ones(2).tolist() == [1, 1]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:{}", "127.0.0.1:9", "[::1]", "[::1]:{}"])
def test_a_loopback_host_is_served_on_any_port(unguarded, host):
    assert status(unguarded, host=host) == 200


@pytest.mark.parametrize("path", ["/v1/usage", "/metrics", "/"])
@pytest.mark.parametrize(
    "host", ["site.test:{}", "localhost.site.test", "127.0.0.1.site.test:{}", "192.0.2.1", ""]
)
def test_a_foreign_host_is_refused(unguarded, host, path):
    assert status(unguarded, path, host=host) == 403


@pytest.mark.parametrize("origin", ["https://site.test", "null", "http://127.0.0.1:9"])
def test_a_foreign_origin_is_refused(unguarded, origin):
    with unguarded.http(headers={"origin": origin}) as http:
        response = http.post("/v1/tensors", json={"name": "planted", "shape": [1]})
    assert (response.status_code, response.json()["title"]) == (403, "Unauthorized")
    assert status(unguarded, "/v1/tensors/planted") == 404


def test_the_services_own_origin_is_served(unguarded):
    assert status(unguarded, origin="http://127.0.0.1:{}", sec_fetch_site="same-origin") == 200


def test_another_site_may_link_to_the_dashboard_but_not_to_data(unguarded):
    assert status(unguarded, "/", sec_fetch_site="cross-site") == 200
    assert status(unguarded, sec_fetch_site="cross-site") == 403


def test_with_tokens_any_host_is_served(guarded):
    with guarded.http() as http:
        assert http.get("/v1/usage", headers={"host": "tensors.test"}).is_success
