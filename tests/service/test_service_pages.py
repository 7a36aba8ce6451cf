"""The dashboard and the API's page, in Chromium."""

import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from browser import CHROMIUM, Browser, Tab
from test_service_listening import certificate
from watched import READ_TOKEN

import tensorwell as tw
from harness import KiB, MiB, eventually, free_port, suspend

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

NAMES = "#names a"
MARKUP = "<img src=x onerror=alert(1)>"
TIMES = "\N{MULTIPLICATION SIGN}"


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
        assert [url for url in urls if not re.match(r"https?://127\.0\.0\.1:", url)] == []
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
    tab.reload()
    tab.click("#sign-out")
    tab.wait_for("#sign-in")
    assert not tab.run("sessionStorage.token")


def test_it_opens_on_what_uses_the_memory_and_stays_live(tab, sign_in, owner):
    for number in range(20):
        owner.zeros(2, 3, name=f"frames/{number:02}")
    owner.empty(MiB, name="shrunk").resize_(1)
    for name in ("model", "other"):
        owner.put_group(name, {"weight": np.ones(KiB)})
    sign_in()
    tab.wait_for(NAMES)
    assert tab.texts("#names tr")[:3] == [
        "shrunk\t(1,) float32\t4 MiB",
        "frames/\t20 tensors\t80 KiB",
        "model\tgroup of 1\t8 KiB",
    ]
    tab.click("#by-name")
    eventually(lambda: tab.texts(NAMES) == ["frames/", "model", "other", "shrunk"])
    tab.click("#groups")
    eventually(lambda: tab.texts(NAMES) == ["model", "other"])
    tab.click(NAMES)
    eventually(lambda: tab.texts(NAMES) == ["weight"])
    tab.wait_for("#layout dd", "group")
    tab.click("#groups")
    eventually(lambda: tab.texts(NAMES) == ["model", "other"])
    tab.click("#tree")
    tab.type("#search", "ES/19")
    tab.wait_for("#total", "1 match · 4 KiB")
    owner.delete("frames/19")
    tab.wait_for("#no-names", "No name")


def test_it_opens_on_the_limits_and_on_who_holds_memory_with_no_name(tab, sign_in, owner):
    owner.set_limit("vision/", "16MiB")
    owner.set_limit("cache/", "1MiB", evict=True)
    owner.zeros(MiB, name="vision/x")
    temporary, started = owner.zeros(2 * MiB), time.monotonic()
    sign_in()
    tab.wait_for("#names tr", "vision/\t1 tensor · limit 16 MiB\t4 MiB")
    tab.wait_for("#limits tr", "vision/\trefuse\t4 MiB of 16 MiB")
    tab.wait_for("#holders tr", f"Process {os.getpid()} ")
    assert tab.texts("#holders td.number") == ["8 MiB"]
    tab.click("#limits button")
    tab.wait_for("#path", "cache/")

    another = owner.zeros(MiB)
    tab.run("dispatchEvent(new Event('visibilitychange'))")
    tab.wait_for("#shares", "held 12 MiB")
    del temporary, another
    tab.wait_for("#holders p", "None")
    urls = [event["request"]["url"] for event in tab.events("Network.requestWillBeSent")]
    rests = (time.monotonic() - started) // 10
    assert sum("/v1/holders" in url for url in urls) <= 1 + rests


def test_a_group_shows_its_attributes_and_history(tab, sign_in, owner):
    versions = [
        owner.put_group("model", {"w": np.ones(KiB)}, keep=2, attrs={"note": note}).version
        for note in ("dropped", "é", MARKUP)
    ]
    sign_in()
    tab.wait_for("#names tr", "model\tgroup of 1\t16 KiB")
    tab.click(NAMES)
    tab.wait_for("#attrs pre", MARKUP)
    assert tab.texts("#history tbody tr") == [
        f'{versions[2]}\t{{"note": "{MARKUP}"}}\t8 KiB',
        f'{versions[1]}\t{{"note": "é"}}\t8 KiB',
    ]


def test_a_table_shows_its_fields_its_fill_and_its_readers_lag(tab, sign_in, owner):
    owner.zeros(1, name="x")
    table = owner.table("jobs", {MARKUP: ("uint8", (2, 3)), "7": "int64"}, rows=8, attrs={"a": 1})
    table.extend({MARKUP: np.zeros((6, 2, 3), "uint8"), "7": range(6)})
    tab.resize(390, 700)
    with table.reader(MARKUP).take(2):
        sign_in()
        tab.wait_for("#counts", "1 tensor · 0 groups · 1 table")
        tab.click("#tables")
        tab.wait_for("#total", "1 table")
        tab.wait_for("#names tr", "jobs\ttable of 8 rows")
        tab.click(NAMES)
        tab.wait_for("#readers tr", f"{MARKUP}\t4\t2\t6")
    assert tab.texts("#fields tr") == [f"{MARKUP}\t(2, 3) uint8", "7\t() int64"]
    assert tab.texts("#fill small") == ["6 of 8 held, 6 ever added"]
    assert facts(tab, "layout").items() >= {"kind": "table", "when full": "overwrite"}.items()
    assert tab.texts("#attrs pre") == ['{\n  "a": 1\n}']
    assert not tab.scrolls_sideways()


def test_a_state_and_records_are_shown_as_they_were_put(tab, sign_in, owner):
    owner.put_state("run", {"model": {"w": np.ones((2, 4))}, "step": 7, MARKUP: ["\ud800", 0.5]})
    lines = tw.records({"text": MARKUP, "tokens": np.arange(n)} for n in range(1000))
    owner.put_group("corpus", {"train": lines, "weights": np.ones(2)})
    sign_in("#order=name")
    tab.wait_for(NAMES)
    assert tab.texts("#names td:nth-child(2)") == ["group of 2", "state with 1 array"]
    tab.click("#names tr:nth-child(2)")
    tab.wait_for("#layout dd", "state")
    lines = ["model/w\t(2, 4) float64", "step\t7", f'{MARKUP}\t["\\ud800", 0.5]']
    assert tab.texts("#state tr") == lines
    eventually(lambda: tab.texts(NAMES) == ["model/"])
    tab.type("#search", "corpus/")
    eventually(lambda: tab.texts(NAMES) == ["corpus/train", "corpus/weights"])
    tab.wait_for("#names tr", "1,000 records")
    tab.click(NAMES)
    tab.wait_for("#first pre", f'{{"text": "{MARKUP}", "tokens": [0, 1]}}')
    assert facts(tab, "layout").items() >= {"kind": "records", "length": "1,000"}.items()


def test_a_token_of_a_prefix_sees_that_prefix_and_its_usage(tab, guarded, owner, scoped):
    for team in ("vision", "speech"):
        owner.set_limit(f"{team}/", "16MiB")
        owner.zeros(MiB, name=f"{team}/x")
        owner.table(f"{team}/jobs", {"n": "int64"}, rows=1)
    tab.go(guarded.url)
    tab.type("#token", scoped("vision/"), enter=True)
    tab.wait_for("#memory", "4.2 MiB of 16 MiB in use by vision/")
    tab.wait_for("#counts", "1 tensor · 0 groups · 1 table")
    tab.wait_for("#limits tr", "vision/")
    assert tab.texts(NAMES) == ["x", "jobs"]
    tab.click("#tensors")
    eventually(lambda: tab.texts(NAMES) == ["vision/x"])
    tab.click(NAMES)
    tab.wait_for("#map")
    assert "speech" not in tab.texts("body")[0]
    tab.go(f"{guarded.url}/#name=speech/x&prefix=speech/")
    tab.wait_for("#note", "reaches only")
    tab.wait_for("#no-names", "reaches only")


def test_the_url_keeps_the_whole_view_and_paging_keeps_the_focus(tab, sign_in, owner):
    for number in range(40):
        owner.zeros(4, 5, 6, name=f"frames/{number:02}")
    sign_in()
    tab.click("#tensors")
    tab.type("#search", "frames")
    tab.wait_for("#total", "40 matches")
    tab.run("document.getElementById('next').focus()")
    for first in ("frames/15", "frames/30"):
        tab.press_enter()
        tab.wait_for(NAMES, first)
        assert tab.run("document.activeElement.id") == "next"
    tab.type("#page", "2", enter=True)
    tab.wait_for(NAMES, "frames/15")
    tab.click(NAMES)
    tab.type("#index", "1, :2", enter=True)
    tab.wait_for("#extent", f"2 {TIMES} 6")

    tab.reload()
    tab.wait_for("#extent", f"2 {TIMES} 6")
    tab.wait_for("#names .selected", "frames/15")
    assert tab.texts('#tabs [aria-current="true"]') == ["Tensors"]
    fields = "['search', 'page', 'index'].map(id => document.getElementById(id).value)"
    assert tab.run(fields) == ["frames", "2", "1, :2"]
    tab.run("history.back()")
    tab.wait_for("#extent", f"5 {TIMES} 6")
    assert tab.run(fields) == ["frames", "2", ""]


def test_figures_say_when_they_are_rounded_or_estimated(tab, sign_in, owner):
    owner.put("dates", np.array([20240105, 20240220, 20240330]))
    owner.zeros(4100, 4100, dtype="float16", name="x")[3, 5:7] = np.array([9, -np.nan], "float16")
    sign_in("#name=dates")
    tab.wait_for("#stats dd", "≈ 20240218.3")
    tab.click(NAMES)
    tab.wait_for("#basis", "estimated")
    assert facts(tab, "stats").items() >= {"max": "≥ 0", "NaN": "none seen"}.items()
    tab.click("#exact")
    tab.wait_for("#basis", "of all 16,810,000, as of")
    assert facts(tab, "stats").items() >= {"max": "9", "NaN": "1"}.items()
    nearly_full = "import('./static/format.js').then(format => format.bytes(2 ** 30 - 4096))"
    assert tab.run(nearly_full) == "1023.9 MiB"


def test_on_a_phone_an_image_is_on_screen_and_a_tap_reads_a_pixel(tab, sign_in, owner):
    image = np.zeros((2, 3, 6, 8), "float32")
    image[0, 0, :, :4], image[0, :, :, 4:] = 1, 0.2
    owner.put("a/rather/long/name/for/a/batch/of/images" * 2, image)
    tab.resize(390, 700)
    sign_in(f"#name={next(iter(owner))}")
    tab.wait_for("#map")
    assert tab.is_on_screen("#title")
    assert not tab.scrolls_sideways()
    pixels = tab.run("[...map.getContext('2d').getImageData(3, 0, 2, 1).data]")
    assert pixels == [255, 0, 0, 255, 51, 51, 51, 255]
    assert tab.run("map.clientWidth / map.clientHeight") == pytest.approx(8 / 6, rel=0.01)
    tab.tap("#map", x=0.3, y=0.9)
    tab.wait_for("#cell", "[0, :, 5, 2] 1, 0, 0")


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
    assert tab.texts("#cell") == ["[0, 0, 2] 6"]
    tab.point_at("#map", x=0.9, y=0.9)
    assert tab.texts("#cell") == ["[0, 4, 5] never written"]

    brightness = tab.run("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (brightness > 128) == (scheme == "light")


def test_another_slice_can_be_typed_and_its_readout_stays_fresh(tab, sign_in, owner):
    x = owner.put("x", np.arange(24).reshape(2, 3, 4) + (1 << 62))
    sign_in("#name=x")
    tab.type("#index", "7", enter=True)
    tab.wait_for("#bad-index", "7")
    assert tab.texts("#map") == []
    tab.type("#index", "1, 1:, [1,3]", enter=True)
    tab.wait_for("#extent", f"2 {TIMES} 2")
    assert facts(tab, "stats")["max"] == str((1 << 62) + 23)
    tab.point_at("#map", x=0.9, y=0.1)
    assert tab.texts("#cell") == [f"[1, 1, 3] {(1 << 62) + 19}"]
    x.fill_(5)
    tab.wait_for("#cell", "[1, 1, 3] 5")


def test_tensors_without_values_show_their_layout(tab, sign_in, owner):
    owner.empty(7, device="meta", name="a")
    owner.empty(0, 3, name="b")
    owner.empty((), name="c")
    owner.put("d", np.array(["2027-01-02", "NaT"], "datetime64[D]"))
    sign_in("#name=gone&order=name")
    tab.wait_for("#note", "no tensor is named")
    for row, shape in enumerate(["(7,)", "(0, 3)", "()"], 1):
        tab.click(f"#names tr:nth-child({row})")
        tab.wait_for("#layout dd", shape)
    tab.wait_for("#scale", "never written")
    tab.click("#names tr:nth-child(4)")
    tab.wait_for("#first pre", "2027-01-02\nNaT")


def test_names_stay_text(tab, sign_in, owner):
    name = '<img src=x onerror="window.ran=1">  &amp; ?a=1#b %41+\\/<b>é'
    owner.ones(2, name=name)
    sign_in()
    tab.click(NAMES)
    tab.wait_for(NAMES, "<b>é")
    tab.click(NAMES)
    tab.wait_for("#map")
    assert tab.texts("#path a")[1] + tab.texts(NAMES)[0] == tab.texts("#title")[0] == name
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
    tab.wait_for("#no-names", "No names")
    server.stop()
    tab.click("#groups")
    tab.wait_for("#trouble", "Cannot reach")


@pytest.mark.slow
def test_a_frozen_service_is_noticed_wherever_the_page_is_scrolled_to(tab, serve):
    server = serve("--no-auth")
    with server.connect() as store:
        store.zeros(9, 9, name="x")
    tab.resize(390, 400)
    tab.go(f"{server.url}/#name=x")
    tab.point_at("#names a")
    suspend(server.process)
    tab.wait_for("#trouble", "What you see is from")
    assert tab.is_on_screen("#trouble")
    server.process.send_signal(signal.SIGCONT)
    eventually(lambda: not tab.texts("#trouble"))


def use_both_pages(tab, server, url):
    tab.go(f"{url}/docs/")
    tab.wait_for("summary")
    tab.type("#token", server.token)
    tab.click('[id="POST /v1/tensors"] summary')
    tab.click('[id="POST /v1/tensors"] button')
    tab.wait_for("details pre", "201 Created")
    assert f"'{url}/v1/tensors'" in tab.texts("details pre")[0]
    tab.click("header nav a")
    tab.click(NAMES)
    tab.wait_for("#scale", "never written")
    assert tab.run("location.href").startswith(f"{url}/#name=")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_with_tls(tab, serve, tmp_path):
    cert, key = certificate(tmp_path, "pages")
    server = serve("--tls-cert", cert, "--tls-key", key)
    tab.call("Security.setIgnoreCertificateErrors", ignore=True)
    use_both_pages(tab, server, server.url)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_behind_a_proxys_path_prefix(tab, serve, tmp_path):
    server, port = serve(), free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{
                listen 127.0.0.1:{port};
                location /tools/tw/ {{ proxy_pass {server.url}/; }}
            }}
        }}""")
    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            eventually((tmp_path / "nginx.pid").exists)
            use_both_pages(tab, server, f"http://127.0.0.1:{port}/tools/tw")
        finally:
            nginx.terminate()


def test_the_apis_page_has_links_and_a_search_and_fits_a_phone(tab, guarded):
    tab.resize(390, 700)
    tab.go(f"{guarded.url}/docs#PUT /v1/data/{{name}}")
    tab.wait_for("details[open] button")
    assert tab.is_on_screen("details[open]")
    assert "groups" in tab.texts("#contents a")
    tab.run("document.querySelectorAll('details').forEach(route => route.open = true)")
    tab.wait_for("details code", "operations")
    assert not tab.scrolls_sideways()
    tab.type("#search", "Allocate")
    assert "/v1/tensors" in tab.texts("summary > code")
    assert "/healthz" not in tab.texts("summary > code")


def test_the_apis_page_has_every_route_and_sends_its_examples(tab, guarded, owner):
    tab.go(f"{guarded.url}/docs")
    tab.wait_for("summary")
    tab.type("#token", guarded.token)
    for route, expected in (
        ("POST /v1/tensors", "201 Created"),
        ("POST /v1/tensors/{name}:fill", "200 OK"),
        ("POST /v1/read", "as elements: 1.5, 1.5, 1.5"),
        ("GET /v1/data/{name}", "[[1.5,1.5,1.5],"),
    ):
        tab.click(f'[id="{route}"] summary')
        tab.click(f'[id="{route}"] button')
        tab.wait_for(f'[id="{route}"] pre', expected)
    assert owner["x"].tolist() == [[1.5] * 3] * 2
    tab.type(f'[id="{route}"] [name="If-Match"]', '"1"', enter=True)
    tab.wait_for(f'[id="{route}"] pre', "412 Precondition Failed")

    with guarded.http() as http:
        count = sum(map(len, http.get("/openapi.json").json()["paths"].values()))
    tab.run("document.querySelectorAll('details').forEach(route => route.open = true)")
    eventually(lambda: len(tab.texts("details button")) == count)
    assert not re.findall(rf".*(?:undefined|\[object \w|{guarded.token}).*", tab.texts("main")[0])
