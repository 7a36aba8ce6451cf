"""`ls` and `info`."""

import json
import math
import sys
import time
from collections import Counter
from dataclasses import asdict
from operator import itemgetter
from typing import Annotated

import typer

import tensorwell as tw
from tensorwell_core.documents import Document
from tensorwell_core.names import ancestors, check_name
from tensorwell_core.rules import scalars
from tensorwell_core.sizes import format_size
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.entries import Name
from tensorwell_service.cli.output import AsJson, counted
from tensorwell_service.cli.target import Target, on_target

_HEADINGS = ("NAME", "SHAPE", "DTYPE", "SIZE", "DEVICE", "VERSION", "EXPIRES")
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


@on_target
def ls(
    target: Target,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="The start of the names.")] = "",
    members: Annotated[bool, typer.Option("--all", "-a", help="Also groups' members.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the names.")] = False,
    as_json: AsJson = False,
) -> None:
    """A group takes one row. To look inside it, end the prefix with a slash."""
    with target.open(prefix) as store, output.working("listing"):
        records = _records(store, prefix, members)
    target.tell_what_is_hidden(prefix)
    if as_json:
        output.print_json([record["name"] for record in records] if quiet else records)
    elif quiet:
        sys.stdout.writelines(f"{record['name']}\n" for record in records)
    else:
        _print_rows(records)


@on_target
def info(
    target: Target,
    name: Name,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read a tensor's elements for statistics and a digest.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    with target.open(check_name(name)) as store:
        record = _described(store, name, stats)
    if as_json:
        output.print_json(record)
        return
    if record["kind"] == "table":
        _print_table(record)
        return
    tensors = record.pop("tensors", None)
    output.print_fields(_readable(record))
    if tensors:
        print()
        _print_rows(tensors)


def _records(store: tw.Store, prefix: str, with_members: bool) -> list[Document]:
    groups = {str(group.name): group for group in store.list_groups(prefix)}
    members: Counter[str] = Counter()
    records = []
    for tensor in store.list(prefix):
        owners = groups.keys() & ancestors(str(tensor.name)) if groups else ()
        if owners:
            members.update(owners)
        if with_members or not owners:
            records.append(entries.of_tensor(tensor))
    records += [entries.of_group(group, members[name]) for name, group in groups.items()]
    records += map(entries.of_table, store.list_tables(prefix))
    return sorted(records, key=itemgetter("name"))


def _described(store: tw.Store, name: str, stats: bool) -> Document:
    found = entries.look_up(store, name)
    if stats and found.role in ("table", "group"):
        raise Misuse(f"{name!r} is a {found.role}, and --stats is for one tensor")
    if found.role == "table":
        table = store.table(name)
        return entries.of_table(table) | asdict(table.status())
    if found.role == "group":
        tensors = list(map(entries.of_tensor, store.list(f"{name}/")))
        members = len(tensors) or len(store.get_group(name))  # or it says why they are missing
        return entries.of_group(tw.TensorInfo(found), members) | {"tensors": tensors}
    if stats:
        tensor = store.get(name)
        return entries.of_tensor(tensor) | _statistics(tensor)
    return entries.of_tensor(tw.TensorInfo(found))


def _statistics(tensor: tw.Tensor) -> Document:
    with output.working(str(tensor.name)):
        numbers, digest = asdict(tensor.stats()), tensor.digest()
    stats = {label: None if n is None else scalars.to_json(n) for label, n in numbers.items()}
    return {"stats": stats, "digest": digest}


def _readable(record: Document) -> Document:
    sizes = {label: _size(record[label]) for label in ("nbytes", "capacity") if label in record}
    fields: Document = record | sizes | {"expires": _time_left(record["expires"]) or None}
    fields["attrs"] = json.dumps(record["attrs"], ensure_ascii=False) if record["attrs"] else None
    stats: Document = fields.pop("stats", {})
    return fields | stats


def _print_table(record: Document) -> None:
    fields, readers = record.pop("fields"), record.pop("readers")
    output.print_fields(_readable(record))
    print()
    described = [(key, str(shape), dtype) for key, (dtype, shape) in fields.items()]
    output.print_table(("FIELD", "SHAPE", "DTYPE"), described)
    if readers:
        print()
        counts = ("POSITION", "READY", "TAKEN")
        rows = [(name, *(f"{it[c.lower()]:,}" for c in counts)) for name, it in readers.items()]
        output.print_table(("READER", *counts), rows, right=counts)


def _print_rows(records: list[Document]) -> None:
    output.print_table(_HEADINGS, list(map(_row, records)), right=("SIZE", "VERSION"))


def _row(record: Document) -> tuple[str, ...]:
    if record["kind"] == "tensor":
        form = str(record["shape"]), record["dtype"]
    elif record["kind"] == "group":
        form = _members(record["members"]), "group"
    else:
        form = counted(record["rows"], "row"), "table"
    return (
        record["name"],
        *form,
        format_size(record["nbytes"]),
        record["device"],
        str(record["version"]),
        _time_left(record["expires"]),
    )


def _members(count: int | None) -> str:
    return "? tensors" if count is None else counted(count, "tensor")


def _size(nbytes: int) -> str:
    return f"{nbytes:,} ({format_size(nbytes)})" if nbytes >= 1024 else str(nbytes)


def _time_left(expires: float | None) -> str:
    if expires is None:
        return ""
    seconds = max(expires - time.time(), 0)
    for unit, length in _UNITS:
        if seconds >= 2 * length:
            return f"in {round(seconds / length)} {unit}"
    return f"in {math.ceil(seconds)} s"
