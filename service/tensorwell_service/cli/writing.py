"""`put` and `load`."""

import json
import os
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import numpy as np
import typer

import tensorwell as tw
from tensorwell_core import dtypes
from tensorwell_core.documents import Document
from tensorwell_core.errors import quote
from tensorwell_core.formats.progress import with_progress
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.names import check_name
from tensorwell_core.operations.fields import integers
from tensorwell_core.sizes import format_size
from tensorwell_core.stream import Stream
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.entries import IfVersion, Name
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.sources import Contents, contents_of
from tensorwell_service.cli.target import Target, on_target

Source = Annotated[str, typer.Argument(metavar="FILE", help="A path, or - for standard input.")]
Ttl = Annotated[float | None, typer.Option(metavar="SECONDS", help="Until the name expires.")]
Device = Annotated[Literal["shm", "disk"], typer.Option(help="Where the data goes.")]


@on_target
def put(
    target: Target,
    name: Name,
    file: Source = "-",
    shape: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Of raw bytes, such as 2,3.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of raw bytes, or of JSON's numbers.")
    ] = None,
    device: Device = "shm",
    ttl: Ttl = None,
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """It reads .npy, JSON lists, safetensors with one tensor, or raw row-major bytes, and replaces
    what had the name atomically.
    """
    wanted = None if dtype is None else dtypes.resolve(dtype)
    raw = None if shape is None else _raw_layout(shape, wanted)
    with contents_of(file, raw, wanted) as contents:
        options = {"device": device, "ttl": ttl, "if_version": if_version}
        _store(target, name, _one_tensor(contents, wanted), file, as_json, options)


@on_target
def load(
    target: Target,
    file: Source,
    name: Name,
    device: Device = "shm",
    ttl: Ttl = None,
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """An .npy file becomes a tensor. Safetensors, a sharded checkpoint's index or directory, or an
    .npz becomes a group, whose members are named NAME/key.
    """
    with contents_of(file, None, None) as contents:
        options = {"device": device, "ttl": ttl, "if_version": if_version}
        _store(target, name, contents, file, as_json, options)


def _raw_layout(shape: str, dtype: tw.DType | None) -> Layout:
    if dtype is None:
        raise Misuse("raw bytes need --dtype as well as --shape")
    try:
        sizes = integers(json.loads(f"[{shape.strip('()[], ').replace('x', ',')}]"))
    except (ValueError, RecursionError):
        raise Misuse(f"--shape takes integers between commas, not {quote(shape)}") from None
    return contiguous(dtype, sizes)


def _one_tensor(contents: Contents, dtype: tw.DType | None) -> Contents:
    if isinstance(contents, dict):
        if len(contents) != 1:
            raise tw.InvalidArgument(f"put takes one tensor, not {len(contents)}: use load")
        [contents] = contents.values()
    if isinstance(contents, Stream) and dtype not in (None, contents.layout.dtype):
        raise tw.InvalidArgument(f"the data is {contents.layout.dtype}: --dtype does not convert")
    return contents


def _store(
    target: Target, name: str, contents: Contents, file: str, as_json: bool, options: dict[str, Any]
) -> None:
    label = name if file == "-" else output.printable(os.path.basename(file))
    with (
        target.open(check_name(name), create=True) as store,
        nullcontext(contents)
        if isinstance(contents, np.ndarray)
        else with_progress(contents, label) as data,
    ):
        if isinstance(data, dict):
            group = store.put_group(name, data, **options)
            record: Document = {"name": name, "kind": "group", "members": len(group)}
            record |= {"nbytes": group.nbytes, "version": group.version}
            what = f"a group of {output.counted(len(group), 'tensor')}"
        else:
            record = entries.of_tensor(store.put(name, data, **options))
            what = f"{record['dtype']} {record['shape']}"
    if as_json:
        output.print_json(record)
    else:
        print(f"{name}: {what}, {format_size(record['nbytes'])}, version {record['version']}")
