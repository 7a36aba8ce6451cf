"""Tables beside the replay buffers and queues that people use now."""

from collections.abc import Iterator

from benchmarks.cases import Case, Comparison, race
from benchmarks.systems import tables as t
from benchmarks.systems.ours import HTTP, SHARED_MEMORY
from benchmarks.workloads import rows, storing
from tensorwell_core.limits import KiB

_FRAME_BYTES = 1080 * 1920 * 3
_LEVEL = 1 / 1.1
_WITHIN = 1 / 1.3


def cases(quick: bool) -> Iterator[Case]:
    small = (rows.SMALL, 10_000 if quick else 100_000)
    frames = (rows.FRAMES, 500 if quick else 5000)
    for name, workload, contents, speedup in (
        ("add, small fields", rows.add, small, 3),
        ("add, with frames", rows.add, frames, 2),
        ("sample 256, small fields", rows.sample, small, 1.5),
        ("prioritized sample and update, small fields", rows.sample_and_update, small, 3),
    ):
        ours = SHARED_MEMORY.doing(workload, t.TableBuffer, *contents)
        theirs = t.CPPRB.doing(workload, t.CpprbBuffer, *contents)
        yield race(f"table {name}", ours, [theirs], speedup)
    yield _sample_frames(*frames)
    yield from _queues()
    for name, (fields, length) in (("small fields", small), ("with frames", frames)):
        nbytes = rows.batch_bytes(fields)
        put = HTTP.doing(storing.put, nbytes).called("put of as many bytes")
        ours = HTTP.doing(rows.extend, fields, length)
        yield race(f"table HTTP extend 256, {name}", ours, [put], _WITHIN)
        read = HTTP.doing(storing.get, nbytes).called("read of as many bytes")
        ours = HTTP.doing(rows.sample, t.TableBuffer, fields, length)
        yield race(f"table HTTP sample 256, {name}", ours, [read], _WITHIN)


def _sample_frames(fields: t.Fields, length: int) -> Case:
    fresh = SHARED_MEMORY.doing(rows.sample, t.TableBuffer, fields, length)
    reused = SHARED_MEMORY.doing(rows.sample, t.TableBufferWithOut, fields, length).called("out=")
    theirs = t.CPPRB.doing(rows.sample, t.CpprbBuffer, fields, length)
    comparisons = [
        Comparison(fresh.label, (theirs.label,), _LEVEL),
        Comparison(reused.label, (theirs.label,), 1),
    ]
    return Case("table sample 256, with frames", [fresh, reused, theirs], comparisons)


def _queues() -> Iterator[Case]:
    ours = SHARED_MEMORY.doing(rows.there_and_back, t.TableChannel, KiB)
    fifo = t.FASTER_FIFO.doing(rows.there_and_back, t.FifoChannel, KiB)
    queue = t.QUEUE.doing(rows.there_and_back, t.QueueChannel, KiB)
    comparisons = [
        Comparison(ours.label, (fifo.label,), 1),
        Comparison(ours.label, (queue.label,), 2),
    ]
    yield Case("table 1 KiB there and back", [ours, fifo, queue], comparisons)

    ours = SHARED_MEMORY.doing(rows.one_way, t.TableChannel, _FRAME_BYTES)
    lent = SHARED_MEMORY.doing(rows.one_way, t.LendingTableChannel, _FRAME_BYTES)
    lent = lent.called("copy=False")
    fifo = t.FASTER_FIFO.doing(rows.one_way, t.FifoChannel, _FRAME_BYTES)
    iceoryx = t.ICEORYX.doing(rows.one_way, t.IceoryxChannel, _FRAME_BYTES)
    comparisons = [
        Comparison(ours.label, (fifo.label,), 3),
        Comparison(lent.label, (iceoryx.label,), _LEVEL),
    ]
    yield Case("table 1080p frame to its consumer", [ours, lent, fifo, iceoryx], comparisons)
