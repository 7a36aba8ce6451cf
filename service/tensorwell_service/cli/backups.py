"""`backup` and `restore`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

import tensorwell as tw
from tensorwell_core.formats.paths import check_path
from tensorwell_core.sizes import format_size
from tensorwell_service.backup import backing_up, restoring
from tensorwell_service.backup import folder as folders
from tensorwell_service.backup.manifest import Manifest
from tensorwell_service.backup.whole_store import WholeStore
from tensorwell_service.cli import output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.output import AsJson, counted, printable, tell
from tensorwell_service.cli.target import Target, on_target

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The folder of the backups.")]

_NAMES_TOLD = 20


@on_target
def backup(
    target: Target,
    folder: Folder,
    skip_disk: Annotated[
        bool, typer.Option("--skip-disk", help="Leave out the disk device's names.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """The store may be in use meanwhile. The previous backup is removed only once this one is whole
    and on the disk. If a name cannot be read, the rest is saved and the status is 1.
    """
    path = _path(folder)
    with _whole_store(target, create=False) as whole:
        made, manifest, kept = backing_up.back_up(whole, path, skip_disk=skip_disk)
    _tell_left_out(manifest)
    for other, reason in kept.items():
        tell(f"{other} {reason}, so it is kept")
    names, nbytes = len(manifest.names), manifest.nbytes
    if as_json:
        summary = {"backup": str(made), "names": names, "nbytes": nbytes}
        output.print_json(summary | {"left_out": manifest.left_out})
    else:
        print(f"{printable(str(made))}: {counted(names, 'name')}, {format_size(nbytes)}")
    if manifest.left_out:
        raise typer.Exit(1)


@on_target
def restore(
    target: Target,
    folder: Folder,
    if_empty: Annotated[
        bool,
        typer.Option(
            "--if-empty",
            help="Succeed, doing nothing, if the store has names or DIR has no backup.",
        ),
    ] = False,
    capacity: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", envvar="TENSORWELL_CAPACITY", help="Of a store that it creates."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """It takes the newest backup, checks all of it, and refuses a store that has names in memory.
    It creates a store that does not exist.
    """
    path = _path(folder)
    if not (if_empty or _newest(path)):
        raise tw.NotFound(f"there is no backup in {path}")
    if capacity and not (target.url or target.has_store):
        tw.open(target.path, capacity=capacity, disk_dir=target.disk_dir).close()
    restored = None
    with _whole_store(target, create=True) as whole:
        if restoring.is_in_use(whole):
            if not if_empty:
                raise tw.Conflict("the store has names, so it is left as it is")
            tell("the store has names, so it is left as it is")
        elif newest := _newest(path):
            with folders.locked(newest.parent, to_write=False):
                restored = restoring.restore(whole, newest)
        else:
            tell(f"there is no backup in {path} yet")
    if restored:
        _tell_left_out(restored.manifest)
    if restored and (tokens := restored.manifest.tokens):
        tell(f"the backup's {counted(len(tokens), 'token')} can be used, unless revoked here")
    if restored and restored.kept:
        tell(f"the store had taken {counted(restored.kept, 'name')} meanwhile, and keeps its own")
    if as_json:
        source, names = (str(restored.backup), restored.names) if restored else (None, 0)
        output.print_json({"backup": source, "names": names})
    elif restored:
        made = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(restored.manifest.created))
        source = printable(str(restored.backup))
        print(f"restored {counted(restored.names, 'name')} from {source}, made at {made}")


def _tell_left_out(manifest: Manifest) -> None:
    for name, reason in islice(manifest.left_out.items(), _NAMES_TOLD):
        tell(f"the backup lacks {name!r}: {reason}")
    if (more := len(manifest.left_out) - _NAMES_TOLD) > 0:
        tell(f"and {counted(more, 'other name')}, which its manifest.json lists")


def _path(folder: str) -> Path:
    if not folder.strip():
        raise Misuse("DIR is empty")
    return check_path(folder)


def _newest(path: Path) -> Path | None:
    """The path may also be that of one backup. Only a folder that never had one gives None."""
    if folders.is_backup(path):
        return path
    if not path.exists():
        return None
    if whole := folders.whole_backups(path):
        return whole[-1]
    if partial := folders.partial_backups(path):
        raise tw.InvalidArgument(
            f"the only backup in {path} was cut short: to start without it, remove {partial[0]}"
        )
    return None


@contextmanager
def _whole_store(target: Target, *, create: bool) -> Iterator[WholeStore]:
    with target.open(create=create) as store, target.tokens() as tokens:
        tokens.hashes()  # any token but the owner's is refused here, before anything changes
        yield WholeStore(store, tokens, _is_node(target))


def _is_node(target: Target) -> bool:
    if target.url:
        with target.service() as service, suppress(tw.NotFound):
            return bool(service.json("GET", "/v1/nodes"))
    return target.hides_a_cluster()
