"""A store's directory: where it is, which format it has, and the small files in it."""

import errno
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tensorwell_core.errors import InvalidArgument, TensorwellError, Unauthorized, Unavailable
from tensorwell_core.store import permissions
from tensorwell_core.store.permissions import Ownership

StrPath: TypeAlias = str | os.PathLike[str]

_MAX_NOTE_LENGTH = 1 << 16


def locate(path: StrPath | None = None) -> str:
    chosen = path or os.environ.get("TENSORWELL_DIR") or _private_default()
    return str(Path(os.path.expanduser(chosen)).absolute())


def read_note(directory: StrPath, name: str) -> str | None:
    """The store's `id` or `token`, if there is one and this process may read it."""
    path = os.path.join(directory, name)
    with suppress(OSError):
        if os.path.isfile(path):  # opening a pipe would wait for ever
            return _read(path)
    return None


def removed() -> Unavailable:
    return Unavailable("the store's directory was removed: open it again to start a new store")


def _read(path: str) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_NOTE_LENGTH).strip()


def _private_default() -> str:
    if os.name != "posix":
        return os.devnull  # no store can be here, and an HTTP client needs none
    path = f"/dev/shm/tensorwell-{os.geteuid()}"
    with suppress(FileNotFoundError):
        status = os.lstat(path)
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise Unauthorized(f"{path} is not your own directory; remove it or set TENSORWELL_DIR")
    return path


class Format(NamedTuple):
    """A kind of directory. Its marker file is the first to be made, and the first to be read."""

    kind: str
    marker: str
    version: int

    def __str__(self) -> str:
        return f"Tensorwell {self.kind}, format {self.version}"

    def check(self, directory: str) -> int:
        """Refuse a newer format, and return the one that the directory has."""
        path = f"{directory}/{self.marker}"
        if not os.path.lexists(path):
            return self.version
        if not os.access(path, os.R_OK, effective_ids=True):
            raise _not_ours(directory)
        text = read_note(directory, self.marker) or ""
        found = re.match(rf"Tensorwell {self.kind}, format (\d{{1,9}})\b", text)
        if not found:
            raise InvalidArgument(
                f"{directory} is not a {self.kind}: its {self.marker!r} is not Tensorwell's"
            )
        if not 1 <= int(found[1]) <= self.version:
            raise TensorwellError(
                f"the {self.kind} in {directory} has format {found[1]}, and this Tensorwell reads "
                f"format {self.version}: upgrade it, or use another directory"
            )
        return int(found[1])

    def mark(self, directory: "Directory") -> None:
        """From now on, an older Tensorwell refuses the directory."""
        if self.check(directory.path) < self.version:
            directory.make_file(self.marker, f"{self}\n".encode(), replace=True)

    def inspect(self, path: str, group: int | None) -> None:
        """Refuse what is planted or of another format, and touch nothing."""
        if "\0" in path:
            raise InvalidArgument(f"{path!r} is not a path")
        permissions.check_path(path, group)
        permissions.check_entry(f"{path}/{self.marker}", group)
        self.check(path)


class Directory(NamedTuple):
    path: str
    ownership: Ownership

    @staticmethod
    def prepare(
        path: str, form: Format, group: int | None, ownership: Ownership | None = None
    ) -> "Directory":
        """Check a directory that the user named, and create it if need be."""
        form.inspect(path, group)
        is_new = not os.path.exists(path)
        try:
            os.makedirs(path, mode=0o700, exist_ok=True)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise InvalidArgument(f"cannot use {path} as a directory: {error.strerror}") from error
        form.inspect(path, group)  # someone else may have come first
        path = os.path.realpath(path)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
            raise _not_ours(path)
        directory = Directory(path, ownership or Ownership(f"{path}/{form.marker}"))
        if is_new:
            directory.ownership.give(path)
        directory.make_file(form.marker, f"{form}\n".encode())
        form.check(path)
        return directory

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def make_folder(self, name: str) -> "Directory":
        with suppress(FileExistsError):
            os.mkdir(self / name, 0o700)
        permissions.check_entry(self / name, self.ownership.group)
        if os.stat(self / name).st_uid == os.geteuid():  # its maker may have been killed
            self.ownership.give(self / name)
        return Directory(self / name, self.ownership)

    def make_file(self, name: str, contents: bytes = b"", *, replace: bool = False) -> str:
        """Create a file whole. Unless it is to `replace` one, the first process to do so wins."""
        permissions.check_entry(self / name, self.ownership.group)
        if replace or not os.path.exists(self / name):
            draft = self / f".{name}.{os.urandom(8).hex()}"
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with open(fd, "wb") as file:
                    self.ownership.give(fd)
                    file.write(contents)
                    file.flush()
                    os.fsync(fd)
                with suppress(FileExistsError):
                    (os.replace if replace else os.link)(draft, self / name)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
            permissions.check_entry(self / name, self.ownership.group)
        return self / name

    def keep_note(self, name: str, text: str) -> str:
        """The note of that name, which becomes `text` if there was none."""
        return _read(self.make_file(name, text.encode()))


def _not_ours(path: str) -> Unauthorized:
    return Unauthorized(
        f"this user may not write to {path}: run as its owner, or have them open it to a group "
        "of yours (--group)"
    )
