"""Names, groups, files and the disk device. For NumPy, a name is an .npy file in shared memory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import tensorwell as tw
from benchmarks.workloads.wide.operation import Call, Operation, Way
from benchmarks.workloads.wide.scenes import (
    FLOAT16,
    FLOAT32,
    INT8,
    LARGE,
    STRIDED,
    TINY,
    Scene,
    StoreScene,
)
from tensorwell_core.dtypes import Array

_NPY = (*FLOAT32, *STRIDED, FLOAT16, INT8)
"""The inputs whose dtypes NumPy's files can name."""
_ROWS = np.array([5, 0, 3, 3])
_BATCH_LENGTH = 100


def _save(s: Scene) -> None:
    np.save(s.file(), s.x)


def _save_members(s: Scene) -> None:
    members: dict[str, Any] = s.members
    np.savez(s.file(".npz"), **members)


def _load_members(s: Scene) -> dict[str, Array]:
    with np.load(s.file(".npz")) as members:
        return dict(members)


def _copy_members(s: Scene) -> dict[str, Array]:
    return {key: member.copy() for key, member in s.members.items()}


def _make_table(s: StoreScene) -> None:
    s.store.table("table", {"x": "float32"}, rows=1)


def _put_members(s: StoreScene) -> None:
    s.store.put_group("group", s.members)


def _hold_members(s: StoreScene) -> None:
    group = s.store.put_group("group", s.members)
    s.spare = tw.AsyncGroup(group) if isinstance(s.lib, tw.AsyncStore) else group


def _forget_members(s: StoreScene) -> None:
    with suppress(tw.NotFound):
        s.store.delete_group("group")


def _forget_link(s: StoreScene) -> None:
    with suppress(tw.NotFound):
        s.store.delete("linked")


def _save_safetensors(s: StoreScene) -> None:
    _put_members(s)
    s.store.save("group", s.file(".safetensors"))


def _make_out(s: Scene) -> None:
    s.spare = np.ones(s.shape, s.dtype)


def _batch(s: StoreScene) -> Any:
    def add_steps(batch: Any) -> Any:
        for number in range(_BATCH_LENGTH):
            step = batch.put(f"batch/{number}", s.array)
        return step

    async def awaited() -> Any:
        async with s.lib.batch() as batch:
            last = add_steps(batch)
        return last.result()

    if isinstance(s.lib, tw.AsyncStore):
        return awaited()
    with s.store.batch() as batch:
        last = add_steps(batch)
    return last.result()


def _linear(s: Scene) -> Any:
    import torch

    layer = torch.nn.Linear(s.columns, s.rows, bias=False)
    layer.load_state_dict({"weight": torch.from_numpy(s.array)})
    return layer


def _weight(call: Call) -> Way:
    return Way(call, outcome=lambda s, layer: layer.weight)


def _followed(s: Scene, live: Any) -> Any:
    with live.current() as layer:
        return layer.weight


def _durable(s: Scene) -> Path:
    return s.place.disk / "file.npy"


def _save_durably(s: Scene) -> None:
    """With Tensorwell's promise: after a crash, the name holds the old array or the new."""
    draft = _durable(s).with_suffix(".draft")
    with draft.open("wb") as file:
        np.save(file, s.x)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(_durable(s))
    folder = os.open(s.place.disk, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def _map_durable(s: Scene) -> None:
    _save_durably(s)
    s.spare = np.load(_durable(s), mmap_mode="r+")


def _put_on_disk(s: StoreScene) -> None:
    s.spare = s.wrap(s.store.put("on disk", s.array, device="disk"))


def _gone(call: Call, before: Call, exists: Call) -> Way:
    return Way(call, before=before, outcome=lambda s, _: exists(s))


_UNLINK = _gone(lambda s: s.file().unlink(), _save, lambda s: s.file().exists())
_MAP = Way(lambda s: np.load(s.file(), mmap_mode="r"), _save)
_VIEW_MEMBERS = Way(lambda s: {key: member.view() for key, member in s.members.items()})
_SAVE_MEMBERS = Way(_save_members, outcome=lambda s, _: _load_members(s))
_SAVE_DURABLY = Way(_save_durably, outcome=lambda s, _: np.load(_durable(s)))

NAMES = (
    Operation("put", lambda s: s.lib.put("put", s.array), lambda s: s.array.copy()),
    Operation("put of a tensor", lambda s: s.lib.put("put", s.x), lambda s: s.x.copy()),
    Operation("get", lambda s: s.lib.get("input"), _MAP, inputs=(TINY, LARGE)),
    Operation("read", lambda s: s.lib.read("input"), lambda s: s.x.copy()),
    Operation(
        "read into an array",
        Way(lambda s: s.lib.read("input", out=s.spare), _make_out, outcome=lambda s, _: s.spare),
        Way(lambda s: np.copyto(s.spare, s.x), _make_out, outcome=lambda s, _: s.spare),
    ),
    Operation(
        "read a slice", lambda s: s.lib.read("input", np.s_[1:, ::3]), lambda s: s.x[1:, ::3].copy()
    ),
    Operation("read four rows", lambda s: s.lib.read("input", _ROWS), lambda s: s.x[_ROWS]),
    Operation(
        "link",
        Way(lambda s: s.lib.link("linked", s.x), before=_forget_link),
        Way(
            lambda s: os.link(s.file(), s.file(".link")),
            _save,
            lambda s: s.file(".link").unlink(missing_ok=True),
            lambda s, _: np.load(s.file(".link")),
        ),
        inputs=(TINY, LARGE),
    ),
    Operation(
        "exists",
        lambda s: s.lib.exists("x"),
        Way(lambda s: s.file().exists(), _save),
        inputs=(TINY,),
    ),
    Operation(
        "delete",
        _gone(lambda s: s.lib.delete("spare"), Scene.renew_spare, lambda s: "spare" in s.store),
        _UNLINK,
        inputs=FLOAT32,
    ),
    Operation(
        "list",
        Way(lambda s: s.lib.list("x"), outcome=lambda s, found: len(found)),
        Way(lambda s: len([each.stat() for each in os.scandir(s.place.memory)]), _save),
        inputs=(TINY,),
    ),
    Operation(
        "usage",
        Way(lambda s: s.lib.usage(), outcome=lambda s, usage: usage.used >= s.array.nbytes),
        Way(lambda s: os.statvfs(s.place.memory).f_blocks > 0),
        inputs=(TINY,),
    ),
    Operation(
        f"batch of {_BATCH_LENGTH} puts",
        _batch,
        lambda s: [s.array.copy() for _ in range(_BATCH_LENGTH)][-1],
        inputs=(TINY,),
    ),
)

GROUPS = (
    Operation("put_group", lambda s: s.lib.put_group("group", s.members), _copy_members),
    Operation(
        "get_group",
        Way(lambda s: s.lib.get_group("group"), _put_members),
        _VIEW_MEMBERS,
        inputs=(TINY, LARGE),
    ),
    Operation(
        "a group's numpy",
        Way(lambda s: s.spare.numpy(), _hold_members),
        _VIEW_MEMBERS,
        inputs=FLOAT32,
    ),
    Operation(
        "list_groups",
        Way(lambda s: s.lib.list_groups(), _put_members, outcome=lambda s, found: len(found)),
        Way(lambda s: len([each.stat() for each in os.scandir(s.place.memory)]), _save),
        inputs=(TINY,),
    ),
    Operation(
        "table",
        Way(lambda s: s.lib.table("table"), _make_table, outcome=lambda s, found: found.rows),
        _MAP._replace(outcome=lambda s, _: 1),
        inputs=(TINY,),
    ),
    Operation(
        "list_tables",
        Way(lambda s: s.lib.list_tables(), _make_table, outcome=lambda s, found: len(found)),
        Way(lambda s: len([each.stat() for each in os.scandir(s.place.memory)]), _save),
        inputs=(TINY,),
    ),
    Operation(
        "history",
        Way(lambda s: s.lib.history("group"), _put_members, outcome=lambda s, found: len(found)),
        Way(lambda s: len([each.stat() for each in os.scandir(s.place.memory)]), _save),
        inputs=(TINY,),
    ),
    Operation(
        "delete_group",
        _gone(lambda s: s.lib.delete_group("group"), _put_members, lambda s: "group/m0" in s.store),
        _UNLINK,
        inputs=FLOAT32,
    ),
    Operation(
        "once, loading",
        Way(lambda s: s.lib.once("group", lambda: s.members), before=_forget_members),
        _copy_members,
        inputs=FLOAT32,
    ),
    Operation(
        "once, loaded",
        Way(lambda s: s.lib.once("group", dict), _put_members),
        _VIEW_MEMBERS,
        inputs=(TINY, LARGE),
    ),
    Operation(
        "share_module",
        _weight(lambda s: s.lib.share_module("module", lambda: _linear(s))),
        lambda s: s.array.copy(),
        _weight(_linear),
        inputs=(TINY, LARGE),
        needs_torch=True,
    ),
    Operation(
        "publish_module",
        Way(
            lambda s: s.lib.publish_module("module", s.spare),
            lambda s: setattr(s, "spare", _linear(s)),
            outcome=lambda s, group: s.store.read("module/weight"),
        ),
        lambda s: s.array.copy(),
        inputs=(TINY, LARGE),
        needs_torch=True,
    ),
    Operation(
        "follow_module",
        Way(lambda s: s.lib.follow_module("module", lambda: _linear(s)), outcome=_followed),
        lambda s: s.array.copy(),
        _weight(_linear),
        inputs=(TINY, LARGE),
        needs_torch=True,
    ),
)

FILES = (
    Operation(
        "save .npy",
        Way(lambda s: s.lib.save("input", s.file()), outcome=lambda s, _: np.load(s.file())),
        Way(_save, outcome=lambda s, _: np.load(s.file())),
        inputs=_NPY,
    ),
    Operation(
        "load .npy",
        Way(lambda s: s.lib.load(s.file(), "loaded"), lambda s: np.save(s.file(), s.array)),
        Way(lambda s: np.load(s.file()), _save),
        inputs=_NPY,
    ),
    Operation(
        "save .npz",
        Way(
            lambda s: s.lib.save("group", s.file(".npz")),
            _put_members,
            outcome=lambda s, _: _load_members(s),
        ),
        _SAVE_MEMBERS,
        inputs=FLOAT32,
    ),
    Operation(
        "load .npz",
        Way(lambda s: s.lib.load(s.file(".npz"), "loaded"), _save_members),
        Way(_load_members, _save_members),
        inputs=FLOAT32,
    ),
    Operation(
        "save .safetensors",
        Way(
            lambda s: s.lib.save("group", s.file(".safetensors")),
            _put_members,
            outcome=lambda s, _: s.store.load(s.file(".safetensors"), "loaded"),
        ),
        _SAVE_MEMBERS,
        inputs=FLOAT32,
    ),
    Operation(
        "load .safetensors",
        Way(lambda s: s.lib.load(s.file(".safetensors"), "loaded"), _save_safetensors),
        Way(_load_members, _save_members),
        inputs=FLOAT32,
    ),
)

DISK = (
    Operation(
        "put on disk",
        lambda s: s.lib.put("on disk", s.array, device="disk"),
        _SAVE_DURABLY,
        inputs=_NPY,
    ),
    Operation(
        "to disk",
        lambda s: s.x.to("disk"),
        Way(lambda s: np.save(_durable(s), s.x), outcome=lambda s, _: np.load(_durable(s))),
        inputs=(*FLOAT32, *STRIDED),
    ),
    Operation(
        "get from disk",
        Way(lambda s: s.lib.get("on disk"), _put_on_disk),
        Way(lambda s: np.load(_durable(s), mmap_mode="r"), _save_durably),
        inputs=(TINY, LARGE),
    ),
    Operation(
        "read from disk",
        Way(lambda s: s.lib.read("on disk"), _put_on_disk),
        Way(lambda s: np.load(_durable(s)), _save_durably),
        inputs=FLOAT32,
    ),
    Operation(
        "fill_ on disk",
        Way(lambda s: s.spare.fill_(3), _put_on_disk),
        Way(lambda s: s.spare.fill(3), _map_durable, outcome=lambda s, _: s.spare),
        inputs=FLOAT32,
    ),
    Operation(
        "flush",
        Way(lambda s: s.spare.flush(), _put_on_disk, lambda s: s.store.get("on disk").fill_(3)),
        Way(
            lambda s: s.spare.flush(), _map_durable, lambda s: s.spare.fill(3), lambda s, _: s.spare
        ),
        inputs=FLOAT32,
    ),
)
