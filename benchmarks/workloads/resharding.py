"""`torch.distributed.checkpoint` on two gloo ranks, each with its half of every tensor."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks import workers
from benchmarks.cases import Opener
from benchmarks.payloads import expect
from benchmarks.processes import Place, scratch
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Trial
from benchmarks.workloads.following import network

Verb = Literal["save", "load"]
PAUSE_SECONDS = 7  # longer than a store keeps the memory that it has freed

_RANKS = 2


class _Storage(NamedTuple):
    writer: Callable[[], Any]
    reader: Callable[[], Any]
    after_save: Callable[[], object] = lambda: None


def in_a_store(client: Tensorwell, verb: Verb, nbytes: int, pause: float = 0) -> Iterator[Trial]:
    """Each call comes after a `pause` of so many seconds."""
    with scratch(client.place) as fresh:
        yield from _on_ranks(partial(_our_storage, client.reopen), fresh, verb, nbytes, pause)


def in_files(place: Place, verb: Verb, nbytes: int, pause: float = 0) -> Iterator[Trial]:
    """Over the last checkpoint's files, so a save that fails leaves no checkpoint."""
    with scratch(place) as fresh:
        yield from _on_ranks(partial(_torchs_storage, fresh.memory), fresh, verb, nbytes, pause)


def in_new_folders(place: Place, nbytes: int, pause: float) -> Iterator[Trial]:
    """With Tensorwell's promise: the last checkpoint goes only once the next is whole."""
    with scratch(place) as fresh:
        yield from _on_ranks(partial(_torchs_folders, fresh.memory), fresh, "save", nbytes, pause)


def _on_ranks(
    storage: Callable[[], _Storage], place: Place, verb: Verb, nbytes: int, pause: float
) -> Iterator[Trial]:
    def take(pause: float) -> float:
        time.sleep(pause)
        for rank in ranks:
            rank.send(_save if verb == "save" else _load)
        return float(max([rank.receive() for rank in ranks]))

    with ExitStack() as stack:
        ranks = [stack.enter_context(workers.worker()) for _ in range(_RANKS)]
        for number, rank in enumerate(ranks):
            rank.send(_join, number, place.disk / "ranks", storage, nbytes)
        for rank in ranks:
            rank.receive()
        for _ in range(2):
            take(0)
        yield Probed(partial(take, pause))


# The rest runs in a rank.


@dataclass
class _Rank:
    state: dict[str, Any]
    storage: _Storage
    saves: int = 0

    def mark(self, value: float) -> None:
        for tensor in self.state.values():
            tensor.to_local().view(-1)[-1] = value


_ranks: list[_Rank] = []


def _our_storage(opener: Opener[Tensorwell]) -> _Storage:
    from tensorwell import dcp

    store = workers.open_as_guest(opener).store
    return _Storage(partial(dcp.Writer, store, "run"), partial(dcp.Reader, store, "run"))


def _torchs_storage(folder: Path) -> _Storage:
    from torch.distributed import checkpoint

    writer = partial(checkpoint.FileSystemWriter, folder, overwrite=True)
    return _Storage(writer, partial(checkpoint.FileSystemReader, folder))


def _torchs_folders(parent: Path) -> _Storage:
    from torch.distributed import checkpoint, get_rank

    def folder(age: int = 0) -> Path:
        return parent / str(_ranks[0].saves - age)

    return _Storage(
        lambda: checkpoint.FileSystemWriter(folder()),
        lambda: checkpoint.FileSystemReader(folder()),
        lambda: shutil.rmtree(folder(1), ignore_errors=True) if get_rank() == 0 else None,
    )


def _join(rank: int, meeting: Path, storage: Callable[[], _Storage], nbytes: int) -> None:
    import warnings

    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun does
    torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=_RANKS)
    mesh = init_device_mesh("cpu", (_RANKS,))
    state = {
        key: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for key, tensor in network(nbytes).state_dict().items()
    }
    _ranks.append(_Rank(state, storage()))
    _save()


def _save() -> float:
    from torch.distributed import checkpoint

    def save() -> None:
        checkpoint.save(rank.state, storage_writer=rank.storage.writer())
        rank.storage.after_save()

    [rank] = _ranks
    rank.saves += 1
    rank.mark(rank.saves)
    seconds = _timed(save)
    _load()
    return seconds


def _load() -> float:
    from torch.distributed import checkpoint

    [rank] = _ranks
    rank.mark(0)
    seconds = _timed(lambda: checkpoint.load(rank.state, storage_reader=rank.storage.reader()))
    marks = {tensor.to_local().view(-1)[-1].item() for tensor in rank.state.values()}
    expect(marks == {rank.saves}, "a shard is not that of the last save")
    return seconds


def _timed(call: Callable[[], object]) -> float:
    import torch

    torch.distributed.barrier()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
