"""Who may use a directory, and whose directories we may use.

Note [Planted directories]
    Whoever owns a store can read and change all that goes into it, and in a folder that everyone
    may write, such as /dev/shm, anyone can take a name first. So there an entry must be ours,
    root's or the folder owner's, a mount point, or open to a group of ours and to nobody else.
    Elsewhere, whoever put it there had the right to.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from tensorwell_core.errors import InvalidArgument, Unauthorized, quote

_NO_GROUP = (1 << 32) - 1


def group_id(group: object) -> int:
    """The id of a Unix group that this process may give files to."""
    import grp  # only Unix has it, and an HTTP client needs none

    text = str(group).strip()
    try:
        number = int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except (KeyError, ValueError):
        number = _NO_GROUP
    if number >= _NO_GROUP:
        raise InvalidArgument(f"there is no Unix group {quote(group)}")
    if os.geteuid() and not _is_member(number):
        raise Unauthorized(f"this user is not in the group {quote(group)}")
    return number


def check_path(path: str, group: int | None) -> None:
    """Refuse a path that leads through anything planted. Naming a `group` trusts its members."""
    sharer = None
    with suppress(OSError):
        status = os.stat(path)
        sharer = status.st_uid if _is_shared_with_us(status, group) else None
    _check_steps(Path(path).absolute(), group, sharer)


def check_entry(path: str, group: int | None, sharer: int | None = None) -> None:
    """See Note [Planted directories]."""
    try:
        folder, entry = os.stat(os.path.dirname(path)), os.lstat(path)
    except OSError:
        return  # whoever uses it next says why
    if (
        folder.st_mode & stat.S_IWOTH
        and entry.st_uid not in (os.geteuid(), 0, folder.st_uid, sharer)
        and not _is_shared_with_us(entry, group)
        and not os.path.ismount(path)
    ):
        raise Unauthorized(
            f"{path} belongs to another user (uid {entry.st_uid}), in a folder where anyone could "
            "have put it: use another directory, run as that user, or have them open it to a "
            "group of yours (--group)"
        )


def _check_steps(path: Path, group: int | None, sharer: int | None) -> None:
    for step in (*reversed(path.parents), path):
        check_entry(str(step), group, sharer)
        if os.path.islink(step) and os.path.exists(step):
            _check_steps(step.parent / step.readlink(), group, sharer)


def _is_member(group: int) -> bool:
    return group == os.getegid() or group in os.getgroups()


def _is_shared_with_us(status: os.stat_result, group: int | None) -> bool:
    for_group_only = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP
    return for_group_only and (status.st_gid == group or _is_member(status.st_gid))


class Ownership:
    """The owner and group that a store's files get, whatever our own user and umask.

    They are those of its marker file. A new store takes them from its directory.
    """

    owner: int
    group: int | None

    def __init__(self, marker: str) -> None:
        self._marker = marker
        self.refresh()

    def refresh(self) -> None:
        exists = os.path.exists(self._marker)
        status = os.stat(self._marker if exists else os.path.dirname(self._marker))
        mode, is_root = status.st_mode, os.geteuid() == 0
        # A folder that is open to all says nothing of its group, unless it hands that down.
        is_meant = not mode & stat.S_IWOTH or mode & stat.S_ISGID
        is_shared = mode & stat.S_IWGRP and is_meant
        self.owner = status.st_uid if is_root and status.st_uid else -1
        self.group = status.st_gid if is_shared else None

    def give(self, file: int | str) -> None:
        """For a file or folder that we have just made."""
        if self.owner >= 0:
            os.chown(file, self.owner, -1)
        if self.group is not None:
            with suppress(PermissionError):  # we are not in the group, so it stays private
                open_to(file, self.group)


def open_to(file: int | str, group: int) -> None:
    """Let a group do what the owner may. A folder hands the group down, also to SQLite's files."""
    status = os.stat(file)
    mode = stat.S_IMODE(status.st_mode)
    wanted = mode | (mode & stat.S_IRWXU) >> 3
    if stat.S_ISDIR(status.st_mode):
        wanted |= stat.S_ISGID
    if status.st_gid != group:
        os.chown(file, -1, group)
    if mode != wanted:
        os.chmod(file, wanted)


def open_directory_to(path: str, group: int) -> None:
    """A directory that the group can write already, such as a volume or /tmp, stays as it is."""
    status = os.stat(path)
    allows = status.st_gid == group and status.st_mode & stat.S_IRWXG == stat.S_IRWXG
    if not (allows or status.st_mode & stat.S_IWOTH):
        open_to(path, group)


def open_tree_to(path: str, group: int) -> None:
    with suppress(FileNotFoundError):  # the store is live
        if not os.path.islink(path):
            open_to(path, group)
            for name in os.listdir(path) if os.path.isdir(path) else ():
                open_tree_to(f"{path}/{name}", group)
