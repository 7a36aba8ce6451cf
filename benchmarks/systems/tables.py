"""The replay buffers and queues that tables are timed against, each behind the same few calls."""

import ctypes
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, TypeAlias

import numpy as np

import tensorwell as tw
from benchmarks.cases import System, no_server
from benchmarks.processes import Place
from benchmarks.systems.ours import Tensorwell
from tensorwell_core.dtypes import Array

Fields: TypeAlias = Mapping[str, tuple[str, tuple[int, ...]]]
Batch: TypeAlias = Mapping[str, Array]

FORK = multiprocessing.get_context("fork")
_SLOTS = 4
_PATIENCE_SECONDS = 60

CPPRB = System("cpprb", no_server, ("cpprb",))
FASTER_FIFO = System("faster-fifo", no_server, ("faster_fifo",))
ICEORYX = System("iceoryx2", no_server, ("iceoryx2",))
QUEUE = System("multiprocessing.Queue", no_server)


class Buffer(Protocol):
    def add(self, row: Batch, /) -> object: ...

    def extend(self, columns: Batch, /) -> object: ...

    def sample(self, count: int) -> Batch: ...

    def sample_and_update(self, priorities: Array) -> Batch: ...


class TableBuffer:
    def __init__(self, client: Tensorwell, fields: Fields, rows: int, prioritized: bool) -> None:
        self.table = client.store.table(os.urandom(8).hex(), fields, rows)
        self.add, self.extend = self.table.add, self.table.extend

    def sample(self, count: int) -> Batch:
        return self.table.sample(count)

    def sample_and_update(self, priorities: Array) -> Batch:
        batch = self.table.sample(len(priorities), prioritized=True)
        self.table.set_priorities(batch.ids, priorities)
        return batch


class TableBufferWithOut(TableBuffer):
    _out: tw.Rows | None = None

    def sample(self, count: int) -> Batch:
        self._out = self.table.sample(count, out=self._out)
        return self._out


class CpprbBuffer:
    """Its buffers for several processes."""

    def __init__(self, place: Place, fields: Fields, rows: int, prioritized: bool) -> None:
        import cpprb

        kind = cpprb.MPPrioritizedReplayBuffer if prioritized else cpprb.MPReplayBuffer
        specs = {
            key: {"dtype": dtype, "shape": shape or 1} for key, (dtype, shape) in fields.items()
        }
        self._buffer = buffer = kind(rows, specs)
        self.add = self.extend = lambda row: buffer.add(**row)

    def sample(self, count: int) -> Batch:
        batch: Batch = self._buffer.sample(count)
        return batch

    def sample_and_update(self, priorities: Array) -> Batch:
        batch: Batch = self._buffer.sample(len(priorities))
        self._buffer.update_priorities(batch["indexes"], priorities)
        return batch


class Channel(Protocol):
    """One way between two processes. It is made before they fork, and then opened by each."""

    def sender(self) -> Callable[[Array], object]: ...

    def receiver(self) -> Callable[[], AbstractContextManager[Batch]]:
        """A block in which the next message is `["data"][0]`."""


class TableChannel:
    copies = True

    def __init__(self, client: Tensorwell, nbytes: int) -> None:
        fields = {"data": ("uint8", (nbytes,))}
        self._table = client.store.table(os.urandom(8).hex(), fields, _SLOTS, "wait")
        self._reader = self._table.reader("consumer")

    def sender(self) -> Callable[[Array], object]:
        return lambda message: self._table.add({"data": message})

    def receiver(self) -> Callable[[], AbstractContextManager[Batch]]:
        return lambda: self._reader.take(timeout=_PATIENCE_SECONDS, copy=self.copies)


class LendingTableChannel(TableChannel):
    copies = False


class QueueChannel:
    def __init__(self, place: Place, nbytes: int) -> None:
        self._queue: Any = FORK.Queue(_SLOTS)

    def sender(self) -> Callable[[Array], object]:
        put: Callable[[Array], object] = self._queue.put
        return put

    def receiver(self) -> Callable[[], AbstractContextManager[Batch]]:
        get = self._queue.get
        return lambda: nullcontext({"data": get(timeout=_PATIENCE_SECONDS)[None]})


class FifoChannel(QueueChannel):
    def __init__(self, place: Place, nbytes: int) -> None:
        import faster_fifo

        self._queue = faster_fifo.Queue(_SLOTS * (nbytes + 1024))


class IceoryxChannel:
    """Publish and subscribe, with an event so that the subscriber sleeps."""

    def __init__(self, place: Place, nbytes: int) -> None:
        self._place, self._nbytes, self._name = place, nbytes, os.urandom(8).hex()

    def sender(self) -> Callable[[Array], object]:
        messages, events = self._services()
        publisher = messages.publisher_builder().initial_max_slice_len(self._nbytes).create()
        notifier = events.notifier_builder().create()

        def send(message: Array) -> None:
            sample = publisher.loan_slice_uninit(self._nbytes)
            self._view(sample)[0] = message
            sample.assume_init().send()
            notifier.notify()

        return send

    def receiver(self) -> Callable[[], AbstractContextManager[Batch]]:
        messages, events = self._services()
        subscriber = messages.subscriber_builder().create()
        listener = events.listener_builder().create()

        @contextmanager
        def receive() -> Iterator[Batch]:
            while (sample := subscriber.receive()) is None:
                listener.blocking_wait()
            yield {"data": self._view(sample)}
            sample.delete()

        return receive

    def _view(self, sample: Any) -> Array:
        memory = (ctypes.c_uint8 * self._nbytes).from_address(sample.payload_ptr)
        return np.frombuffer(memoryview(memory), np.uint8)[None]

    def _services(self) -> tuple[Any, Any]:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(str(self._place.disk))
        # Its segments go straight into /dev/shm. With this prefix, they are removed with the place.
        config.global_cfg.prefix = iox.FileName.new(f"{self._place.memory.name}.")
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        node = builder.config(config).create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(self._name)
        messages = node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        return messages.open_or_create(), node.service_builder(name).event().open_or_create()
