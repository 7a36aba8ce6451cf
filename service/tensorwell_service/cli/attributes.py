"""`attrs`, and the option that other commands take."""

from typing import Annotated, Any

import typer

from tensorwell_core import attributes
from tensorwell_core.formats.reading import json_object
from tensorwell_core.names import check_name
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.entries import Name
from tensorwell_service.cli.target import Target, on_target

Attrs = Annotated[str | None, typer.Option(metavar="JSON", help="An object of attributes.")]


@on_target
def attrs(
    target: Target,
    name: Name,
    new: Annotated[str | None, typer.Argument(metavar="JSON", help="The new object.")] = None,
) -> None:
    """They are printed as JSON. Those of a group never change."""
    given = parse(new)
    with target.open(check_name(name)) as store:
        if given is not None:
            store.set_attrs(name, given)
        else:
            output.print_json(attributes.from_text(entries.look_up(store, name).attrs))


def parse(text: str | None) -> dict[str, Any] | None:
    return None if text is None else json_object(text.encode(errors="surrogateescape"), "attrs")
