"""What `put` and `load` read: what `Store.load` does, and also raw bytes and JSON."""

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorwell._files.load import Value, opened
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints, loading
from tensorwell_core.formats.contents import Contents
from tensorwell_core.formats.paths import check_path, naming
from tensorwell_core.formats.sources import Pipe, Source
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MAX_JSON_BYTES
from tensorwell_core.rules import literals
from tensorwell_core.sizes import format_size
from tensorwell_service.cli.commands import Misuse


@contextmanager
def contents_of(path: str, raw: Layout | None, dtype: DType | None) -> Iterator[Contents | Value]:
    """The path `-` is standard input. `raw` describes bare bytes, and `dtype` JSON's values."""
    if path == "-":
        if sys.stdin.isatty():
            raise Misuse("name a file, or pipe the data in")
        with naming("standard input"):
            contents = _read(Pipe(sys.stdin.buffer, "standard input"), None, raw, dtype)
        yield contents
        return
    file = check_path(path)
    if not path or not file.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    is_checkpoint = checkpoints.is_index(file.name) or checkpoints.is_torch(file.name)
    with ExitStack() as stack:
        if raw is None and (file.is_dir() or is_checkpoint):
            contents = stack.enter_context(opened(file))
        else:
            with naming(file):
                contents = _read(loading.open_source(file, stack), file, raw, dtype)
        yield contents


def _read(
    source: Source, path: Path | None, raw: Layout | None, dtype: DType | None
) -> Contents | Value:
    if raw is not None:
        source.expect(raw.nbytes)
        return Contents(source.stream(raw, 0))
    if (format := loading.format_of(source, path)) or not source.opening:
        return loading.read(source, format)
    return Value(_from_json(source, dtype))


def _from_json(source: Source, dtype: DType | None) -> Array:
    others = ".npy, .npz, safetensors, or raw bytes with --shape and --dtype"
    text = source.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InvalidArgument(f"past {format_size(MAX_JSON_BYTES)}, it must be {others}")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON ({error}), {others}") from None
    return literals.widest(values) if dtype is None else literals.to_array(values, dtype)
