"""What a scoped token keeps without a name counts against its prefix's limit."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from pages_of import LARGE, PAGE, insides_of, names, pages, token_of, used

import tensorwell as tw
from harness import eventually
from tensorwell_core import arrays
from tensorwell_core.operations import copies
from tensorwell_core.rights import Rights
from tensorwell_core.store.engine import Engine
from tensorwell_core.stream import Stream


@pytest.fixture
def path():
    return "http"


@pytest.fixture
def team(server, store):
    with server.connect(token=token_of(server, "a/")) as team:
        yield team


def test_a_team_sees_its_own_limit_and_cannot_change_it(store, team):
    store.set_limit("a/", 4 * PAGE)
    store.set_limit("b/", 4 * PAGE)
    store.put("b/x", pages(3))
    team.put("a/x", pages(1))
    assert team.usage() == team.usage("a/") == store.usage("a/")
    assert (team.usage().used, team.usage().free) == (PAGE, 3 * PAGE)
    assert [limit.prefix for limit in team.limits()] == ["a/"]
    assert [item.name for item in team.du().items] == ["a/x"]
    for call in (
        lambda: team.set_limit("a/", None),
        lambda: team.set_limit("a/cache/", PAGE),
        lambda: team.usage("b/"),
        lambda: team.du("b/"),
        lambda: team.holders("b/x"),
        lambda: team.delete_prefix("a"),
        lambda: team.rename("a/x", "b/y"),
    ):
        with pytest.raises(tw.Unauthorized):
            call()


@pytest.mark.parametrize("unit", [1, LARGE])
@pytest.mark.parametrize(
    "make",
    [
        lambda team, nbytes: team.zeros(nbytes, dtype="uint8"),
        lambda team, nbytes: team.zeros(1, dtype="uint8").resize_(nbytes),
        lambda team, nbytes: team.draft("a/g", {"w": ("uint8", (nbytes,))}),
    ],
)
def test_temporaries_and_drafts_count_until_they_are_dropped(store, team, unit, make):
    store.set_limit("a/", 3 * unit * PAGE)
    others = store.zeros(3 * unit * PAGE, dtype="uint8")
    kept = make(team, 2 * unit * PAGE)
    assert (used(store, "a/"), store.usage("a/").held) == (2 * unit, 2 * unit * PAGE)
    with pytest.raises(tw.OutOfMemory):
        team.put("a/x", pages(2 * unit))
    with pytest.raises(tw.OutOfMemory):
        make(team, 2 * unit * PAGE)
    del kept, others
    eventually(lambda: not store.usage("a/").used)
    team.put("a/x", pages(3 * unit))


def test_naming_a_temporary_charges_nothing_more(store, team):
    store.set_limit("a/", 4 * PAGE)
    team.link("a/x", team.zeros(2 * PAGE, dtype="uint8"))
    team.draft("a/g", {"w": ("uint8", (2 * PAGE,))}).publish()
    assert used(store, "a/") == 4


def test_a_new_limit_counts_the_temporaries_that_are_there(store, team):
    kept = team.zeros(PAGE, dtype="uint8")
    store.set_limit("a/", 4 * PAGE)
    assert used(store, "a/") * PAGE == kept.nbytes


@pytest.mark.parametrize("unit", [1, LARGE])
@pytest.mark.parametrize("evict", [False, True])
def test_a_full_team_can_replace_and_overwrite_but_not_hoard(store, team, unit, evict):
    store.set_limit("a/", unit * PAGE, evict)
    for value in range(4):
        x = team.put("a/x", pages(unit, value))
    x.copy_(pages(unit, 9))
    hoard = [x, team.put("a/x", pages(unit))]
    with pytest.raises(tw.OutOfMemory):
        team.put("a/x", pages(unit))
    assert (hoard[0].numpy()[0], used(store, "a/")) == (9, 2 * unit)


def test_a_cache_evicts_no_more_for_what_it_has_just_evicted(store, team):
    store.set_limit("a/", 150 * PAGE, evict=True)
    for number in range(150):
        team.put(f"a/{number:03}", pages(1))
    team.put("a/large", pages(100))
    team.put("a/small", pages(1))
    assert names(team, "a/") == [*map(str, range(101, 150)), "large", "small"]


@pytest.mark.parametrize(
    "describe",
    [
        lambda team, name, attrs: team.empty(0, name=name, attrs=attrs),
        lambda team, name, attrs: team.link(name, team.empty(0), attrs=attrs),
        lambda team, name, attrs: team.set_attrs(team.empty(0, name=name).name, attrs),
        lambda team, name, attrs: team.draft(name, {}).publish(attrs=attrs),
    ],
)
def test_attributes_cannot_take_the_store_instead(store, team, describe):
    store.set_limit("a/", "2MiB")
    attrs = {"text": "x" * 200_000}
    with pytest.raises(tw.OutOfMemory, match="names and attributes under 'a/'"):
        [describe(team, f"a/{number}", attrs) for number in range(12)]
    assert team.delete_prefix("a/") >= 5
    describe(team, "a/again", attrs)


def test_uploads_at_once_take_turns_rather_than_fail(server, store):
    store.set_limit("a/", LARGE * PAGE)
    token = token_of(server, "a/")
    with server.http(headers={"authorization": f"Bearer {token}"}) as http:

        def upload(value):
            query = {"dtype": "uint8", "shape": LARGE * PAGE}
            return http.put("/v1/data/a/x", params=query, content=pages(LARGE, value).tobytes())

        with ThreadPoolExecutor(6) as threads:
            assert all(answer.is_success for answer in threads.map(upload, range(18)))


def test_stalled_uploads_keep_at_most_twice_the_limit(server, store):
    nbytes, address = LARGE * PAGE, urlsplit(server.url)
    store.set_limit("a/", nbytes)
    head = (
        f"PUT /v1/data/a/x?dtype=uint8&shape={nbytes} HTTP/1.1\r\nhost: {address.netloc}\r\n"
        f"authorization: Bearer {token_of(server, 'a/')}\r\ncontent-length: {nbytes}\r\n\r\n"
    )
    uploads = [socket.create_connection((address.hostname, address.port)) for _ in range(5)]
    try:
        for upload in uploads:
            upload.sendall(head.encode() + bytes(PAGE))
        eventually(lambda: store.usage().held >= 2 * nbytes)
        time.sleep(0.2)
        assert store.usage().held == 2 * nbytes
    finally:
        for upload in uploads:
            upload.close()


@pytest.fixture
def engine(directory):
    """A store that this process and a scoped token share, as a worker has them."""
    with tw.open(directory, capacity=8 * LARGE * PAGE) as owner:
        yield owner, Engine(insides_of(owner), rights=Rights(prefix="a/"))


def test_a_temporary_that_is_cut_off_evicts_nothing(engine):
    owner, team = engine
    owner.set_limit("a/", LARGE * PAGE, evict=True)
    owner.put("a/old", pages(LARGE))

    def cut_off():
        yield memoryview(pages(1))
        raise ConnectionError

    data = Stream(arrays.layout_of(pages(LARGE)), cut_off)
    with pytest.raises(ConnectionError):
        team.run(copies.FromData.of(data=data))
    assert (names(owner, "a/"), used(owner, "a/")) == (["old"], LARGE)
    _kept = team.run(copies.FromData.of(data=pages(LARGE)))
    assert (names(owner, "a/"), used(owner, "a/")) == ([], LARGE)


def test_a_pin_that_is_about_to_go_causes_no_refusal(engine, monkeypatch):
    owner, team = engine
    owner.set_limit("a/", LARGE * PAGE)
    team.run(copies.FromData.of(data=pages(LARGE), name="a/x"))
    in_another_worker = [owner.get("a/x").numpy()]
    owner.delete("a/x")
    with pytest.raises(tw.OutOfMemory):
        team.run(copies.FromData.of(data=pages(LARGE), name="a/y"))
    monkeypatch.setattr("tensorwell_core.store.allocator._LINGERING_SECONDS", 30)
    threading.Timer(0.05, in_another_worker.clear).start()
    team.run(copies.FromData.of(data=pages(LARGE), name="a/y"))
    assert used(owner, "a/") == LARGE


def test_what_not_even_the_store_could_hold_is_refused_by_the_limit(store, team):
    store.set_limit("a/", 4 * PAGE)
    for make in (lambda: team.empty(1 << 38), lambda: team.draft("a/d", {"x": ("int8", 1 << 38)})):
        with pytest.raises(tw.OutOfMemory, match="limit of 16 KiB on 'a/'") as refusal:
            make()
        assert refusal.value.free == 4 * PAGE
