import os
import shutil

import pytest

from tensorwell_core.limits import GiB, MiB
from tensorwell_core.memory import host
from tensorwell_service.cli import doctor

V1_UNLIMITED = 9223372036854771712


class Machine:
    """A /proc and a cgroup tree made of plain files: 64 GiB, of which 40 are available."""

    def __init__(self, root):
        self.proc = root / "proc"
        self.top = root / "c groups"
        (self.proc / "self").mkdir(parents=True)
        (self.proc / "self/mountinfo").write_text("")
        self.set_available(40 * GiB)

    def set_available(self, nbytes):
        text = f"MemTotal: {64 * MiB} kB\nMemFree: 1 kB\nMemAvailable:   {nbytes // 1024} kB\n"
        (self.proc / "meminfo").write_text(f"{text}SReclaimable: {MiB} kB\n")

    def join(self, version, path, mount_root="/"):
        point = str(self.top).replace(" ", r"\040")
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        member = f"0::{path}\n" if version == 2 else f"5:cpu:/\n4:memory:{path}\n0::/\n"
        (self.proc / "self/cgroup").write_text(member)
        (self.proc / "self/mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 22 0:26 {mount_root} {point} rw,nosuid shared:4 - {kind}\n"
        )

    def cgroup(self, version, path, limit, used=0, cache=0, shmem=0, inherited=V1_UNLIMITED):
        lists = f"inactive_file {cache // 4}", f"active_file {cache * 3 // 4}", f"shmem {shmem}"
        if version == 2:
            files = {"max": limit or "max", "high": "max", "current": used}
            stat = [f"file {cache + shmem}", *lists]
        else:
            files = {"limit_in_bytes": limit or V1_UNLIMITED, "usage_in_bytes": used}
            stat = ["active_file 0", f"hierarchical_memory_limit {inherited}"]
            stat += [f"total_{line}" for line in lists]
        (self.top / path).mkdir(parents=True, exist_ok=True)
        for name, value in (files | {"stat": "\n".join(stat)}).items():
            (self.top / path / f"memory.{name}").write_text(f"{value}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(host, "_PROC", str(machine.proc))
    return machine


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


def test_without_cgroups_physical_memory_decides(machine):
    room = host.memory_room()
    assert (room.total, room.free) == (64 * GiB, 39 * GiB)
    assert "machine" in room.remedy


def test_an_unlimited_cgroup_changes_nothing(machine, version):
    machine.join(version, "/app")
    machine.cgroup(version, "app", None, used=50 * GiB)
    assert host.memory_room()[:2] == (64 * GiB, 39 * GiB)


def test_file_cache_is_free_and_shared_memory_is_not(machine, version):
    machine.join(version, "/app")
    machine.cgroup(version, "app", 512 * MiB, used=500 * MiB, cache=200 * MiB, shmem=250 * MiB)
    room = host.memory_room()
    assert (room.total, room.free) == (512 * MiB, (512 - 300 - 32) * MiB)
    assert "memory limit" in room.remedy


def test_v2_counts_the_kernels_caches_as_free(machine):
    machine.join(2, "/app")
    machine.cgroup(2, "app", 300 * MiB, used=250 * MiB)
    with (machine.top / "app/memory.stat").open("a") as stat:
        stat.write(f"slab_reclaimable {200 * MiB}\nslab_unreclaimable {10 * MiB}\n")
    assert host.memory_room().free == (300 - 50 - 32) * MiB


@pytest.mark.parametrize(("tmpfs_files", "cached"), [(0, 199), (100 * 1024, 99), (1 << 20, 0)])
def test_v1_counts_kernel_memory_as_free_unless_it_is_in_use(
    machine, monkeypatch, tmpfs_files, cached
):
    machine.join(1, "/app")
    machine.cgroup(1, "app", 300 * MiB, used=232 * MiB)
    (machine.top / "app/memory.kmem.usage_in_bytes").write_text(f"{200 * MiB}\n")
    with (machine.proc / "self/mountinfo").open("a") as mounts:
        mounts.write("31 22 0:27 / /dev/shm rw - tmpfs shm rw\n")
    stats = os.statvfs_result((4096, 4096, 1, 1, 1, tmpfs_files + 5, 5, 5, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: stats)
    assert host.memory_room().free == (300 - 232 + cached - 32) * MiB


@pytest.mark.parametrize(
    ("version", "path", "limit", "warned"),
    [(2, ".", None, True), (2, ".", GiB, False), (2, "app", None, False), (1, ".", None, False)],
    ids=["v2 container", "with its own limit", "v2 host", "v1 container"],
)
def test_doctor_warns_where_a_parents_limit_would_be_hidden(machine, version, path, limit, warned):
    machine.join(version, f"/{path}")
    machine.cgroup(version, path, limit)
    finding = doctor._memory(None)
    assert (finding.status == "warning") == warned == ("--capacity" in (finding.remedy or ""))


def test_an_ancestor_that_siblings_have_filled_is_tightest(machine, version):
    machine.join(version, "/pod/app")
    machine.cgroup(version, "pod", 600 * MiB, used=500 * MiB)
    machine.cgroup(version, "pod/app", 400 * MiB, used=10 * MiB)
    assert host.memory_room()[:2] == (400 * MiB, 68 * MiB)


@pytest.mark.parametrize("path", ["/", "/docker/abc"], ids=["namespace", "no namespace"])
def test_in_a_container(machine, version, path):
    machine.join(version, path, mount_root=path)
    machine.cgroup(version, ".", 256 * MiB, used=24 * MiB)
    assert host.memory_room()[:2] == (256 * MiB, 200 * MiB)


@pytest.mark.parametrize(("path", "mount_root"), [("/ours", "/theirs"), ("/../ours", "/")])
def test_the_limit_of_another_cgroup_is_ignored(machine, version, path, mount_root):
    machine.join(version, path, mount_root)
    machine.cgroup(version, ".", 256 * MiB)
    assert host.memory_room().total == 64 * GiB


def test_v1_reports_an_ancestor_outside_the_container(machine):
    machine.join(1, "/pod/app", mount_root="/pod/app")
    machine.cgroup(1, ".", None, inherited=256 * MiB)
    assert host.memory_room().total == 256 * MiB


def test_v2_throttling_counts_as_a_limit(machine):
    machine.join(2, "/app")
    machine.cgroup(2, "app", GiB)
    (machine.top / "app/memory.high").write_text(f"{256 * MiB}\n")
    assert host.memory_room().total == 256 * MiB


def test_changes_are_seen_on_the_next_call(machine, version):
    machine.join(version, "/app")
    machine.cgroup(version, "app", None)
    assert host.memory_room().total == 64 * GiB
    machine.cgroup(version, "app", 256 * MiB, used=250 * MiB)
    assert host.memory_room()[:2] == (256 * MiB, 0)
    shutil.rmtree(machine.top)
    assert host.memory_room().total == 64 * GiB


def test_a_full_machine_is_tighter_than_a_roomy_cgroup(machine, version):
    machine.join(version, "/app")
    machine.cgroup(version, "app", 8 * GiB)
    machine.set_available(2 * GiB)
    room = host.memory_room()
    assert (room.total, room.free) == (8 * GiB, GiB)
    assert "machine" in room.remedy


def pretend_filesystem(monkeypatch, nbytes):
    blocks = nbytes // 4096
    stats = os.statvfs_result((4096, 4096, blocks, blocks, blocks, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: stats)


@pytest.mark.parametrize(
    ("filesystem", "limit", "capacity"),
    [
        (64 * MiB, None, 52 * MiB),
        (4 * MiB, None, 0),
        (32 * GiB, 256 * MiB, 187 * MiB),
        (0, None, 48 * GiB - 5 * MiB),
    ],
    ids=["docker's default", "tiny", "cgroup", "tmpfs without a size"],
)
def test_default_capacity(machine, tmp_path, monkeypatch, filesystem, limit, capacity):
    machine.join(2, "/")
    machine.cgroup(2, ".", limit)
    pretend_filesystem(monkeypatch, filesystem)
    assert host.default_capacity(tmp_path) == capacity


def test_the_real_machine():
    memory, shared = host.memory_room(), host.filesystem_room("/dev/shm")
    assert 0 < memory.free < memory.total <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert shared.total == shutil.disk_usage("/dev/shm").total
    assert "--shm-size" in shared.remedy
    assert 0 < host.default_capacity("/dev/shm") < min(memory.total, shared.total)
