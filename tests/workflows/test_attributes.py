"""Attributes: a JSON object that goes with a name."""

import asyncio
import json
import math
import pickle
import shutil

import numpy as np
import pytest

import tensorwell as tw
from tensorwell_core import limits

ATTRS = {"units": "µm", "step": 7, "scale": [0.1, None, True], "config": {"big": 2**70, "": "\0"}}


def test_every_call_that_makes_a_name_takes_them(store):
    source = store.zeros(2, 2)
    makers = [
        lambda **named: store.put(named.pop("name"), [1], **named),
        lambda **named: store.link(named.pop("name"), source.t(), **named),
        lambda **named: store.empty(2, deferred=True, **named),
        lambda **named: store.rand(2, device="disk", **named),
        lambda **named: store.arange(2, device="meta", **named),
        lambda **named: store.tensor([1], **named),
        source.clone,
        lambda **named: source.to("float32", **named),
    ]
    for number, make in enumerate(makers):
        assert make(name=f"x/{number}", attrs=ATTRS).attrs == store[f"x/{number}"].attrs == ATTRS
    assert [entry.attrs for entry in store.list("x/")] == [ATTRS] * len(makers)
    assert source.attrs == store["x/0"][0].attrs == store["x/0"].clone().attrs == {}


def test_a_temporary_has_none(store):
    for options in ({}, {"out": store.zeros(1)}):
        with pytest.raises(tw.InvalidArgument, match="attrs"):
            store.zeros(1, attrs=ATTRS, **options)


def test_they_are_replaced_with_the_data_and_kept_by_writes(store):
    first = store.put("x", [1.0], attrs={"step": 1})
    assert first.fill_(2).append_(3).attrs == store["x"].attrs == {"step": 1}
    assert store.put("x", [1], attrs={"step": 2}).attrs == {"step": 2}
    assert first.refresh().attrs == pickle.loads(pickle.dumps(first)).attrs == {"step": 1}
    store["x"] = [1]
    assert store["x"].attrs == {}


def test_set_attrs(store):
    tensor = store.put("x", [1], attrs={"a": 1}, ttl=60)
    other = store.link("y", tensor, attrs={"mine": 1})
    before = store["x"].version
    store.set_attrs("x", ATTRS)
    assert store.wait("x", before, timeout=5) == store["x"].version
    assert (store["x"].attrs, store["x"].expires) == (ATTRS, tensor.expires)
    assert (tensor.refresh().attrs, other.refresh().attrs) == (ATTRS, {"mine": 1})
    assert tensor.fill_(5).tolist() == [5]
    with pytest.raises(tw.Conflict):
        store.set_attrs("x", {}, if_version=before)
    assert store.set_attrs("x", {}, if_version=store["x"].version).version == store["x"].version
    assert store["x"].attrs == tensor.refresh().attrs == {}
    with pytest.raises(tw.NotFound):
        store.set_attrs("nothing", {})


def test_the_dict_is_the_callers_own(store):
    given = {"a": [1]}
    tensor = store.put("x", [1], attrs=given)
    given["a"].append(2)
    tensor.attrs["a"].append(3)
    assert tensor.attrs == store["x"].attrs == {"a": [1]}


def test_a_groups_never_change(store):
    assert store.put_group("group", {"x": [1]}, attrs=ATTRS).attrs == ATTRS
    assert store.put_state("state", [1], attrs=ATTRS).attrs == ATTRS
    for name in ("group", "group/x"):
        with pytest.raises(tw.Conflict):
            store.set_attrs(name, {})
    group = store.get_group("group")
    assert group.attrs == store.list_groups()[0].attrs == ATTRS
    assert pickle.loads(pickle.dumps(group)).attrs == ATTRS
    assert group["x"].attrs == {}


def test_numpys_values_and_tuples_become_plain(store):
    attrs = {"loss": np.float32(0.5), "shape": (np.int64(2), 3), "mean": np.zeros((1, 2))}
    assert store.put("x", [1], attrs=attrs).attrs == {
        "loss": 0.5,
        "shape": [2, 3],
        "mean": [[0, 0]],
    }


def nested(depth):
    return {"k": nested(depth - 1)} if depth > 1 else {}


def test_what_json_would_alter_is_refused_with_its_path(store):
    store.put("x", [1], attrs=ATTRS)
    for value in (
        math.nan,
        -math.inf,
        b"",
        {1: 2},
        {1},
        "\ud800",
        10**400,
        1j,
        np.datetime64(1, "s"),
    ):
        with pytest.raises(tw.InvalidArgument, match=r"attrs: \['a'\]\[1\] cannot be stored"):
            store.put("x", [2], attrs={"a": [0, value]})
    for attrs in ("{}", [], nested(limits.MAX_ATTRS_DEPTH + 1), {"a": [[0] * 2**12] * 2**12}):
        with pytest.raises(tw.InvalidArgument, match="attrs: "):
            store.set_attrs("x", attrs)
    with pytest.raises(tw.InvalidArgument, match="at most 16777216 bytes"):
        store.set_attrs("x", {"a": "é" * (limits.MAX_ATTRS_BYTES // 2)})
    assert (store["x"].attrs, store["x"].tolist()) == (ATTRS, [1])


def test_the_limits_hold_on_every_path(store):
    many = {"a": [0] * (limits.MAX_ATTRS_VALUES - 1)}
    long = {"a": "é" * (limits.MAX_ATTRS_BYTES // 2 - 4)}
    for attrs in (nested(limits.MAX_ATTRS_DEPTH), many, long):
        assert store.put("x", [1], attrs=attrs).fill_(2).attrs == attrs
        assert store["x"].attrs == attrs


def test_in_a_batch(store):
    with store.batch() as batch:
        made = batch.zeros(1, name="x", attrs={"a": 1})
        batch.put("y", [1])
        batch.set_attrs("y", {"b": 2})
    assert (made.result().attrs, store["y"].attrs) == ({"a": 1}, {"b": 2})


def test_awaited(store):
    async def main():
        awaited = tw.AsyncStore(store)
        assert (await awaited.put("x", [1], attrs=ATTRS)).attrs == ATTRS
        assert (await awaited.put_group("group", {}, attrs=ATTRS)).attrs == ATTRS
        await awaited.set_attrs("x", {"a": 1})
        assert (await awaited.get("x")).attrs == {"a": 1}

    asyncio.run(main())


def test_a_new_store_finds_them_on_the_disk_device(directory, tmp_path):
    with tw.open(directory / "old", disk_dir=tmp_path) as store:
        store.put("x", [1], device="disk", attrs={"a": 1})
        store.put_state("state", {"a": np.ones(1)}, device="disk", attrs=ATTRS)
        store.set_attrs("x", {"a": 2})
    shutil.rmtree(directory / "old")
    with tw.open(directory / "new", disk_dir=tmp_path) as store:
        assert (store["x"].attrs, store.get_group("state").attrs) == ({"a": 2}, ATTRS)
        assert store.get_state("state")["a"].tolist() == [1]


def test_in_rest(http):
    made = http.post("/v1/tensors:zeros", json={"shape": [1], "name": "x", "attrs": ATTRS})
    assert made.json()["attrs"] == http.get("/v1/tensors/x").json()["attrs"] == ATTRS
    changed = http.post("/v1/tensors/x:set_attrs", json={"attrs": {"a": 1}})
    assert (changed.status_code, changed.json()["attrs"]) == (200, {"a": 1})
    query = {"shape": "1", "dtype": "uint8", "attrs": json.dumps(ATTRS)}
    assert http.put("/v1/data/y", params=query, content=b"\0").json()["attrs"] == ATTRS
    for text in ("[]", "{", '{"a": NaN}'):
        answer = http.put("/v1/data/y", params=query | {"attrs": text}, content=b"\0")
        assert (answer.status_code, "attrs" in answer.json()["detail"]) == (400, True)


def test_attributes_of_a_link_to_a_member_leave_the_groups_version_alone(store):
    group = store.put_group("model", {"weight": [1, 2]}, keep=2)
    linked = store.link("alias", group["weight"], attrs={"a": 1})
    assert store.set_attrs("alias", {"a": 2}).version > linked.version
    assert (store["alias"].attrs, store["alias"].tolist()) == ({"a": 2}, [1, 2])
    assert store.get_group("model").version == store["model/weight"].version == group.version
    store.set_attrs("alias", {})
    assert not store["alias"].attrs
