"""`put` and `load`."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import typer

import tensorwell as tw
from tensorwell import _interop
from tensorwell._files.load import Value, put_contents
from tensorwell_core import dtypes
from tensorwell_core.errors import quote
from tensorwell_core.formats.contents import Contents
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.names import check_name
from tensorwell_core.operations.fields import integers
from tensorwell_core.sizes import format_size
from tensorwell_core.stream import Stream
from tensorwell_service.cli import entries, output
from tensorwell_service.cli.attributes import Attrs, parse
from tensorwell_service.cli.commands import Misuse
from tensorwell_service.cli.entries import IfVersion, Name
from tensorwell_service.cli.inputs import contents_of
from tensorwell_service.cli.output import AsJson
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
        str | None, typer.Option(metavar="NAME", help="Of raw bytes, or of JSON's values.")
    ] = None,
    device: Device = "shm",
    ttl: Ttl = None,
    if_version: IfVersion = None,
    attrs: Attrs = None,
    as_json: AsJson = False,
) -> None:
    """It reads .npy, JSON lists, safetensors with one tensor, or raw row-major bytes, and replaces
    what had the name atomically.
    """
    wanted = None if dtype is None else dtypes.resolve(dtype)
    raw = None if shape is None else _raw_layout(shape, wanted)
    with contents_of(file, raw, wanted) as contents:
        options = {"device": device, "ttl": ttl, "if_version": if_version, "attrs": parse(attrs)}
        _store(target, name, _one_tensor(contents, wanted), file, as_json, options)


@on_target
def load(
    target: Target,
    file: Source,
    name: Name,
    device: Device = "shm",
    ttl: Ttl = None,
    if_version: IfVersion = None,
    keep: entries.Keep = None,
    attrs: Attrs = None,
    as_json: AsJson = False,
) -> None:
    """An .npy file becomes a tensor. Safetensors, an .npz, a torch checkpoint, the index of
    shards or a model's folder becomes a group, whose members are named NAME/key.
    """
    with contents_of(file, None, None) as contents:
        options = {"device": device, "ttl": ttl, "if_version": if_version, "attrs": parse(attrs)}
        _store(target, name, contents, file, as_json, options | {"keep": keep})


def _raw_layout(shape: str, dtype: tw.DType | None) -> Layout:
    if dtype is None:
        raise Misuse("raw bytes need --dtype as well as --shape")
    try:
        sizes = integers(json.loads(f"[{shape.strip('()[], ').replace('x', ',')}]"))
    except (ValueError, RecursionError):
        raise Misuse(f"--shape takes integers between commas, not {quote(shape)}") from None
    return contiguous(dtype, sizes)


def _one_tensor(contents: Contents | Value, dtype: tw.DType | None) -> Contents | Value:
    data = contents.data
    if isinstance(data, Mapping):
        if len(data) != 1:
            raise tw.InvalidArgument(f"put takes one tensor, not {len(data)}: use load")
        [data] = data.values()
    given = data.layout if isinstance(data, Stream) else _interop.layout_of(data)
    if dtype is not None and dtype.numpy != given.dtype.numpy:
        raise tw.InvalidArgument(f"the data is {given.dtype}: --dtype does not convert")
    return contents._replace(data=data)


def _store(
    target: Target,
    name: str,
    contents: Contents | Value,
    file: str,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    label = name if file == "-" else output.printable(os.path.basename(file))
    with target.open(check_name(name), create=True) as store:
        stored = put_contents(store._session, name, contents, label, **options)
        if isinstance(stored, tw.Group):
            record = entries.of_new_group(stored)
            what = f"a group of {output.counted(len(stored), 'tensor')}"
        elif isinstance(stored, tw.Table):
            record = entries.of_table(stored)
            what = f"a table with {output.counted(len(stored), 'row')}"
        else:
            record = entries.of_tensor(stored)
            what = f"{record['dtype']} {record['shape']}"
    if as_json:
        output.print_json(record)
    else:
        print(f"{name}: {what}, {format_size(record['nbytes'])}, version {record['version']}")
