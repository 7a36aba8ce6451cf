"""`doctor`. It finds things out by trying them, and makes no store."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import typer

import tensorwell as tw
from tensorwell_core.limits import GiB
from tensorwell_core.memory import host, pages
from tensorwell_core.memory.region import HUGE_PAGE, Region
from tensorwell_core.sizes import format_size
from tensorwell_service.cli import output
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target

_SMALL_TMPFS = GiB
# The kernel declines now and then even where huge pages work.
_HUGE_PAGE_ATTEMPTS = 3
_SHMEM_POLICY = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


class _Access(NamedTuple):
    findings: list[Finding]
    path: str
    """The directory whose filesystem matters to this process."""
    usage: tw.Usage | None = None
    """Of the store in that directory."""


@on_target
def doctor(target: Target, as_json: AsJson = False) -> None:
    """Each shortcoming comes with its remedy. The exit status is 1 only if the store cannot be used
    at all.
    """
    findings = list(_examine(target))
    if as_json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        for check, status, detail, remedy in findings:
            colour = {"ok": "green", "warning": "yellow", "failed": "red"}[status]
            typer.echo(f"{typer.style(f'{status:9}', colour)}{check:12}{output.printable(detail)}")
            if remedy:
                typer.echo(f"{'':21}remedy: {output.printable(remedy)}")
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _examine(target: Target) -> Iterator[Finding]:
    findings, path, usage = _through_service(target) if target.url else _in_directory(target)
    yield from findings
    folder = _nearest_folder(path)
    on_tmpfs = host.is_tmpfs(folder)
    yield _tmpfs(folder, on_tmpfs, usage)
    yield _memory(usage)
    yield _huge_pages(folder, on_tmpfs)


def _in_directory(target: Target) -> _Access:
    path, usage = target.path, None
    try:
        if target.has_store:
            with target.open() as store:
                usage = store.usage()
            about = _describe(path, usage)
        elif _can_create(path):
            capacity = format_size(host.default_capacity(_nearest_folder(path)))
            about = f"none in {path} yet; a new one would hold {capacity}"
        else:
            raise tw.Unauthorized(f"this user cannot make a store in {path}")
    except (tw.TensorwellError, OSError) as error:
        remedy = "run as the directory's owner or in its group, or choose another with --dir"
        return _Access(_unusable(error, remedy), path)
    mapped = Finding("zero-copy", "ok", "this process maps the directory's tensors")
    return _Access([Finding("store", "ok", about), mapped], path, usage)


def _through_service(target: Target) -> _Access:
    def connect(shared_memory: bool) -> tw.Store:
        return tw.connect(target.url, target.token, ca=target.ca, shared_memory=shared_memory)

    try:
        with connect(shared_memory=False) as store:
            usage = store.usage()
    except tw.Unauthorized as error:
        remedy = "set TENSORWELL_TOKEN to what `tensorwell token` prints on the service's host"
        return _Access(_unusable(error, remedy), target.path)
    except tw.TensorwellError as error:
        return _Access(_unusable(error, "start the service, or correct --url"), target.path)
    served = Finding("store", "ok", _describe(str(target.url), usage))
    try:
        with connect(shared_memory=True) as store:
            path = str(store._session.address.directory)
    except tw.Unavailable as error:
        copied = Finding(
            "zero-copy",
            "warning",
            f"tensors are copied over HTTP: {str(error.__cause__ or error).partition(';')[0]}",
            "on the service's host, as its user or in its group, mount its directories; set "
            "TENSORWELL_DIR if the store's is at another path",
        )
        return _Access([served, copied], target.path)
    mapped = Finding("zero-copy", "ok", f"this process maps the service's tensors from {path}")
    return _Access([served, mapped], path, usage)


def _unusable(error: Exception, remedy: str) -> list[Finding]:
    return [
        Finding("store", "failed", str(error), remedy),
        Finding("zero-copy", "failed", "there is no store to map", "mend the store's failure"),
    ]


def _describe(place: str, usage: tw.Usage) -> str:
    return f"{place} uses {format_size(usage.used)} of {format_size(usage.capacity)}"


def _nearest_folder(path: str) -> str:
    return next(str(level) for level in (Path(path), *Path(path).parents) if os.path.isdir(level))


def _can_create(path: str) -> bool:
    nearest = next(level for level in (Path(path), *Path(path).parents) if os.path.exists(level))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _tmpfs(folder: str, on_tmpfs: bool, usage: tw.Usage | None) -> Finding:
    room = host.filesystem_room(folder)
    sizes = f"{format_size(room.total)}, with {format_size(room.free)} free"
    if not on_tmpfs:
        detail = f"{folder} is not on a tmpfs, so writes go to a disk of {sizes}"
        remedy = "keep the store under /dev/shm, or on a tmpfs of its own"
        return Finding("tmpfs", "warning", detail, remedy)
    detail = f"{folder} is on a tmpfs of {sizes}"
    remedy = f"raise {room.remedy}; on a host, `mount -o remount,size=8G` does"
    if usage and usage.free > room.free + usage.pooled:
        detail += f", less than the {format_size(usage.free)} left of the capacity"
        return Finding("tmpfs", "warning", detail, f"lower --capacity, or {remedy}")
    if room.total < _SMALL_TMPFS:
        return Finding("tmpfs", "warning", f"{detail}, which is small", remedy)
    return Finding("tmpfs", "ok", detail)


def _memory(usage: tw.Usage | None) -> Finding:
    room = host.memory_room()
    detail = f"the limit is {format_size(room.total)}, with {format_size(room.free)} available"
    if usage and usage.free > room.free + usage.pooled:
        detail += f", less than the {format_size(usage.free)} left of the capacity"
        return Finding("memory", "warning", detail, f"lower --capacity, or raise {room.remedy}")
    if host.may_hide_a_limit():
        detail += "; this container has no limit of its own, and cannot see one on a parent cgroup"
        remedy = "if a pod or a slice limits it, set --capacity to three quarters of that limit"
        return Finding("memory", "warning", detail, remedy)
    return Finding("memory", "ok", detail)


def _huge_pages(folder: str, on_tmpfs: bool) -> Finding:
    size = format_size(HUGE_PAGE)
    try:
        if any(_gets_a_huge_page(folder) for _ in range(_HUGE_PAGE_ATTEMPTS)):
            return Finding("huge pages", "ok", f"a trial got a {size} page")
    except (tw.TensorwellError, OSError) as error:
        remedy = f"make room in {folder}, and run as a user who may write there"
        return Finding("huge pages", "warning", f"a trial could not be made: {error}", remedy)
    detail = f"a trial got no {size} page, so large tensors are slower to allocate and to map"
    return Finding("huge pages", "warning", detail, _huge_page_remedy(on_tmpfs))


def _gets_a_huge_page(folder: str) -> bool:
    """Reserve as the allocator does, and ask the kernel how it mapped the result."""
    with tempfile.TemporaryFile(dir=folder) as file:
        region = Region(file.fileno(), HUGE_PAGE, shared=True)
        pages.Memory(folder).reserve(file.fileno(), region, 0, HUGE_PAGE)
        region.bytes(0, 1, writable=True)[0] = 1
        mappings = Path("/proc/self/smaps").read_bytes()
    mapped = re.search(rb"(?ms)^0*%x-.*?^ShmemPmdMapped: *(\d+)" % region.address, mappings)
    return bool(mapped and int(mapped[1]))


def _huge_page_remedy(on_tmpfs: bool) -> str:
    if not on_tmpfs:
        return "keep the store on a tmpfs"
    if not _SHMEM_POLICY.exists():
        return "use a kernel with transparent huge pages"
    if "[deny]" in _SHMEM_POLICY.read_text():
        return f"write `advise` to {_SHMEM_POLICY}"
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 1):
        return "use Linux 6.1 or later, or mount the tmpfs with huge=within_size"
    if "THP_enabled:\t0" in Path("/proc/self/status").read_text():
        return "a parent of this process turned them off with PR_SET_THP_DISABLE; start without it"
    return "free some memory, or write 1 to /proc/sys/vm/compact_memory"
