"""`tw.records` and `tw.Records`."""

import asyncio
import copy
import pickle
import tempfile
import tracemalloc

import numpy as np
import pytest

import tensorwell as tw
from tensorwell_core.operations import records as operations
from workflows.values import PLAIN, assert_same


def document(number):
    return {
        "text": "é" * (number % 50),
        "label": number,
        "tokens": np.arange(number % 90, dtype="u2"),
    }


def documents(count):
    return tw.records(map(document, range(count)))


def test_they_are_a_sequence(store):
    records = store.put_group("data", {"documents": documents(600)})["documents"]
    assert isinstance(records, tw.Records)
    assert (len(records), records.name) == (600, "data/documents")
    assert_same(list(records), [document(number) for number in range(600)])
    assert_same([records[-1], records[np.int32(7)]], [document(599), document(7)])
    assert_same(records[5:1:-2], [document(5), document(3)])
    for indices in ([9, -600, 9], np.array([9, 0, 9])):
        assert_same(records.__getitems__(indices), [document(9), document(0), document(9)])
        assert_same(records[indices], [document(9), document(0), document(9)])
    assert records.__getitems__([]) == records[3:3] == []
    for index in (600, -601, 1 << 70, "0", 1.0, True, (0, 1), [[0]], [slice(1)]):
        with pytest.raises(IndexError):
            records[index]
        with pytest.raises(tw.InvalidArgument):
            records.__getitems__([0, index])


def test_any_value_is_a_record(store):
    values = [PLAIN, *PLAIN["leaves"], np.arange(3, dtype=">i4").astype("<i4"), [], {}]
    assert_same(list(store.put_group("data", {"v": tw.records(values)})["v"]), values)
    [swapped] = store.put_group("data", {"v": tw.records([np.arange(3, dtype=">i4")])})["v"]
    assert swapped.tolist() == [0, 1, 2]


def test_a_generator_may_reuse_its_objects(store):
    def reusing():
        record = {"long": [0] * 2_000}
        for record["long"][0] in range(3):
            yield record

    records = store.put_group("data", {"r": tw.records(reusing())})["r"]
    assert [record["long"][0] for record in records] == [0, 1, 2]


def test_a_records_arrays_are_private_and_aligned(store):
    records = store.put_group("data", {"r": tw.records([["x", np.ones(3), np.ones((1, 3))]])})["r"]
    for array in records[0][1:]:
        assert array.flags.aligned
        array[...] = 0
    assert records[0][1].sum() == records[0][2].sum() == 3


def test_beside_tensors_in_a_group(store):
    texts = tw.records(iter(["a", "b"]))
    members = {"x": [1], "texts": texts, "y": np.ones(3), "none": tw.records([]), "same": texts}
    store.put_group("data", members)
    group = store.get_group("data")
    assert list(group) == list(group.numpy()) == list(members)
    assert (len(group), "texts" in group, "texts/~records" in group) == (5, True, False)
    arrays = group.numpy()
    assert (arrays["x"].tolist(), arrays["y"].tolist()) == ([1], [1, 1, 1])
    assert (list(arrays["same"]), list(group["none"])) == (["a", "b"], [])
    assert list(store.put_group("copy", {"t": group["texts"]})["t"]) == ["a", "b"]
    assert list(store.once("again", lambda: group)["texts"]) == ["a", "b"]


def test_they_outlive_their_name(store):
    records = store.put_group("data", {"r": tw.records(["ab"])})["r"]
    store.put_group("data", {"r": tw.records([1, 2])})
    assert list(records) == ["ab"]


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_many_chunks(store, device):
    records = store.put_group("data", {"r": documents(30_000)}, device=device)["r"]
    assert records.nbytes > 4 << 20
    picked = list(range(0, 30_000, 97))
    assert_same(records.__getitems__(picked), [document(number) for number in picked])


def test_packing_takes_the_private_memory_of_a_few_chunks(store):
    tracemalloc.start()
    try:
        group = store.put_group("data", {"r": tw.records(bytes(10_000) for _ in range(5_000))})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20 < group.nbytes / 4


def test_they_need_room_in_the_store_once_and_none_for_the_disk_device(directory, tmp_path):
    with tw.open(directory, capacity="16 MiB", disk_dir=tmp_path) as store:
        for device, count in (("shm", 12), ("disk", 24)):
            members = {"r": tw.records([bytes(1 << 20)] * count), "s": tw.records([count])}
            group = store.put_group(device, members, device=device)
            assert (len(group["r"][-1]), list(group["s"])) == (1 << 20, [count])


def test_a_temporary_folder_that_cannot_take_them_is_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert list(store.put_group("data", {"r": tw.records([1])})["r"]) == [1]
    with pytest.raises(tw.OutOfMemory, match="set TMPDIR"):
        store.put_group("data", {"r": tw.records([bytes(2 << 20)])})
    assert list(store.get_group("data")["r"]) == [1]


def test_a_record_that_cannot_be_stored_is_named_and_changes_nothing(store):
    store.put_group("data", {"r": tw.records(["before"])})
    values = [*[bytes(1 << 20)] * 3, {"tags": [{1}]}]
    with pytest.raises(tw.InvalidArgument, match=r"r\[3\]\['tags'\]\[0\] cannot be stored"):
        store.put_group("data", {"r": tw.records(values)})
    with pytest.raises(ZeroDivisionError):
        store.put_group("data", {"r": tw.records(1 / number for number in (1, 0))})
    assert list(store.get_group("data")["r"]) == ["before"]


def test_an_iterator_that_was_used_up_is_not_taken_for_no_records(store):
    listed, lazy = tw.records([1]), tw.records(iter([1]))
    store.put_group("data", {"listed": listed, "lazy": lazy})
    assert list(store.put_group("data", {"listed": listed})["listed"]) == [1]
    with pytest.raises(tw.InvalidArgument, match="used up"):
        store.put_group("data", {"lazy": lazy})
    generator = (number for number in range(3))
    store.put_group("data", {"r": tw.records(generator)})
    with pytest.raises(tw.InvalidArgument, match="used up"):
        store.put_group("data", {"r": tw.records(generator)})
    assert list(store.get_group("data")["r"]) == [0, 1, 2]


def test_a_frames_column_names_are_not_taken_for_its_rows():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(tw.InvalidArgument, match="gives its columns"):
        tw.records(pandas.DataFrame({"text": ["a", "b"]}))


@pytest.mark.parametrize("values", ["text", b"bytes", {"a": 1}, 5, None])
def test_what_is_not_a_sequence_of_values_is_refused(values):
    with pytest.raises(tw.InvalidArgument, match="iterable of values"):
        tw.records(values)


@pytest.mark.parametrize("offsets", [[0, 9], [1, 0], [-1, 1], [0, 2], [1, 2]])
def test_damaged_records_are_only_an_error(store, offsets):
    members = {"r/~records": np.array([1, 0xC1], np.uint8), "r/~offsets": np.array(offsets)}
    with pytest.raises(tw.InvalidArgument, match="cannot be decoded"):
        store.put_group("data", members)["r"][0]


def test_awaited(store):
    async def main():
        awaited = tw.AsyncStore(store)
        group = await awaited.put_group("data", {"r": documents(300), "x": [1]})
        records = group["r"]
        assert (len(records), records.name) == (300, "data/r")
        assert_same([await records[-1], await records[1:2]], [document(299), [document(1)]])
        assert_same(await records.__getitems__([5]), [document(5)])
        assert_same(await records[[5]], [document(5)])
        assert [record["label"] async for record in records] == list(range(300))
        assert isinstance((await group.numpy())["r"], tw.AsyncRecords)
        await awaited.put_state("state", {"r": records, "x": group["x"], "t": (np.ones(1), 2)})
        state = await awaited.get_state("state")
        assert_same([await state["r"][7], state["t"]], [document(7), (np.ones(1), 2)])
        assert await state["x"].tolist() == [1]
        with pytest.raises(IndexError):
            await records[300]

    asyncio.run(main())


def test_they_pickle_by_reference(store):
    records = store.put_group("data", {"r": documents(5_000)})["r"]
    pickled = pickle.dumps(records)
    assert len(pickled) < 2_000
    assert_same(pickle.loads(pickled)[4_321], document(4_321))
    assert copy.deepcopy(records) is records


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will")
def test_they_are_a_torch_dataset(store, method):
    torch = pytest.importorskip("torch")
    values = ({"label": number, "tokens": np.full(3, number)} for number in range(100))
    records = store.put_group("data", {"r": tw.records(values)})["r"]
    loader = torch.utils.data.DataLoader(
        records, 25, shuffle=True, num_workers=1, multiprocessing_context=method
    )
    batches = list(loader)
    assert sorted(torch.cat([batch["label"] for batch in batches]).tolist()) == list(range(100))
    assert all(torch.equal(batch["tokens"][:, 2], batch["label"]) for batch in batches)


def test_over_http_only_what_is_asked_for_moves(serve):
    server = serve()
    with server.connect() as near, server.connect(shared_memory=False) as store:
        near.put_state("state", {"a": np.ones(3), "r": documents(20_000), "b": np.zeros(3)})
        tracemalloc.start()
        try:
            state = store.get_state("state")
            assert_same(state["r"].__getitems__([19_999, 5]), [document(19_999), document(5)])
            assert store.get_group("state")["b"].tolist() == [0, 0, 0]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < state["r"].nbytes / 4
        assert (state["a"].sum(), state["b"].sum()) == (3, 0)


def test_over_http_records_may_be_larger_than_one_answer(serve):
    sizes = [1, operations.MAX_BATCH_READ_BYTES, 2]
    with serve().connect(shared_memory=False) as store:
        records = store.put_group("data", {"r": tw.records(map(bytes, sizes))})["r"]
        assert list(map(len, records[:])) == sizes
