"""Groups that are filled in place."""

import asyncio
import multiprocessing
import pickle

import numpy as np
import pytest

import tensorwell as tw
from harness import eventually, python

SPECS = {"volume": ("float32", (4, 3)), "x": (np.int64, 4), "step": "uint8"}


def test_nobody_sees_it_until_it_is_published(store):
    old = store.put_group("scan", {"old": [1]})
    draft = store.draft("scan", SPECS)
    assert (draft.name, list(draft), draft["x"].shape) == ("scan", list(SPECS), (4,))
    assert np.isnan(draft["volume"].numpy()).all()
    draft["volume"][1:] = 2
    draft["volume"][[0]] = [1, 2, 3]
    draft["x"].copy_(np.arange(4))
    draft["step"] = 7
    assert draft["volume"].numpy().sum() == 24
    assert (list(store), store.get_group("scan").version) == (["scan/old"], old.version)

    group = draft.publish(if_version=old.version, key="v2", ttl=60, attrs={"units": "m"})
    assert (group.prefix, group.key, group.attrs) == ("scan", "v2", {"units": "m"})
    assert store.wait("scan", old.version, timeout=5) == group.version
    assert (store["scan/volume"].numpy().sum(), store["scan/step"].item()) == (24, 7)
    assert group.numpy()["x"].tolist() == [0, 1, 2, 3]


def test_it_needs_no_second_copy(directory):
    with tw.open(directory, capacity="48 MiB") as store:
        draft = store.draft("scan", {"volume": ("uint8", 40 << 20)})
        draft["volume"].numpy(writable=True)[:] = 3
        assert draft.publish()["volume"].numpy().min() == 3


def test_handles_that_remain_can_no_longer_write(store):
    draft = store.draft("scan", SPECS)
    x = draft["x"].fill_(1)
    group = draft.publish()
    for write in (lambda: x.fill_(2), draft["x"][0].zero_, draft.publish):
        with pytest.raises(tw.Conflict):
            write()
    if store.shared_memory:
        with pytest.raises(tw.Conflict):
            x.numpy(writable=True)
    assert x.tolist() == group["x"].tolist() == [1] * 4


def test_a_refusal_leaves_it_a_draft(store):
    draft = store.draft("scan", SPECS)
    with pytest.raises(tw.Conflict):
        draft.publish(if_version=5)
    with pytest.raises(tw.InvalidArgument, match="give the device to draft"):
        draft.publish(device="disk")
    with pytest.raises(tw.NotFound, match="no member 'y'"):
        draft["y"]
    with pytest.raises(tw.InvalidArgument):
        draft["x"].resize_(100)
    draft["x"] = 5
    assert draft.publish(device="shm")["x"].tolist() == [5] * 4


@pytest.mark.parametrize("specs", [["x"], {"x": "float33"}, {"x": ("int8", -1)}, {"": "int8"}])
def test_wrong_specs(store, specs):
    with pytest.raises(tw.InvalidArgument, match="specs"):
        store.draft("scan", specs)


def test_on_the_disk_device(store):
    draft = store.draft("scan", SPECS, device="disk")
    draft["x"] = [1, 2, 3, 4]
    draft.publish()
    assert (store["scan/x"].device, store["scan/x"].tolist()) == ("disk", [1, 2, 3, 4])


HOLDER = """
    import pickle
    array = pickle.loads(bytes.fromhex(sys.argv[1]))["x"].numpy(writable=True)
    array[:] = 9
    print("written", flush=True)
    sys.stdin.read()
"""


def test_a_writable_array_in_any_process_holds_up_publishing(directory):
    with tw.open(directory) as store:
        draft = store.draft("scan", SPECS)
        ours = draft["volume"].numpy(writable=True)[1:]
        with pytest.raises(tw.Conflict, match="writable array"):
            draft.publish()
        del ours
        with python(HOLDER, pickle.dumps(draft).hex(), stdin=-1) as holder:
            assert holder.stdout.readline() == "written\n"
            with pytest.raises(tw.Conflict, match="writable array"):
                draft.publish()
            holder.kill()
        assert draft.publish()["x"].tolist() == [9] * 4


def fill_row(draft, row):
    draft["volume"][row] = row


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_fill_it_by_reference(store):
    draft = store.draft("scan", {"volume": ("int32", (4, 100_000))})
    assert len(pickle.dumps(draft)) < 2_000
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(fill_row, [(draft, row) for row in range(4)])
        pool.close()
        pool.join()
    group = pickle.loads(pickle.dumps(draft)).publish()
    assert group["volume"].numpy().mean(1).tolist() == [0, 1, 2, 3]


def test_an_abandoned_one_is_freed(store):
    draft = store.draft("scan", {"volume": ("uint8", 4 << 20)})
    member = draft["volume"]
    del draft
    assert member.fill_(1)[0].item() == 1
    assert store.usage().used >= 4 << 20
    del member
    eventually(lambda: store.usage().used == 0)


def test_that_of_a_killed_process_is_freed(directory):
    code = """
        draft = tw.open(sys.argv[1]).draft("scan", {"volume": ("uint8", 4 << 20)})
        print("made", flush=True)
        sys.stdin.read()
    """
    with tw.open(directory) as store, python(code, directory, stdin=-1) as maker:
        assert (maker.stdout.readline(), store.usage().used >= 4 << 20) == ("made\n", True)
        maker.kill()
        eventually(lambda: store.usage().used == 0)


def test_awaited(store):
    async def main():
        draft = await tw.AsyncStore(store).draft("scan", SPECS)
        await draft["x"].assign_(slice(None), 3)
        group = await pickle.loads(pickle.dumps(draft)).publish(attrs={"a": 1})
        assert (await group["x"].tolist(), group.attrs) == ([3] * 4, {"a": 1})

    asyncio.run(main())


def test_in_rest(http):
    made = http.post("/v1/drafts", json={"prefix": "scan", "specs": {"a/x": ["uint8", [2, 2]]}})
    url = f"/v1/drafts/{made.json()['id']}"
    assert (made.status_code, made.headers["location"].endswith(url)) == (201, True)
    assert http.get(url).json()["members"]["a/x"]["shape"] == [2, 2]
    row = {"params": {"index": "1", "shape": "2", "dtype": "uint8"}, "content": b"\1\2"}
    assert http.patch(f"{url}/a/x", **row).status_code == 204
    assert http.patch(f"{url}/y", **row).status_code == 404
    assert http.get("/v1/groups/scan").status_code == 404

    publish = {"json": {"prefix": "scan", "attrs": {"a": 1}}, "headers": {"idempotency-key": url}}
    first, retried = (http.post(f"{url}:publish", **publish).json() for _ in range(2))
    assert (first["attrs"], first["version"]) == ({"a": 1}, retried["version"])
    assert http.get("/v1/data/scan/a/x?format=json").json() == [[255, 255], [1, 2]]
    assert http.patch(f"{url}/a/x", **row).status_code == 409
    assert http.post(f"{url}:publish", json={"prefix": "other"}).status_code == 409


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_retry_in_rest_reserves_no_second_one(serve, tmp_path, device):
    body = {"prefix": "scan", "specs": {"x": ["uint8", [10 << 20]]}, "device": device}
    request = {"url": "/v1/drafts", "json": body, "headers": {"idempotency-key": "scan"}}
    with serve("--capacity", "16MiB", "--disk-dir", tmp_path / "disk").http() as http:
        first, retried = (http.post(**request).raise_for_status().json() for _ in range(2))
        assert (retried["id"], retried["members"]) == (first["id"], first["members"])
        http.delete(f"/v1/drafts/{first['id']}").raise_for_status()
        eventually(lambda: http.get(f"/v1/drafts/{first['id']}").status_code == 404)
        again = http.post(**request).raise_for_status().json()
        assert http.post(f"/v1/drafts/{again['id']}:publish", json={"prefix": "scan"}).is_success


def test_abandoning_one_in_rest(http):
    made = http.post("/v1/drafts", json={"prefix": "scan", "specs": {"x": "int8"}})
    url = f"/v1/drafts/{made.json()['id']}"
    assert http.delete(url).status_code == 204
    eventually(lambda: http.get("/v1/usage").json()["used"] == 0)
    assert [http.get(wrong).status_code for wrong in (url, "/v1/drafts/x")] == [404, 400]


def test_the_read_only_token_only_looks(serve):
    server = serve(env={"TENSORWELL_READ_TOKEN": (token := "r" * 32)})
    specs = {"prefix": "scan", "specs": {"x": "uint8"}}
    with server.http() as http, server.http(headers={"authorization": f"Bearer {token}"}) as reader:
        url = f"/v1/drafts/{http.post('/v1/drafts', json=specs).json()['id']}"
        refused = [
            reader.post("/v1/drafts", json=specs),
            reader.patch(f"{url}/x?shape=&dtype=uint8", content=b"\1"),
            reader.post(f"{url}:publish", json={"prefix": "scan"}),
            reader.delete(url),
        ]
        assert [answer.status_code for answer in refused] == [403] * 4
        assert http.post(f"{url}:publish", json={"prefix": "scan"}).is_success


@pytest.mark.parametrize("count", [3, 200_000])
def test_dates_of_another_unit_are_written_if_nothing_is_lost(store, count):
    draft = store.draft("scan", {"time": ("datetime64[ms]", count)})
    seconds = np.datetime64("2020-01-01T00:00:00") + np.arange(count)
    seconds[1] = "NaT"
    for unit in ("s", "us"):
        draft["time"] = np.datetime64(0, "ms")
        draft["time"] = seconds.astype(f"datetime64[{unit}]")
        np.testing.assert_array_equal(draft["time"].numpy(), seconds)
    for lossy in (np.array([1], "datetime64[us]"), np.array([1 << 60], "datetime64[s]")):
        with pytest.raises(tw.InvalidArgument, match="it would become"):
            draft["time"][:1] = lossy
    np.testing.assert_array_equal(draft.publish()["time"].numpy(), seconds)
