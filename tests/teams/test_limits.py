"""A limit that refuses, on every path."""

import time

import numpy as np
import pytest
from pages_of import LARGE, PAGE, names, pages, used

import tensorwell as tw


@pytest.mark.parametrize("unit", [1, LARGE])
def test_a_prefix_takes_what_its_limit_allows_and_no_more(store, unit):
    store.set_limit("a/", 3 * unit * PAGE)
    store.put("a/x", pages(2 * unit))
    with pytest.raises(tw.OutOfMemory, match="on 'a/'") as refusal:
        store.put("a/y", pages(2 * unit))
    assert (refusal.value.requested, refusal.value.free) == (2 * unit * PAGE, unit * PAGE)
    store.put("a/y", pages(unit))
    store.put("ab", pages(4 * unit))
    assert (names(store, "a/"), used(store, "a/")) == (["x", "y"], 3 * unit)
    store.set_limit("a/", None)
    store.put("a/z", pages(4 * unit))
    assert store.limits() == []


@pytest.mark.parametrize("unit", [1, LARGE])
def test_a_replacement_is_charged_the_difference(store, unit):
    store.set_limit("a/", 3 * unit * PAGE)
    old = store.put("a/x", pages(2 * unit, 1))
    store.put("a/x", pages(3 * unit, 2))
    with pytest.raises(tw.OutOfMemory):
        store.put("a/x", pages(4 * unit, 3))
    assert (store.read("a/x")[0], old.numpy()[0], used(store, "a/")) == (2, 1, 3 * unit)


def test_usage_describes_a_prefix_with_or_without_a_limit(store):
    store.link("a/view", store.put("a/x", pages(2))[:5])
    store.put_group("a/g", {"w": pages(1), "b": pages(2)})
    store.put("a/d", pages(1), device="disk")
    store.put("b", pages(9))
    whole, part = store.usage(), store.usage("a/")
    assert (part.used, part.named, part.tensors, part.groups) == (5 * PAGE, 5 * PAGE, 5, 1)
    assert (part.capacity, part.free, part.disk) == (whole.capacity, whole.free, whole.disk)
    store.set_limit("a/", f"{8 * PAGE} B")
    assert (store.usage("a/").capacity, store.usage("a/").free) == (8 * PAGE, 3 * PAGE)
    assert (store.usage("a/g/").used, store.usage("a/g/").free) == (3 * PAGE, 3 * PAGE)
    assert store.limits() == [tw.Limit("a/", 8 * PAGE, False, 5 * PAGE, 0)]


def test_a_limit_below_what_is_there_lets_it_shrink_but_not_grow(store):
    store.put("a/x", pages(5))
    store.set_limit("a/", 2 * PAGE)
    store.put("a/x", pages(4))
    store.rename("a/x", "a/y")
    store.link("a/z", store.get("a/y")).fill_(3)
    with pytest.raises(tw.OutOfMemory):
        store.put("a/x", pages(1))
    assert used(store, "a/") == 4


def test_nested_limits_all_hold(store):
    store.set_limit("a/", 4 * PAGE)
    store.set_limit("a/b/", 3 * PAGE)
    with pytest.raises(tw.OutOfMemory, match="on 'a/b/'"):
        store.put("a/b/x", pages(4))
    store.put("a/x", pages(2))
    with pytest.raises(tw.OutOfMemory, match="on 'a/'"):
        store.put("a/b/x", pages(3))


def test_links_and_renames_bring_the_whole_storage_and_count_it_once(store):
    store.set_limit("a/", 3 * PAGE)
    small, large = store.put("small", pages(3)), store.put("large", pages(4))
    for attempt in (lambda: store.link("a/x", large[:1]), lambda: store.rename("large", "a/x")):
        with pytest.raises(tw.OutOfMemory):
            attempt()
    store.link("a/x", small)
    store.rename("small", "a/y")
    store.delete("a/x")
    assert (names(store), used(store, "a/")) == (["a/y", "large"], 3)
    store.rename("a/y", "small")
    assert used(store, "a/") == 0


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: x.resize_(3 * PAGE),
        lambda x: x.reserve_(3 * PAGE),
        lambda x: x[:].resize_(3 * PAGE),
    ],
)
def test_growth_must_fit_every_prefix_that_names_the_storage(store, grow):
    store.set_limit("a/", 9 * PAGE)
    store.set_limit("b/", 2 * PAGE)
    x = store.put("a/x", pages(1))
    store.link("b/x", x)
    with pytest.raises(tw.OutOfMemory, match="on 'b/'"):
        grow(x)
    assert (store.get("a/x").shape, used(store, "a/"), used(store, "b/")) == ((PAGE,), 1, 1)
    store.set_limit("b/", 3 * PAGE)
    grow(x)
    assert used(store, "a/") == used(store, "b/") == 3


def test_a_deferred_tensor_is_charged_at_its_first_write(store):
    store.set_limit("a/", PAGE)
    x = store.empty(2 * PAGE, dtype="uint8", name="a/x", deferred=True)
    store.empty(1 << 30, name="a/meta", device="meta")
    with pytest.raises(tw.OutOfMemory):
        x.fill_(1)
    assert (x.refresh().state, used(store, "a/")) == ("deferred", 0)


def test_a_groups_history_counts_and_moves_with_it(store):
    store.set_limit("a/", 5 * PAGE)
    store.set_limit("b/", 3 * PAGE)
    for step in range(4):
        store.put_group("a/g", {"w": pages(2, step)}, keep=2)
    with pytest.raises(tw.OutOfMemory):
        store.put_group("a/g", {"w": pages(2)}, keep=3)
    with pytest.raises(tw.OutOfMemory):
        store.rename("a/g", "b/g")
    assert (len(store.history("a/g")), used(store, "a/")) == (2, 4)
    store.link("a/g", store.get_group("a/g"))
    store.rename("a/g", "b/g")
    assert (used(store, "a/"), used(store, "b/")) == (0, 2)


def test_a_group_counts_where_its_members_lie(store):
    store.set_limit("model/", PAGE)
    store.put("model", pages(2))
    store.delete("model")
    with pytest.raises(tw.OutOfMemory):
        store.put_group("model", {"w": pages(2)})
    store.put_group("model", {"w": pages(1)})
    assert used(store, "model/") == 1


def test_a_draft_is_charged_as_it_is_published_and_survives_a_refusal(store):
    store.set_limit("a/", 2 * PAGE)
    store.put("a/x", pages(1))
    draft = store.draft("a/g", {"w": ("uint8", (2 * PAGE,))})
    draft["w"].fill_(7)
    with pytest.raises(tw.OutOfMemory):
        draft.publish()
    store.delete("a/x")
    assert (draft.publish()["w"].numpy()[0], used(store, "a/")) == (7, 2)


def test_a_table_is_charged(store):
    store.set_limit("a/", "1MiB")
    with pytest.raises(tw.OutOfMemory):
        store.table("a/t", {"x": ("uint8", (1024,))}, rows=1024)
    store.table("a/t", {"x": ("uint8", (1024,))}, rows=512)
    assert used(store, "a/") * PAGE > 512 << 10


def test_a_batch_stops_at_the_step_that_does_not_fit(store):
    store.set_limit("a/", 2 * PAGE)

    def put_four():
        with store.batch() as batch:
            for number in range(4):
                batch.put(f"a/{number}", pages(1))

    with pytest.raises(tw.OutOfMemory):
        put_four()
    assert (names(store, "a/"), used(store, "a/")) == (["0", "1"], 2)


def test_what_has_expired_makes_room_at_once(store):
    store.set_limit("a/", PAGE)
    store.put("a/x", pages(1), ttl=0.01)
    time.sleep(0.02)
    store.put("a/y", pages(1))


def test_a_limit_on_every_name(store):
    store.set_limit("", 2 * PAGE)
    store.put("x", pages(1))
    with pytest.raises(tw.OutOfMemory):
        store.put("y", pages(2))
    assert (store.usage().capacity, store.usage().free) == (2 * PAGE, PAGE)


@pytest.mark.parametrize(
    "arguments",
    [("a", -1), ("a", "lots"), ("a", 1.5), ("a", True), (None, 1), ("\n", 1), ("a", 1, "yes")],
)
def test_a_bad_limit_is_refused(store, arguments):
    with pytest.raises(tw.InvalidArgument):
        store.set_limit(*arguments)
    assert store.limits() == []


def test_a_store_has_at_most_1024_limits(directory):
    with tw.open(directory) as store:
        for number in range(1024):
            store.set_limit(f"{number}/", PAGE)
        with pytest.raises(tw.InvalidArgument, match="1024"):
            store.set_limit("more/", PAGE)
        store.put("7/x", np.ones(1))
        store.set_limit("7/", None)
        store.set_limit("more/", PAGE)
        store.delete("7/x")
        assert used(store, "more/") == 0
