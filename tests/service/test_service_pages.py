"""The dashboard and the API's page, in Chromium."""

import re

import numpy as np
import pytest
from browser import CHROMIUM, Browser, Tab
from watched import READ_TOKEN

from harness import eventually

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

NAMES = "#names button"


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def tab(browser, guarded):
    """No test may raise an exception in the page, or make it ask another host."""
    tab = Tab(browser)
    yield tab
    try:
        assert tab.errors() == []
        urls = [event["request"]["url"] for event in tab.events("Network.requestWillBeSent")]
        assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []
        assert [url for url in urls if READ_TOKEN in url or guarded.token in url] == []
    finally:
        tab.close()


@pytest.fixture
def sign_in(tab, guarded):
    def enter(fragment=""):
        tab.go(f"{guarded.url}/{fragment}")
        tab.type("#token", READ_TOKEN, enter=True)
        tab.wait_for("#memory", "in use")

    return enter


def facts(tab, list_id):
    return dict(zip(tab.texts(f"#{list_id} dt"), tab.texts(f"#{list_id} dd"), strict=True))


def test_it_asks_for_the_token_and_forgets_it_on_request(tab, guarded, owner):
    owner.zeros(1 << 20, name="x")
    tab.go(guarded.url)
    tab.type("#token", "wrong “token”", enter=True)
    tab.wait_for("#refusal", "does not know")
    assert tab.texts("#store") == []
    tab.type("#token", f" Bearer {READ_TOKEN} ", enter=True)
    tab.wait_for("#memory", "of 256 MiB in use")
    tab.wait_for("#shares", "named 4 MiB")
    tab.run("window.isOld = true; location.reload()")
    eventually(lambda: not tab.run("window.isOld"))
    tab.click("#sign-out")
    tab.wait_for("#sign-in")
    assert not tab.run("sessionStorage.token")


def test_the_list_is_paged_searched_and_live(tab, sign_in, owner):
    for number in range(20):
        owner.zeros(2, 3, name=f"frames/{number:02}")
    owner.put_group("model", {"weight": np.ones(2)})
    sign_in()
    tab.wait_for("#names tr", "frames/00\t(2, 3)\tfloat32\t24 B")
    tab.click("#next")
    eventually(lambda: tab.texts(NAMES)[-2:] == ["frames/19", "model/weight"])
    tab.click("#previous")
    tab.wait_for(NAMES, "frames/00")
    tab.click("#groups")
    eventually(lambda: tab.texts(NAMES) == ["model"])
    tab.click(NAMES)
    eventually(lambda: tab.texts(NAMES) == ["model/weight"])
    tab.type("#search", "ES/19")
    eventually(lambda: tab.texts(NAMES) == ["frames/19"])
    owner.delete("frames/19")
    tab.wait_for("#no-names", "No tensor")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_tensor_shows_its_layout_values_and_what_was_never_written(tab, sign_in, owner, scheme):
    owner.empty(2, 5, 6, name="x")[0, :, :3] = np.array([1, 2, 6], "float32")
    tab.prefer(scheme)
    sign_in()
    tab.click(NAMES)
    tab.wait_for("#map")
    assert facts(tab, "layout").items() >= {"shape": "(2, 5, 6)", "strides": "(30, 6, 1)"}.items()
    stats = {"min": "1", "max": "6", "mean": "3", "NaN": "45", "never written": "45"}
    assert facts(tab, "stats") == stats
    assert tab.run("[...histogram.children].filter(bar => bar.offsetHeight).length") == 3

    row = tab.run("[...map.getContext('2d').getImageData(0, 9, map.width, 1).data]")
    red, green, _, _ = np.array(row).reshape(2, -1, 4).transpose(2, 0, 1)
    assert (red > green + 30).mean(axis=1).tolist() == [0, 1]  # pink, on the right half alone
    tab.point_at("#map", x=0.4, y=0.1)
    assert tab.texts("#cell") == ["[0, 2] 6"]
    tab.point_at("#map", x=0.9, y=0.9)
    assert tab.texts("#cell") == ["[4, 5] never written"]

    brightness = tab.run("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (brightness > 128) == (scheme == "light")


def test_another_slice_can_be_typed(tab, sign_in, owner):
    owner.put("x", np.arange(24).reshape(2, 3, 4) + (1 << 62))
    sign_in("#name=x")
    tab.type("#index", "1, :2", enter=True)
    tab.wait_for("#extent", "2 × 4")  # noqa: RUF001
    assert facts(tab, "stats")["max"] == str((1 << 62) + 23)
    tab.type("#index", "7", enter=True)
    tab.wait_for("#bad-index", "7")
    tab.type("#index", "0:0", enter=True)
    tab.wait_for("#extent", "0 × 0")  # noqa: RUF001


def test_tensors_without_values_show_their_layout(tab, sign_in, owner):
    owner.empty(7, device="meta", name="a")
    owner.empty(0, 3, name="b")
    owner.empty((), name="c")
    sign_in("#name=gone")
    tab.wait_for("#note", "no tensor is named")
    for row, shape in enumerate(["(7,)", "(0, 3)", "()"], 1):
        tab.click(f"#names tr:nth-child({row})")
        tab.wait_for("#layout dd", shape)
    tab.wait_for("#scale", "never written")


def test_names_stay_text(tab, sign_in, owner):
    name = '<img src=x onerror="window.ran=1">  &amp; ?a=1#b %41+\\/<b>é'
    owner.ones(2, name=name)
    sign_in()
    tab.click(NAMES)
    tab.wait_for("#map")
    assert tab.texts(NAMES) == tab.texts("#title") == [name]
    assert tab.run("[window.ran, document.querySelector('main img, main b')]") == [None, None]


def test_the_policy_stops_markup_and_inline_scripts(browser, guarded):
    tab = Tab(browser)
    tab.go(guarded.url)
    tab.wait_for("#sign-in")
    attempt = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
    assert tab.run(attempt) == "TypeError"
    tab.close()
    with guarded.http() as http:
        policy = http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_without_tokens_it_opens_at_once_and_says_when_the_service_is_gone(tab, serve):
    server = serve("--no-auth")
    tab.go(server.url)
    tab.wait_for("#no-names", "No tensors")
    server.stop()
    tab.click("#groups")
    tab.wait_for("#trouble", "Cannot reach")


def test_the_apis_page_has_every_route_and_sends_its_examples(tab, guarded, owner):
    tab.go(f"{guarded.url}/docs")
    tab.wait_for("summary")
    tab.type("#token", guarded.token)
    for route, expected in (
        ("POST /v1/tensors", "201 Created"),
        ("POST /v1/tensors/{name}:fill", "200 OK"),
        ("GET /v1/data/{name}", "00 00 c0 3f"),
    ):
        tab.click(f'[id="{route}"] summary')
        tab.click(f'[id="{route}"] button')
        tab.wait_for(f'[id="{route}"] pre', expected)
    assert owner["x"].tolist() == [[1.5] * 3] * 2

    with guarded.http() as http:
        count = sum(map(len, http.get("/openapi.json").json()["paths"].values()))
    tab.run("document.querySelectorAll('details').forEach(route => route.open = true)")
    eventually(lambda: len(tab.texts("details button")) == count)
    assert not re.findall(rf".*(?:undefined|\[object \w|{guarded.token}).*", tab.texts("main")[0])
