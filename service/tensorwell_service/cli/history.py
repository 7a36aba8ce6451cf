"""`history`, `link` and `rollback`."""

import json
from typing import Annotated

import typer

import tensorwell as tw
from tensorwell_core.names import check_name
from tensorwell_core.sizes import format_size
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.entries import IfVersion, Keep, Name
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target


@on_target
def history(target: Target, name: Name, as_json: AsJson = False) -> None:
    """Newest first. A group keeps earlier versions once it is given --keep."""
    with target.open(check_name(name)) as store:
        kept = store.history(name)
    if as_json:
        output.print_json(
            [{"version": each.version, "nbytes": each.nbytes, "attrs": each.attrs} for each in kept]
        )
        return
    rows = [(str(each.version), format_size(each.nbytes), _attrs(each)) for each in kept]
    output.print_table(("VERSION", "SIZE", "ATTRS"), rows, right=("VERSION", "SIZE"))


@on_target
def link(
    target: Target,
    prefix: Annotated[str, typer.Argument(metavar="GROUP", help="The group to be named.")],
    name: Name,
    version: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="One of GROUP's kept versions.")
    ] = None,
    keep: Keep = None,
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """Nothing is copied, and a group that had the name is replaced atomically."""
    with target.open(check_name(prefix), check_name(name)) as store:
        group = store.get_group(prefix, version=version)
        _report(group, store.link(name, group, keep=keep, if_version=if_version), as_json)


@on_target
def rollback(
    target: Target,
    name: Name,
    version: Annotated[
        int | None, typer.Argument(min=1, help="By default, the one before the newest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """The kept version becomes the newest, under a new number. Nothing is copied."""
    with target.open(check_name(name)) as store:
        newest, *earlier = store.history(name)
        if version is None and not earlier:
            raise tw.NotFound(f"{name!r} keeps no earlier version; publish it with keep")
        group = store.get_group(name, version=version or earlier[0].version)
        _report(group, store.link(name, group, if_version=newest.version), as_json)


def _attrs(entry: tw.TensorInfo) -> str:
    return json.dumps(entry.attrs, ensure_ascii=False) if entry.attrs else ""


def _report(source: tw.Group, linked: tw.Group, as_json: bool) -> None:
    if as_json:
        output.print_json(entries.of_new_group(linked))
    else:
        origin = f"version {source.version} of {source.prefix}"
        print(f"{linked.prefix}: version {linked.version}, the same as {origin}")
