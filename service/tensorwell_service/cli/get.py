"""`get` and `save`."""

import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Annotated, Literal, TypeAlias

import numpy as np
import typer

import tensorwell as tw
from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.formats import npy, safetensors
from tensorwell_core.formats.contents import NO_NOTES, Contents, Notes
from tensorwell_core.formats.progress import Streams, with_progress
from tensorwell_core.formats.saving import save_file
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MAX_JSON_ELEMENTS, MiB
from tensorwell_core.members import group_contents
from tensorwell_core.names import check_name
from tensorwell_core.operations.records import OFFSETS, RECORDS, STATE
from tensorwell_core.rules import indexing, literals
from tensorwell_core.sizes import format_size
from tensorwell_core.stream import Chunk, Stream
from tensorwell_service import state_json
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.entries import Name
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target

Format: TypeAlias = Literal["text", "json", "npy", "raw", "safetensors"]
Selection: TypeAlias = tw.Tensor | Array

Destination = Annotated[
    str,
    typer.Argument(metavar="FILE", help="An .npy, .safetensors or .npz, or - for standard output."),
]

_SLAB_BYTES = 8 * MiB
# As NumPy prints: past this many elements, only so many at each end of a dimension.
_SHOWN_ELEMENTS, _EDGE = 1000, 3


@on_target
def get(
    target: Target,
    name: Name,
    file: Destination = "-",
    index: Annotated[
        str | None, typer.Option("--index", "-i", metavar="INDEX", help="Such as 0:10,::2.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option("--format", "-f", help="Of standard output.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """A terminal gets text, with the middle of a large tensor left out. Anything else gets .npy,
    unless --format says otherwise. A state, and records, are printed as JSON.
    """
    if as_json and format not in (None, "json"):
        raise Misuse("give --json or --format, not both")
    format = "json" if as_json else format
    if format and file != "-":
        raise Misuse("a file's suffix gives its format; for another, redirect standard output")
    with target.open(check_name(name)) as store:
        if file != "-" and index is None:
            store.save(name, file)
            return
        is_printed = file == "-" and format in (None, "json")
        if is_printed and (text := _values_as_json(store, name, index)):
            sys.stdout.write(text.decode())
            return
        found = entries.find(store, name)
        if isinstance(found, tw.Group):
            if index is not None or format != "safetensors":
                raise tw.InvalidArgument(f"{name!r} is a group: get one of its members, or save it")
            _send_group(store, found)
            return
        selection = found if index is None else store.read(name, indexing.parse(index))
        if file == "-":
            _send(store, selection, name, format or ("text" if sys.stdout.isatty() else "npy"))
        else:
            with with_progress(_stream(selection), name) as stream:
                save_file(file, Contents(stream), name)


@on_target
def save(
    target: Target,
    name: Name,
    file: Destination,
    shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Of the shards beside a *.safetensors.index.json.")
    ] = "5GB",
    as_json: AsJson = False,
) -> None:
    """The file is replaced whole or not at all, with one version. On standard output, a tensor is
    .npy and a group is safetensors.
    """
    if file == "-" and as_json:
        raise Misuse("--json needs a file, since the data takes standard output")
    with target.open(check_name(name)) as store:
        if file == "-":
            found = entries.find(store, name)
            if isinstance(found, tw.Group):
                _send_group(store, found)
            else:
                _send(store, found, name, "npy", Notes(found.attrs))
            return
        store.save(name, file, shard_size=shard_size)
    nbytes = os.path.getsize(os.path.expanduser(file))
    if as_json:
        output.print_json({"name": name, "file": file, "nbytes": nbytes})
    else:
        print(f"{output.printable(file)}: {format_size(nbytes)}")


def _values_as_json(store: tw.Store, name: str, index: str | None) -> bytes | None:
    """None unless the name is a state's, or that of records."""
    if name + RECORDS in store:
        data, offsets = store[name + RECORDS]._handle, store[name + OFFSETS]._handle
        if data.bound != offsets.bound:
            raise tw.Conflict(f"{name!r} was replaced while it was read")
        return state_json.to_json(
            state_json.packed_records(store._backend, data, offsets, index), name
        )
    if index is None and f"{name}/{STATE}" in store:
        group = store.get_group(name)._handle
        return state_json.to_json(state_json.packed_state(store._backend, group), name, group)
    return None


def _send(
    store: tw.Store, selection: Selection, name: str, format: Format, notes: Notes = NO_NOTES
) -> None:
    if format == "text":
        print(_as_text(store, selection, name))
    elif format == "json":
        literals.check_list_size(_layout(selection), MAX_JSON_ELEMENTS)
        print(json.dumps(literals.to_json(_private(selection))))
    else:
        with _sending(_stream(selection), name) as stream:
            sys.stdout.buffer.writelines(_encoded(stream, name, format, notes))


def _send_group(store: tw.Store, group: tw.Group) -> None:
    members, notes = group_contents(store._backend, group._handle)
    with _sending(members, group.prefix) as streams:
        _, chunks = safetensors.write(streams, notes)
        sys.stdout.buffer.writelines(chunks)


def _sending(contents: Streams, label: str) -> AbstractContextManager[Streams]:
    if sys.stdout.isatty():
        raise Misuse("binary data would garble the terminal: name a file, or redirect the output")
    # The next program in a pipeline may be drawing on the terminal itself.
    is_piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return nullcontext(contents) if is_piped else with_progress(contents, label)


def _encoded(stream: Stream, name: str, format: Format, notes: Notes) -> Iterator[Chunk]:
    if format == "safetensors":
        yield from safetensors.write({name: stream}, notes)[1]
        return
    if format == "npy":
        yield npy.header(stream.layout.dtype, stream.layout.shape, notes)
    yield from stream.chunks()


def _stream(selection: Selection) -> Stream:
    if isinstance(selection, np.ndarray):
        return Stream.of(selection)
    if selection.nbytes <= _SLAB_BYTES:
        return _stream(selection.numpy(copy=True))
    selection[(0,) * selection.ndim].item()  # one with no data is refused before the first byte
    return Stream(_layout(selection), partial(_one_version, selection))


def _one_version(tensor: tw.Tensor) -> Iterator[Chunk]:
    """It holds no lock between slabs, so a pager that waits for a key keeps no writer waiting."""
    version = tensor.version
    for slab in _slabs(tensor[...]):
        array = slab.numpy(copy=True)
        if tensor.refresh().version != version:
            raise tw.Conflict(
                f"{tensor.name!r} was written to while it was being sent; save it to a file instead"
            )
        yield from copying.chunks(array)


def _slabs(view: tw.Tensor) -> Iterator[tw.Tensor]:
    rows = _SLAB_BYTES * len(view) // view.nbytes
    if rows:
        yield from (view[start : start + rows] for start in range(0, len(view), rows))
    else:
        for row in view:
            yield from _slabs(row)


def _as_text(store: tw.Store, selection: Selection, name: str) -> str:
    """Only the elements that are shown are read."""
    layout = _layout(selection)
    if layout.numel <= _SHOWN_ELEMENTS:
        return str(_private(selection))
    # One position more than is shown, for NumPy to leave out.
    ends = [*range(_EDGE + 1), *range(-_EDGE, 0)]
    corners = np.ix_(*(ends if size > len(ends) else range(size) for size in layout.shape))
    shown = selection[corners] if isinstance(selection, np.ndarray) else store.read(name, corners)
    return np.array2string(shown, threshold=0, edgeitems=_EDGE)


def _layout(selection: Selection) -> Layout:
    return contiguous(dtypes.of_numpy(selection.dtype), selection.shape)


def _private(selection: Selection) -> Array:
    return selection if isinstance(selection, np.ndarray) else selection.numpy(copy=True)
