"""Which processes have a file open or locked, as far as /proc shows them to this one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# proc_pid_fdinfo(5). A shared flock is a pin, which makes nobody wait.
_BLOCKING_LOCK = re.compile(r"^lock:.*(OFDLCK|FLOCK +ADVISORY +WRITE)", re.MULTILINE)
# proc_pid_maps(5). No field before the path has a slash.
_MAPPED_FILE = re.compile(r"/.*")


class Process(NamedTuple):
    pid: int
    command: str
    is_stopped: bool

    def __str__(self) -> str:
        return f"process {self.pid} ({self.command}{', stopped' if self.is_stopped else ''})"


def of_locks(fd: int) -> list[Process]:
    """Those with a lock through any other descriptor than this one. Stopped ones come first."""

    def has_lock(pid: str, descriptor: str) -> bool:
        details = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text()
        is_ours = (int(pid), int(descriptor)) == (os.getpid(), fd)
        return not is_ours and bool(_BLOCKING_LOCK.search(details))

    return of_path(os.readlink(f"/proc/self/fd/{fd}"), has_lock)


def of_path(path: str, wanted: Callable[[str, str], bool] = lambda *_: True) -> list[Process]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # it has ended, or is another user's
            opened = (fd for fd in os.listdir(f"/proc/{pid}/fd") if _leads_to(pid, fd, path))
            if any(wanted(pid, fd) for fd in opened):
                found.append(_process(pid))
    return sorted(found, key=lambda process: not process.is_stopped)


def files_in_use() -> Iterator[tuple[Process, set[str]]]:
    """Each process with the files that it has open or mapped, by their paths as it sees them."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # it has ended, or is another user's
            paths = set()
            # Descriptors come first, since a pin moves from one to a mapping and never back.
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
            mappings = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
            yield _process(pid), paths.union(_MAPPED_FILE.findall(mappings))


def _process(pid: str) -> Process:
    status = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    command, _, rest = status.rpartition(") ")
    return Process(int(pid), command.partition("(")[2], rest[0] in "Tt")


def _leads_to(pid: str, descriptor: str, path: str) -> bool:
    link = f"/proc/{pid}/fd/{descriptor}"
    with suppress(OSError):
        # The name comes first, since a `stat` of someone's file on a dead mount would hang.
        return os.readlink(link).endswith(os.path.basename(path)) and os.path.samefile(link, path)
    return False
