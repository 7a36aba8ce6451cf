"""What commands print. Results go to stdout, and everything else to stderr."""

import json
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_GAP = "  "
# A longer cell pushes the rest of its own row along, rather than widening every row.
_MAX_COLUMN_WIDTH = 64


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def tell(message: object) -> None:
    print(f"tensorwell: {printable(str(message))}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_fields(fields: Mapping[str, object]) -> None:
    """A label and a value on each line. Those with no value are left out."""
    width = max(map(len, fields))
    for label, value in fields.items():
        if value is not None:
            print(f"{label:{width}}{_GAP}{printable(str(value))}")


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], right: Container[str] = ()
) -> None:
    """Nothing is wrapped or cut. Rich's tables do both, and are too slow for 100,000 rows."""
    columns = [_aligned(cells, cells[0] in right) for cells in zip(headings, *rows, strict=True)]
    lines = (_GAP.join(cells).rstrip() for cells in zip(*columns, strict=True))
    typer.secho(next(lines), bold=True)
    sys.stdout.writelines(f"{line}\n" for line in lines)


def _aligned(cells: Sequence[str], to_the_right: bool) -> list[str]:
    texts = list(map(printable, cells))
    widths = list(map(_width, texts))
    column = max(width for width in widths if width <= _MAX_COLUMN_WIDTH)
    padded = ((text, " " * (column - width)) for text, width in zip(texts, widths, strict=True))
    return [padding + text if to_the_right else text + padding for text, padding in padded]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


@contextmanager
def working(label: str) -> Iterator[None]:
    """A bar that pulses, for a person at a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        bar.add_task(printable(label), total=None)
        yield
