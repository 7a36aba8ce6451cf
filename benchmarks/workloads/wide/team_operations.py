"""Moving names and accounting for memory, beside what a folder of .npy files offers for that."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.workloads.wide.operation import Operation, Way
from benchmarks.workloads.wide.scenes import LARGE, TINY, Scene, StoreScene

_COUNT = 10


def _folder(s: Scene) -> Path:
    return s.place.memory / "team"


def _put_names(s: StoreScene) -> None:
    for number in range(_COUNT):
        s.store.put(f"team/{number}", s.array)


def _save_files(s: Scene) -> None:
    _folder(s).mkdir(exist_ok=True)
    for number in range(_COUNT):
        np.save(_folder(s) / f"{number}.npy", s.array)


def _free_the_name(s: StoreScene) -> None:
    s.store.delete_prefix("renamed")
    s.renew_spare()


def _free_the_path(s: Scene) -> None:
    s.file(".renamed").unlink(missing_ok=True)
    np.save(s.file(), s.array)


def _open_files() -> list[str]:
    """As `lsof` finds them."""
    found: list[str] = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            found += map(os.readlink, (process / "fd").iterdir())
    return found


_STATVFS = Way(lambda s: os.statvfs(s.place.memory).f_blocks > 0)

NAMES = (
    Operation(
        "rename",
        Way(
            lambda s: s.lib.rename("spare", "renamed"),
            before=_free_the_name,
            outcome=lambda s, _: s.store["renamed"],
        ),
        Way(
            lambda s: s.file().rename(s.file(".renamed")),
            before=_free_the_path,
            outcome=lambda s, path: np.load(path),
        ),
        inputs=(TINY, LARGE),
    ),
    Operation(
        f"delete_prefix of {_COUNT} names",
        Way(
            lambda s: s.lib.delete_prefix("team/"),
            before=_put_names,
            outcome=lambda s, _: bool(s.store.list("team/")),
        ),
        Way(
            lambda s: shutil.rmtree(_folder(s)),
            before=_save_files,
            outcome=lambda s, _: _folder(s).exists(),
        ),
        inputs=(TINY,),
    ),
)

# No row leaves a limit behind, which the rows after it would pay for.
ACCOUNTS = (
    Operation(
        f"du of {_COUNT} names",
        Way(lambda s: s.lib.du("team/"), _put_names, outcome=lambda s, tree: len(tree.items)),
        Way(lambda s: len([each.stat() for each in os.scandir(_folder(s))]), _save_files),
        inputs=(TINY,),
    ),
    Operation(
        "set_limit, lifting one",
        Way(
            lambda s: s.lib.set_limit("team/", None),
            before=lambda s: s.store.set_limit("team/", "1GiB"),
            outcome=lambda s, _: not s.store.limits(),
        ),
        _STATVFS,
        inputs=(TINY,),
    ),
    Operation(
        "limits, with none set",
        Way(lambda s: s.lib.limits(), outcome=lambda s, found: found == []),
        _STATVFS,
        inputs=(TINY,),
    ),
    Operation(
        "holders",
        Way(lambda s: s.lib.holders("x"), outcome=lambda s, found: bool(found)),
        lambda s: bool(_open_files()),
        inputs=(TINY,),
    ),
)
