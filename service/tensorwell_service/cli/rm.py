"""`rm` and `mv`."""

from contextlib import suppress
from typing import Annotated

import typer

import tensorwell as tw
from tensorwell_core.names import ancestors, check_name
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.entries import IfVersion, Name
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target


@on_target
def rm(
    target: Target,
    names: Annotated[list[str], typer.Argument(metavar="NAME", help="Tensors or groups.")],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", help="Also everything under NAME/.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore missing names.")] = False,
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """A name that cannot be deleted does not stop the others. Processes that hold a tensor keep it,
    and its memory comes back when they let go.
    """
    if if_version is not None and (recursive or len(names) > 1):
        raise Misuse("--if-version is for one name")
    removed: list[str] = []
    failed = False
    with target.open(*(f"{name}/" if recursive else name for name in names)) as store:
        for name in names:
            try:
                if recursive:
                    doomed = _names_in_tree(store, name) if as_json else []
                    _remove_tree(store, name)
                    removed += doomed
                else:
                    _remove(store, name, if_version)
                    removed.append(name)
            except (tw.NotFound, tw.Conflict, tw.InvalidArgument) as error:
                if not (force and isinstance(error, tw.NotFound)):
                    output.tell(error)
                    failed = True
    if as_json:
        output.print_json({"removed": removed})
    if failed:
        raise typer.Exit(1)


@on_target
def mv(
    target: Target,
    name: Name,
    new_name: Annotated[str, typer.Argument(metavar="NEW", help="A name that is free.")],
) -> None:
    """Nothing is copied, and no process finds both names or neither."""
    with target.open(name, new_name) as store:
        store.rename(name, new_name)


def _remove(store: tw.Store, name: str, if_version: int | None = None) -> None:
    with suppress(tw.NotFound):
        return store.delete(name, if_version=if_version)
    with suppress(tw.NotFound):
        return store.delete_group(name, if_version=if_version)
    raise entries.missing(name)


def _remove_tree(store: tw.Store, top: str) -> None:
    """As with a directory, `a` covers `a/b` and not `ab`. A tensor `a` is not under `a/`."""
    root = check_name(top.removesuffix("/"))
    count = 0
    with suppress(tw.NotFound):
        (_remove if top == root else tw.Store.delete_group)(store, root)
        count = 1
    with output.working(top):
        count += store.delete_prefix(f"{root}/")
    if not count:
        raise tw.NotFound(f"no tensor or group is at or under {top!r}")


def _names_in_tree(store: tw.Store, top: str) -> list[str]:
    root = check_name(top.removesuffix("/"))

    def within(found: list[tw.TensorInfo] | list[tw.TableInfo]) -> list[str]:
        names = (str(entry.name) for entry in found)
        return [name for name in names if name == root or name.startswith(f"{root}/")]

    groups = set(within(store.list_groups(root)))
    tensors = [name for name in within(store.list(top)) if groups.isdisjoint(ancestors(name))]
    return [*sorted(groups), *within(store.list_tables(top)), *tensors]
