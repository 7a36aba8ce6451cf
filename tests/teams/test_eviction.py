"""A limit that evicts, on every path."""

import time

import pytest
from pages_of import LARGE, PAGE, names, pages, used

import tensorwell as tw
from tensorwell_core.memory import host


def fill(store, letters, unit=1):
    store.set_limit("c/", len(letters) * unit * PAGE, evict=True)
    for letter in letters:
        store.put(f"c/{letter}", pages(unit, ord(letter)))


@pytest.mark.parametrize("unit", [1, LARGE])
def test_the_least_recently_used_go_and_held_arrays_stay_valid(store, unit):
    store.put("b", pages(1))
    fill(store, "abcd", unit)
    held = store.get("c/a").numpy()
    for letter in "dbc":
        store.read(f"c/{letter}")
    store.put("c/e", pages(2 * unit))
    assert names(store) == ["b", "c/b", "c/c", "c/e"]
    store.put("c/f", pages(unit))
    assert names(store, "c/") == ["c", "e", "f"]
    assert (held == ord("a")).all()
    assert store.limits() == [tw.Limit("c/", 4 * unit * PAGE, True, 4 * unit * PAGE, 3)]


@pytest.mark.parametrize(
    ("is_a_use", "call"),
    [
        (True, lambda store, _: store.get("c/a")),
        (True, lambda store, _: store.read("c/a", index=slice(2))),
        (True, lambda _, handle: handle.fill_(0)),
        (True, lambda _, handle: handle.numpy(copy=True)),
        (False, lambda store, _: store.exists("c/a")),
        (False, lambda store, _: (store.list(), store.usage("c/"), store.du("c/"))),
    ],
)
def test_what_counts_as_a_use(store, is_a_use, call):
    store.set_limit("c/", 2 * PAGE, evict=True)
    handle = store.put("c/a", pages(1))
    store.put("c/b", pages(1))
    call(store, handle)
    store.put("c/c", pages(1))
    assert names(store, "c/") == ["a" if is_a_use else "b", "c"]


def test_a_group_goes_whole_and_reading_a_member_uses_it(store):
    store.set_limit("c/", 4 * PAGE, evict=True)
    for name in "gh":
        store.put_group(f"c/{name}", {"w": pages(1), "b": pages(1)})
    store.read("c/g/w")
    store.put("c/x", pages(1))
    assert list(store) == ["c/g/b", "c/g/w", "c/x"]


def test_tables_histories_and_names_that_free_nothing_stay(store):
    store.table("c/table", {"x": "uint8"}, rows=4)
    store.put_group("c/history", {"w": pages(1)}, keep=2)
    store.link("c/twin-2", store.put("c/twin-1", pages(1)))
    store.put("c/disk", pages(1), device="disk")
    store.empty(0, name="c/empty")
    staying = names(store)
    store.set_limit("c/", store.usage("c/").used + PAGE, evict=True)
    for number in range(3):
        store.put(f"c/z{number}", pages(1))
    assert names(store) == [*staying, "c/z2"]
    assert store.exists("c/table")
    store.delete("c/twin-2")
    store.put("c/z3", pages(1))
    assert not store.exists("c/twin-1")


def test_a_name_outside_the_prefix_keeps_its_storage(store):
    fill(store, "a")
    store.link("kept", store.get("c/a"))
    store.put("c/b", pages(1))
    assert (names(store), store.read("kept")[0]) == (["c/b", "kept"], ord("a"))


def test_a_refused_call_evicts_nothing(store):
    store.put_group("c/history", {"w": pages(1)}, keep=2)
    store.put("c/a", pages(1))
    store.put("c/b", pages(1))
    store.set_limit("c/", 3 * PAGE, evict=True)
    store.set_limit("c/inner/", PAGE)
    for error, call in [
        (tw.OutOfMemory, lambda: store.put("c/x", pages(3))),
        (tw.OutOfMemory, lambda: store.put("c/x", pages(LARGE))),
        (tw.OutOfMemory, lambda: store.put("c/inner/x", pages(2))),
        (tw.Conflict, lambda: store.put("c/b", pages(2), if_version=1)),
        (tw.AlreadyExists, lambda: store.zeros(2 * PAGE, dtype="uint8", name="c/b")),
    ]:
        with pytest.raises(error):
            call()
    assert (names(store, "c/"), store.limits()[0].evictions) == (["a", "b", "history"], 0)
    store.put("c/x", pages(1))
    assert names(store, "c/") == ["b", "history", "x"]


def test_an_outer_limit_that_refuses_undoes_an_eviction(store):
    fill(store, "ab")
    store.set_limit("c/", 3 * PAGE, evict=True)
    store.set_limit("c", 2 * PAGE)
    with pytest.raises(tw.OutOfMemory, match="on 'c'"):
        store.put("c/x", pages(2))
    assert (names(store, "c/"), used(store, "c/")) == (["a", "b"], 2)
    store.set_limit("c/", 2 * PAGE, evict=True)
    store.put("c/x", pages(1))
    assert names(store, "c/") == ["b", "x"]


def test_growth_evicts_others_and_only_for_what_it_needs(store):
    store.set_limit("c/", 7 * PAGE, evict=True)
    log = store.put("c/log", pages(4))
    for letter in "abc":
        store.put(f"c/{letter}", pages(1))
    log.append_(pages(1))
    assert (names(store, "c/"), used(store, "c/")) == (["b", "c", "log"], 7)
    with pytest.raises(tw.OutOfMemory):
        log.append_(pages(3))
    assert (names(store, "c/"), log.shape) == (["b", "c", "log"], (5 * PAGE,))


def test_links_renames_and_drafts_make_room_too(store):
    fill(store, "abc")
    store.link("c/link", store.put("x", pages(1)))
    store.put("y", pages(1))
    store.rename("y", "c/moved")
    store.draft("c/draft", {"w": "uint8"}).publish()
    assert names(store, "c/") == ["draft", "link", "moved"]


def test_what_has_expired_goes_before_what_is_old(store):
    fill(store, "ab")
    store.put("c/c", pages(1))
    store.put("c/c", pages(1), ttl=0.01)
    time.sleep(0.02)
    store.put("c/d", pages(1), ttl=1e300)
    assert (names(store, "c/"), store.limits()[0].evictions) == (["b", "d"], 1)


def test_setting_a_limit_evicts_the_oldest_at_once(store):
    for number in range(80):
        store.put(f"c/{99 - number}", pages(1))
    store.set_limit("c/", 2 * PAGE, evict=True)
    assert (names(store, "c/"), store.usage().named) == (["20", "21"], 2 * PAGE)


def test_growth_that_the_host_has_no_memory_for_evicts_nothing(directory, monkeypatch):
    with tw.open(directory) as store:
        store.set_limit("c/", (LARGE + 1) * PAGE, evict=True)
        store.put("c/old", pages(LARGE))
        growing = store.put("c/growing", pages(1))
        room = host.memory_room()._replace(free=PAGE)
        monkeypatch.setattr(host, "memory_room", lambda: room)
        with pytest.raises(tw.OutOfMemory):
            growing.resize_(LARGE * PAGE)
        assert names(store, "c/") == ["growing", "old"]
