"""A checkpoint to the disk, durably, and back from the page cache."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout

import numpy as np

import tensorwell as tw
from benchmarks.payloads import expect, expect_same
from benchmarks.processes import Place, scratch
from benchmarks.trials import Timed, Trial
from tensorwell_core.dtypes import Array
from tensorwell_core.formats.paths import sync
from tensorwell_service.cli import run

MEMBERS = 128


def ours(place: Place, verb: str, nbytes: int) -> Iterator[Trial]:
    weights = _weights(nbytes)
    with scratch(place) as fresh, tw.open(fresh.memory / "store") as store:
        file, folder = fresh.disk / "model.safetensors", fresh.disk / "backups"

        def command(name: str) -> None:
            with redirect_stdout(io.StringIO()):
                status = run([name, str(folder), "--dir", str(fresh.memory / "store")])
            expect(status == 0, f"{name} failed")

        def check_store(_: object) -> None:
            _expect_same(store.get_group("model").numpy(), weights)

        def check_file(_: object) -> None:
            store.load(file, "model")
            check_store(None)

        def check_backup(_: object) -> None:
            store.delete_group("model")
            command("restore")
            check_store(None)

        store.put_group("model", weights)
        store.save("model", file)
        command("backup")
        yield {
            "load": Timed(lambda: store.load(file, "model"), check_store),
            "save": Timed(lambda: store.save("model", file), check_file),
            "backup": Timed(lambda: command("backup"), check_backup),
            "restore": Timed(
                lambda: command("restore"), check_store, lambda: store.delete_prefix("")
            ),
        }[verb]


def their_load(place: Place, nbytes: int) -> Iterator[Trial]:
    from safetensors.numpy import load_file, save_file

    weights = _weights(nbytes)
    with scratch(place) as fresh:
        save_file(weights, file := fresh.disk / "model.safetensors")
        yield Timed(lambda: load_file(file), lambda loaded: _expect_same(loaded, weights))


def their_save(place: Place, nbytes: int) -> Iterator[Trial]:
    from safetensors.numpy import load_file, save_file

    weights = _weights(nbytes)
    with scratch(place) as fresh:
        file = fresh.disk / "model.safetensors"

        def save() -> None:
            save_file(weights, file)
            sync(file)
            sync(file.parent)

        yield Timed(save, lambda _: _expect_same(load_file(file), weights))


def _weights(nbytes: int) -> dict[str, Array]:
    return {f"layer{n}": np.full(nbytes // 4, n, np.float32) for n in range(MEMBERS)}


def _expect_same(found: dict[str, Array], weights: dict[str, Array]) -> None:
    for key, array in weights.items():
        expect_same(found[key], array)
