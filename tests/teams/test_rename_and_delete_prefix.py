"""The client's calls. tests/contract has what the store does with versions and the disk."""

import pytest
from pages_of import names, pages

import tensorwell as tw


@pytest.fixture
def every_kind(store):
    store.put("a/tensor", pages(1, 5), attrs={"unit": "m"})
    store.put_group("a/group", {"w": pages(1), "b": pages(1)})
    store.table("a/table", {"x": "int64"}, rows=2).add({"x": 7})


@pytest.mark.usefixtures("every_kind")
def test_rename_moves_every_kind(store):
    for kind in ("tensor", "group", "table"):
        store.rename(f"a/{kind}", f"b/{kind}")
        assert not store.exists(f"a/{kind}")
    assert (store.read("b/tensor")[0], store.get("b/tensor").attrs) == (5, {"unit": "m"})
    assert sorted(store.get_group("b/group")) == ["b", "w"]
    assert store.table("b/table").latest()["x"].tolist() == [7]


@pytest.mark.usefixtures("every_kind")
@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("a/tensor", "a/table", tw.AlreadyExists),
        ("absent", "b", tw.NotFound),
        ("a/group/w", "b", tw.Conflict),
        ("a/tensor", "b//c", tw.InvalidArgument),
    ],
)
def test_a_refused_rename_changes_nothing(store, old, new, error):
    with pytest.raises(error):
        store.rename(old, new)
    assert names(store) == ["a/group", "a/tensor"]


@pytest.mark.usefixtures("every_kind")
def test_delete_prefix_counts_the_names_that_it_removes(store):
    store.put("ab", pages(1))
    assert (store.delete_prefix("a/"), store.delete_prefix("a/"), list(store)) == (3, 0, ["ab"])
    with pytest.raises(tw.InvalidArgument):
        store.delete_prefix(None)


def test_rename_says_that_it_takes_no_prefix(store):
    store.put("vision/a", 1)
    for old, new in (("vision/", "audio/"), ("vision/a", "audio/")):
        with pytest.raises(tw.InvalidArgument, match="not a prefix"):
            store.rename(old, new)
