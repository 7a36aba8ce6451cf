"""`torch.distributed.checkpoint` on two gloo ranks, each with its half of every tensor."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks import workers
from benchmarks.cases import Opener
from benchmarks.payloads import expect
from benchmarks.processes import Place, scratch
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Trial
from benchmarks.workloads.following import network

Verb = Literal["save", "load"]

_RANKS = 2


def in_a_store(client: Tensorwell, verb: Verb, nbytes: int) -> Iterator[Trial]:
    with scratch(client.place) as fresh:
        yield from _on_ranks(partial(_our_storage, client.reopen), fresh, verb, nbytes)


def in_files(place: Place, verb: Verb, nbytes: int) -> Iterator[Trial]:
    with scratch(place) as fresh:
        yield from _on_ranks(partial(_torchs_storage, fresh.memory), fresh, verb, nbytes)


def _on_ranks(
    storage: Callable[[], tuple[Any, Any]], place: Place, verb: Verb, nbytes: int
) -> Iterator[Trial]:
    def take() -> float:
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
            take()
        yield Probed(take)


# The rest runs in a rank.


@dataclass
class _Rank:
    state: dict[str, Any]
    writer: Callable[[], Any]
    reader: Callable[[], Any]
    saves: int = 0

    def mark(self, value: float) -> None:
        for tensor in self.state.values():
            tensor.to_local().view(-1)[-1] = value


_ranks: list[_Rank] = []


def _our_storage(opener: Opener[Tensorwell]) -> tuple[Any, Any]:
    from tensorwell import dcp

    store = workers.open_as_guest(opener).store
    return partial(dcp.Writer, store, "run"), partial(dcp.Reader, store, "run")


def _torchs_storage(folder: Path) -> tuple[Any, Any]:
    from torch.distributed import checkpoint

    writer = partial(checkpoint.FileSystemWriter, folder, overwrite=True)
    return writer, partial(checkpoint.FileSystemReader, folder)


def _join(rank: int, meeting: Path, storage: Callable[[], tuple[Any, Any]], nbytes: int) -> None:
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
    _ranks.append(_Rank(state, *storage()))
    _save()


def _save() -> float:
    from torch.distributed import checkpoint

    [rank] = _ranks
    rank.saves += 1
    rank.mark(rank.saves)
    seconds = _timed(lambda: checkpoint.save(rank.state, storage_writer=rank.writer()))
    _load()
    return seconds


def _load() -> float:
    from torch.distributed import checkpoint

    [rank] = _ranks
    rank.mark(0)
    seconds = _timed(lambda: checkpoint.load(rank.state, storage_reader=rank.reader()))
    marks = {tensor.to_local().view(-1)[-1].item() for tensor in rank.state.values()}
    expect(marks == {rank.saves}, "a shard is not that of the last save")
    return seconds


def _timed(call: Callable[[], object]) -> float:
    import torch

    torch.distributed.barrier()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
