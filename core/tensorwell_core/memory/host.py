"""What the host allows: the size of a filesystem, physical memory and cgroup limits.

A full tmpfs refuses a reservation, but a cgroup or a machine that runs out calls the OOM killer,
so the allocator asks here first. Files are found once and read anew on every call, since limits
change while a process runs.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorwell_core.limits import MAX_INT64, GiB, KiB, MiB
from tensorwell_core.memory import descriptors

_PROC = "/proc"
_INDEX_BYTES = 5 * MiB
# What the kernel cannot drop: a tmpfs file's inode and dentry, and page tables, which take 1/512
# of what each process maps.
_TMPFS_FILE_BYTES = KiB
_MEMORY_PER_PAGE_TABLE_BYTE = 32

_RAISE_TMPFS = "the size of the tmpfs (--shm-size in Docker)"
_RAISE_DISK = "the free space on the store's filesystem"
_RAISE_INODES = "the number of inodes of the filesystem (nr_inodes on a tmpfs)"
_RAISE_CGROUP = "the container's memory limit (--memory in Docker, MemoryMax in systemd)"
_RAISE_PHYSICAL = "the machine's free memory"


class Room(NamedTuple):
    """Sizes in bytes. `remedy` completes the sentence "To get more, raise ..."."""

    total: int
    free: int
    remedy: str


def filesystem_room(directory: str | os.PathLike[str]) -> Room:
    stats = os.statvfs(directory)
    remedy = _RAISE_TMPFS if is_tmpfs(os.fspath(directory)) else _RAISE_DISK
    if stats.f_files and not stats.f_favail:
        return Room(stats.f_blocks * stats.f_frsize or MAX_INT64, 0, _RAISE_INODES)
    if not stats.f_blocks:  # ramfs, or a tmpfs mounted with size=0: only memory bounds it
        return Room(MAX_INT64, MAX_INT64, remedy)
    return Room(stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize, remedy)


def memory_room() -> Room:
    """The lowest limit, and the least that any limit leaves once its safety margin is kept."""
    meminfo = _read(f"{_PROC}/meminfo")
    physical = total = _field(meminfo, b"MemTotal:") * KiB
    free = _field(meminfo, b"MemAvailable:") * KiB - _margin(physical)
    remedy = _RAISE_PHYSICAL
    for cgroup in _cgroups(_PROC):
        try:
            limit = cgroup.limit()
            if limit >= physical:
                continue
            left = limit - cgroup.unreclaimable(meminfo) - _margin(limit)
        except FileNotFoundError:  # the process was moved, and its old cgroup removed
            continue
        total = min(total, limit)
        if left < free:
            free, remedy = left, _RAISE_CGROUP
    return Room(total, max(free, 0), remedy)


def may_hide_a_limit() -> bool:
    """Whether this is a cgroup v2 container that shows no limit, though a parent may have one."""
    cgroups = _cgroups(_PROC)
    is_nested = any(cgroup.hides_ancestors for cgroup in cgroups)
    return is_nested and all(cgroup.limit() == MAX_INT64 for cgroup in cgroups)


def default_capacity(directory: str | os.PathLike[str]) -> int:
    """Leaves a tenth of the filesystem, and a quarter of memory for the processes themselves."""
    memory = memory_room().total
    usable = min(
        filesystem_room(directory).total * 9 // 10, memory * 3 // 4, memory - _margin(memory)
    )
    return max(usable - _INDEX_BYTES, 0) // MiB * MiB


def _margin(limit: int) -> int:
    """For page tables, the process's own heap, and others that allocate at the same moment."""
    return min(max(limit // 20, 32 * MiB), GiB)


class _Cgroup(NamedTuple):
    limit_files: tuple[str, ...]
    usage_file: str
    stat_file: str
    stat_prefix: bytes
    inherited_limit: int = MAX_INT64
    kernel_usage_file: str | None = None
    """In v1, whose statistics leave the kernel's memory out."""
    hides_ancestors: bool = False

    def limit(self) -> int:
        limit = self.inherited_limit
        for path in self.limit_files:
            text = _read(path)
            if not text.startswith(b"max"):
                limit = min(limit, int(text))
        return limit

    def unreclaimable(self, meminfo: bytes) -> int:
        # Shared memory is on the anonymous lists, so these two count only what can be dropped.
        stat = _read(self.stat_file)
        active = _field(stat, self.stat_prefix + b"active_file ")
        inactive = _field(stat, self.stat_prefix + b"inactive_file ")
        used = int(_read(self.usage_file)) - active - inactive
        if self.kernel_usage_file is None:
            return max(used - _field(stat, b"slab_reclaimable "), 0)
        kernel = int(_read(self.kernel_usage_file))
        return max(used - _kernel_caches(kernel, used - kernel, meminfo), 0)


def _kernel_caches(kernel: int, user: int, meminfo: bytes) -> int:
    """How much of a v1 cgroup's kernel memory is cached inodes and dentries. v1 does not say, so
    this takes off a generous guess at the rest, and stays within the whole machine's caches.
    """
    pinned = max(user, 0) // _MEMORY_PER_PAGE_TABLE_BYTE
    for point in _tmpfs_mounts(_PROC):
        with suppress(OSError):  # unmounted since, or closed to this user
            stats = os.statvfs(point)
            pinned += (stats.f_files - stats.f_ffree) * _TMPFS_FILE_BYTES
    return min(max(kernel - pinned, 0), _field(meminfo, b"SReclaimable:") * KiB)


class _Mount(NamedTuple):
    device: str
    root: str
    point: str
    kind: str
    options: list[str]


@cache
def _cgroups(proc: str) -> tuple[_Cgroup, ...]:
    """The memory cgroup of this process and each of its ancestors that is mounted here."""
    membership = Path(proc, "self/cgroup")
    if not membership.exists():
        return ()
    found: list[_Cgroup] = []
    for line in os.fsdecode(membership.read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in _mounts(proc):
            if mount.kind == "cgroup2" and not controllers:
                found += _version_2(_lineage(mount, path))
            elif mount.kind == "cgroup" and "memory" in {*controllers.split(",")} & {
                *mount.options
            }:
                found += _version_1(_lineage(mount, path))
    return tuple(found)


def _lineage(mount: _Mount, path: str) -> list[Path]:
    """Innermost first. A container without a cgroup namespace mounts its own subtree as the top."""
    cgroup = PurePosixPath(path)
    if not cgroup.is_relative_to(mount.root):
        return []
    inner = cgroup.relative_to(mount.root)
    if ".." in inner.parts:
        return []
    return [Path(mount.point, level) for level in (inner, *inner.parents)]


def _version_2(lineage: list[Path]) -> Iterator[_Cgroup]:
    for level in lineage:
        if os.access(level / "memory.max", os.R_OK):
            # Past memory.high nothing is killed, but a process that cannot shrink all but stops.
            limits = [level / "memory.max", level / "memory.high"]
            present = tuple(str(limit) for limit in limits if limit.exists())
            cgroup = _Cgroup(present, f"{level}/memory.current", f"{level}/memory.stat", b"")
            # The machine's own root has no memory.max.
            yield cgroup._replace(hides_ancestors=level == lineage[-1])


def _version_1(lineage: list[Path]) -> Iterator[_Cgroup]:
    for level in lineage:
        limit, stat = f"{level}/memory.limit_in_bytes", f"{level}/memory.stat"
        if os.access(limit, os.R_OK) and os.access(stat, os.R_OK):
            cgroup = _Cgroup((limit,), f"{level}/memory.usage_in_bytes", stat, b"total_")
            if os.access(kernel := f"{level}/memory.kmem.usage_in_bytes", os.R_OK):
                cgroup = cgroup._replace(kernel_usage_file=kernel)
            if level == lineage[-1]:
                # Only this field tells of ancestors that a container cannot see.
                inherited = _field(_read(stat), b"hierarchical_memory_limit ")
                if 0 < inherited < cgroup.limit():
                    cgroup = cgroup._replace(inherited_limit=inherited)
            yield cgroup


@lru_cache(maxsize=64)
def is_tmpfs(directory: str) -> bool:
    number = os.stat(directory).st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    return any(mount.device == device and mount.kind == "tmpfs" for mount in _mounts(_PROC))


@cache
def _tmpfs_mounts(proc: str) -> tuple[str, ...]:
    """One mount point of each."""
    return tuple({m.device: m.point for m in _mounts(proc) if m.kind == "tmpfs"}.values())


def _mounts(proc: str) -> Iterator[_Mount]:
    """The lines of mountinfo, as proc(5) describes them."""
    for line in Path(proc, "self/mountinfo").read_bytes().splitlines():
        mount, _, filesystem = os.fsdecode(line).partition(" - ")
        _, _, device, root, point, *_ = mount.split(" ")
        kind, *_, options = filesystem.split(" ")
        yield _Mount(device, _unescape(root), _unescape(point), kind, options.split(","))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: str) -> bytes:
    """A small kernel file, in one read."""
    try:
        with FileIO(path) as file:
            return file.read(16 * KiB)
    except OSError as error:
        descriptors.check_exhaustion(error)
        raise


def _field(text: bytes, label: bytes) -> int:
    """The number on the line that starts with `label`, or zero."""
    _, found, rest = (b"\n" + text).partition(b"\n" + label)
    return int(rest.split(maxsplit=1)[0]) if found else 0
