"""A backup's safetensors files, and their checksums."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import safetensors, writeback
from tensorwell_core.formats.contents import NO_NOTES, Notes
from tensorwell_core.formats.progress import Advance
from tensorwell_core.formats.reading import CHUNK_BYTES
from tensorwell_core.kernels import copying
from tensorwell_core.limits import MiB
from tensorwell_core.stream import Stream
from tensorwell_service.backup.manifest import File

# Tensors below this share files: each file costs a sync.
_OWN_FILE_BYTES = MiB
_SHARED_BYTES = 16 * MiB
# With the longest keys, a header of so many entries is still within the format's limit.
_MEMBERS_IN_A_FILE = 50_000


class Writer:
    def __init__(self, folder: Path, advance: Advance | None) -> None:
        self.files: dict[str, File] = {}
        self._folder = folder
        self._advance = advance
        self._count = 0
        self._shared_name = ""
        self._shared: dict[str, Stream] = {}
        self._shared_bytes = 0

    def add_tensor(self, key: str, stream: Stream, notes: Notes) -> str:
        """Returns the name of the file that will have it by `finish`."""
        nbytes = stream.layout.nbytes
        if nbytes >= _OWN_FILE_BYTES:
            return self._write(self._new_name(key), {key: stream}, notes)
        if self._shared_bytes + nbytes > _SHARED_BYTES or len(self._shared) == _MEMBERS_IN_A_FILE:
            self.finish()
        if not self._shared:
            self._shared_name = self._new_name("tensors")
        stream.pour(memory := np.empty(nbytes, np.uint8))
        self._shared[key] = Stream(stream.layout, partial(copying.chunks, memory))
        self._shared_bytes += nbytes
        return self._shared_name

    def add_members(self, name: str, members: Mapping[str, Stream], notes: Notes) -> list[str]:
        """Tied members stay in one file."""
        parts: list[dict[str, Stream]] = [{}]
        homes: dict[Stream, dict[str, Stream]] = {}
        for key, member in members.items():
            if member not in homes and len(parts[-1]) >= _MEMBERS_IN_A_FILE:
                parts.append({})
            homes.setdefault(member, parts[-1])[key] = member
        return [self._write(self._new_name(name), part, notes) for part in parts]

    def finish(self) -> None:
        if self._shared:
            self._write(self._shared_name, self._shared, NO_NOTES)
            self._shared, self._shared_bytes = {}, 0

    def _new_name(self, label: str) -> str:
        self._count += 1
        readable = re.sub(r"[^\w.-]", "_", label[:60], flags=re.ASCII)
        return f"{self._count:06}-{readable}.safetensors"

    def _write(self, name: str, members: Mapping[str, Stream], notes: Notes) -> str:
        nbytes, chunks = safetensors.write(members, notes)
        checksum = xxh3_64()
        with writeback.create(self._folder / name) as file, ExitStack() as on_failure:
            on_failure.callback(os.unlink, file.name)  # a table is tried again, in another file
            for chunk in chunks:
                for start in range(0, len(chunk), CHUNK_BYTES):
                    # A copy, since a writable mapping takes no lock and may change meanwhile.
                    piece = bytes(chunk[start : start + CHUNK_BYTES])
                    checksum.update(piece)
                    file.write(piece)
                if self._advance:
                    self._advance(len(chunk))
            on_failure.pop_all()
        self.files[name] = File(nbytes, checksum.hexdigest())
        return name


def verify(folder: Path, files: Mapping[str, File], advance: Advance | None) -> None:
    for name, expected in files.items():
        if not (folder / name).is_file():
            raise InvalidArgument(f"{folder} is damaged: {name} is missing")
        nbytes, checksum = 0, xxh3_64()
        with (folder / name).open("rb") as file:
            while piece := file.read(CHUNK_BYTES):
                nbytes += len(piece)
                checksum.update(piece)
                if advance:
                    advance(len(piece))
        if File(nbytes, checksum.hexdigest()) != expected:
            raise InvalidArgument(f"{folder} is damaged: {name} has changed since it was written")
