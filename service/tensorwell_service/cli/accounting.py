"""`usage`, `du`, `holders` and `limit`."""

from dataclasses import asdict
from typing import Annotated

import typer

import tensorwell as tw
from tensorwell_core.sizes import format_size, parse_size
from tensorwell_service.cli import output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target

Prefix = Annotated[str, typer.Argument(metavar="PREFIX", help="The start of the names.")]

_OTHERS = {
    "transit": "a pickled handle on its way, or a REST draft",
    "cluster": "the cluster's copies on this node",
    "unseen": "others, out of sight",
}


@on_target
def usage(target: Target, prefix: Prefix = "", as_json: AsJson = False) -> None:
    """With a prefix, of the names that start with it. Its limit is then the capacity."""
    with target.open(prefix) as store:
        found = store.usage(prefix)
    if as_json:
        output.print_json(asdict(found))
        return
    output.print_fields(
        {
            "capacity": format_size(found.capacity),
            "used": _share(found.used, found.capacity),
            "  named": format_size(found.named),
            "  held": format_size(found.held),
            "free": format_size(found.free),
            "  pooled": None if prefix else format_size(found.pooled),
            "disk": format_size(found.disk),
            "tensors": f"{found.tensors:,}",
            "groups": f"{found.groups:,}",
        }
    )


@on_target
def du(target: Target, prefix: Prefix = "", as_json: AsJson = False) -> None:
    """One step below the prefix, the largest first. A storage counts once in each row that names
    it, and once in the total. Memory without a name is for `holders` to explain.
    """
    with target.open(prefix) as store, output.working("measuring"):
        tree = store.du(prefix)
        if [item.name for item in tree.items] == [f"{prefix}/"]:
            tree = store.du(f"{prefix}/")
    target.tell_what_is_hidden(prefix)
    if as_json:
        output.print_json(asdict(tree))
        return
    places = ["memory", *(place for place in ("disk", "cluster") if getattr(tree.total, place))]

    def row(branch: tw.Branch, label: str) -> tuple[str, ...]:
        sizes = (format_size(getattr(branch, place)) for place in places)
        return *sizes, f"{branch.tensors:,}", label

    numbers = (*map(str.upper, places), "TENSORS")
    rows = [*(row(item, item.name) for item in tree.items), row(tree.total, "(total)")]
    output.print_table((*numbers, "NAME"), rows, right=numbers)


@on_target
def holders(
    target: Target,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Only those that keep this.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """UNNAMED is what was deleted, replaced or never named: it comes back once all who hold it let
    go. With --url, processes are those that the service sees.
    """
    with target.open(name or "") as store, output.working("looking"):
        found = store.holders(name)
    if any(holder.kind == "unseen" for holder in found):
        output.tell(
            "some holders are out of sight: another user's or container's processes, or what lies "
            "beyond this token's prefix. Root on the host sees them all, with --dir"
        )
    if as_json:
        output.print_json(list(map(asdict, found)))
        return
    rows = [
        (format_size(it.unnamed), format_size(it.nbytes), f"{it.storages:,}", _describe(it))
        for it in found
    ]
    numbers = ("UNNAMED", "ALL", "STORAGES")
    output.print_table((*numbers, "HOLDER"), rows, right=numbers)


@on_target
def limit(
    target: Target,
    prefix: Prefix = "",
    size: Annotated[
        str | None, typer.Argument(metavar="SIZE", help="Such as 8GiB, or none to lift the limit.")
    ] = None,
    evict: Annotated[
        bool, typer.Option("--evict", help="Delete the least recently used names to make room.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Without a size, it shows the limits whose prefixes start with PREFIX."""
    is_lifting = size is not None and size.strip().lower() == "none"
    if evict and (size is None or is_lifting):
        raise Misuse("--evict needs a size")
    if size is not None and not (prefix or is_lifting):  # an unset variable could evict anything
        raise Misuse("the prefix is empty; serve --capacity limits the whole store")
    nbytes = None if size is None or is_lifting else parse_size(size)
    with target.open(prefix, create=nbytes is not None) as store:
        if is_lifting and prefix not in (found.prefix for found in store.limits()):
            raise tw.NotFound(f"there is no limit on {prefix!r}")
        if size is not None:
            store.set_limit(prefix, nbytes, evict)
        shown = [found for found in store.limits() if found.prefix.startswith(prefix)]
    if as_json:
        output.print_json(list(map(asdict, shown)))
    elif not is_lifting:
        headings = ("PREFIX", "LIMIT", "USED", "WHEN FULL", "EVICTED")
        output.print_table(headings, list(map(_limit_row, shown)), right=("LIMIT", "USED"))


def _limit_row(found: tw.Limit) -> tuple[str, ...]:
    return (
        found.prefix or "(all)",
        format_size(found.size),
        _share(found.used, found.size),
        "evict" if found.evict else "refuse",
        f"{found.evictions:,}" if found.evict or found.evictions else "",
    )


def _share(used: int, of: int) -> str:
    return format_size(used) + (f" ({used / of:.0%})" if of else "")


def _describe(holder: tw.Holder) -> str:
    if holder.kind == "process":
        return f"process {holder.pid} ({holder.command})"
    text = f"lease {holder.lease}" if holder.kind == "lease" else _OTHERS[holder.kind]
    return f"{text}, with a token of {holder.prefix}" if holder.prefix else text
