"""The machine and the versions that figures depend on."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.processes import proc_bytes
from tensorwell_core.sizes import format_size

_OURS = ("tensorwell", "numpy", "msgspec", "httptools")
_PEERS = ("vineyard", "redis", "hiredis", "pyarrow", "torch", "safetensors", "cpprb", "faster-fifo")
_SERVERS = ("redis-server", "etcd")


def describe() -> dict[str, str]:
    processor = _find(r"model name\s*: (.*)", "/proc/cpuinfo") or platform.machine()
    huge_pages = _find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return {
        "Processor": f"{processor}, {len(os.sched_getaffinity(0))} cores",
        "Memory": format_size(proc_bytes("meminfo", "MemTotal")),
        "Kernel": f"Linux {platform.release()}, shmem_enabled {huge_pages or 'absent'}",
        "TCP congestion control": Path("/proc/sys/net/ipv4/tcp_congestion_control")
        .read_text()
        .strip(),
        "Software": ", ".join([f"Python {platform.python_version()}", *map(_package, _OURS)]),
        "Peers": ", ".join([*map(_package, _PEERS), *map(_program, _SERVERS)]),
    }


def _find(pattern: str, path: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return found[1]
    return None


def _package(name: str) -> str:
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"{name} absent"


def _program(name: str) -> str:
    if shutil.which(name) is None:
        return f"{name} absent"
    said = subprocess.run([name, "--version"], capture_output=True, text=True, check=False).stdout
    return " ".join([name, *re.findall(r"\d+\.\d+\.\d+", said)[:1]])
