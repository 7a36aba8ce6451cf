"""A store's directory: where it is, who may open it, and the small files in it."""

import os
import stat
from contextlib import suppress
from typing import TypeAlias

from tensorwell_core.errors import InvalidArgument, Unauthorized

StrPath: TypeAlias = str | os.PathLike[str]


def locate(path: StrPath | None = None) -> str:
    chosen = path or os.environ.get("TENSORWELL_DIR") or _private_default()
    return os.path.realpath(os.path.expanduser(chosen))


def read_note(directory: StrPath, name: str) -> str | None:
    """The store's `id` or `token`, if there is one and this process may read it."""
    try:
        with open(os.path.join(directory, name), encoding="utf-8") as file:
            return file.read().strip()
    except OSError:
        return None


def _private_default() -> str:
    if os.name != "posix":
        return os.devnull  # no store can be here, and an HTTP client needs none
    path = f"/dev/shm/tensorwell-{os.getuid()}"
    with suppress(FileNotFoundError):
        status = os.lstat(path)
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise Unauthorized(f"{path} is not your own directory; remove it or set TENSORWELL_DIR")
    return path


class Directory:
    """Files made here belong to the directory's owner, and to its group if that may write."""

    def __init__(self, path: str) -> None:
        try:
            os.makedirs(path, mode=0o700, exist_ok=True)
        except OSError as error:
            raise InvalidArgument(f"cannot use {path} as a directory: {error.strerror}") from error
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise Unauthorized(f"this user may not write to {path}")
        status = os.stat(path)
        self.path = path
        self._for_group = bool(status.st_mode & stat.S_IWGRP) and not status.st_mode & stat.S_ISVTX
        self._owner = status.st_uid if os.geteuid() == 0 and status.st_uid else -1
        self._group = status.st_gid

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def share(self, file: int | str, mode: int = 0o600) -> None:
        """Give a new file the directory's rights, whatever our user and umask."""
        if self._owner >= 0 or self._for_group:
            with suppress(PermissionError):  # we are not in the group ourselves
                os.chown(file, self._owner, self._group)
        if self._for_group:
            os.chmod(file, mode | mode >> 3)

    def make_folder(self, name: str) -> str:
        with suppress(FileExistsError):
            os.mkdir(self / name, 0o700)
            self.share(self / name, 0o700)
        return self / name

    def make_file(self, name: str, contents: bytes = b"", *, replace: bool = False) -> str:
        """Create a file whole. Unless it is to `replace` one, the first process to do so wins."""
        if replace or not os.path.exists(self / name):
            draft = self / f".{name}.{os.urandom(8).hex()}"
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with open(fd, "wb") as file:
                    self.share(fd)
                    file.write(contents)
                with suppress(FileExistsError):
                    (os.replace if replace else os.link)(draft, self / name)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
        return self / name

    def keep_note(self, name: str, text: str) -> str:
        """The note of that name, which becomes `text` if there was none."""
        with open(self.make_file(name, text.encode()), encoding="utf-8") as file:
            return file.read().strip()
