"""A process's own limits: descriptors, mappings and address space."""

import gc
import mmap
import os
import resource
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from processes import held_files, in_child, insides_of, storage_files

import tensorwell as tw
from harness import GiB, MiB, empty_out, eventually
from tensorwell_core.store.fsck import check


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def limit_descriptors(count):
    """In a child, whose share of pytest's descriptors does not count."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + count - 4, hard))


def test_ten_thousand_tensors_with_128_descriptors(directory):
    def scenario():
        limit_descriptors(128)
        with tw.open(directory) as store:
            arrays = [store.put(str(number), np.full(3, number)).numpy() for number in range(5000)]
            arrays += [store.full(3, number).numpy() for number in range(5000, 10_000)]
            assert [array[0] for array in arrays] == list(range(10_000))
            pooled = [store.zeros(50_000) for _ in range(200)]
            assert store.usage().used > 10_000 * mmap.PAGESIZE
            del arrays, pooled
            empty_out(store)
        assert not storage_files(directory)

    in_child(scenario)


def test_running_out_of_descriptors_says_so_and_loses_nothing(directory):
    def scenario():
        with tw.open(directory) as store:
            x = store.put("x", np.ones(3))
            store.put("y", np.ones(3))
            limit_descriptors(20)
            taken = []
            with suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            for call in (
                lambda: store.put("x", 2),
                lambda: store.zeros(MiB),
                lambda: x.fill_(2),
                lambda: store["y"],
                lambda: store.read("x"),
            ):
                with pytest.raises(tw.OutOfMemory, match="ulimit -n"):
                    call()
            for descriptor in taken:
                os.close(descriptor)
            assert store.read("x").tolist() == [1, 1, 1]

    in_child(scenario)


def test_the_kernels_mapping_limit_gives_a_clear_error(directory):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 300_000:
        pytest.skip(f"vm.max_map_count is {limit}, too many mappings to make in a test")

    def scenario():
        with tw.open(directory) as store:
            store.put("x", np.ones(3))
            store.zeros(MiB, name="large")
            spare = limit - len(Path("/proc/self/maps").read_text().splitlines()) - 300
            taken = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(spare)]
            held = []
            with pytest.raises(tw.OutOfMemory, match="vm.max_map_count"):  # noqa: PT012
                for number in range(1000):
                    held.append(store.full(3, number).numpy())
            with pytest.raises(tw.OutOfMemory, match="vm.max_map_count"):
                held += [store["large"].__dlpack__() for _ in range(3)]
            with pytest.raises(tw.OutOfMemory, match="vm.max_map_count"):
                store.zeros(MiB, name="new")
            assert all(array[0] == number for number, array in enumerate(held[:100]))
            assert "new" not in store
            store.delete("large")
            del held, taken
            assert store.read("x").tolist() == [1, 1, 1]

    in_child(scenario)


def test_a_limit_on_address_space_gives_a_clear_error(directory):
    def scenario():
        with tw.open(directory, capacity="8GiB") as store:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
            resource.setrlimit(resource.RLIMIT_AS, (mapped + GiB // 2,) * 2)
            with pytest.raises(tw.OutOfMemory, match="ulimit -v"):
                store.empty(GiB, dtype="uint8", name="x")
            assert store.usage().used == 0

    in_child(scenario)


def test_a_limit_on_file_size_gives_a_clear_error(directory):
    def scenario():
        with tw.open(directory) as store:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MiB,) * 2)
            with pytest.raises(tw.OutOfMemory, match="ulimit -f"):
                store.empty(20 * MiB, dtype="uint8", name="x")
            assert store.usage().used == 0

    in_child(scenario)


def test_closing_gives_back_every_descriptor_mapping_and_page(directory):
    def scenario():
        gc.collect()  # inherited garbage may have descriptors too
        before = descriptors()
        for _ in range(3):
            with tw.open(directory, disk_dir=directory.parent / "disk") as store:
                store.put("x", np.ones(MiB)).append_(np.ones(5)).numpy(copy=True)
                store.put("x", np.ones(MiB), device="disk")
                store.put_group("g", {"a": np.ones(3)})["a"].numpy()
                store.delete("x")
                store.delete_group("g")
        eventually(lambda: descriptors() == before)
        assert not held_files(directory.parent)
        assert not storage_files(directory)
        with insides_of(directory) as insides:
            assert check(insides).reclaimed_bytes == 0

    in_child(scenario)
