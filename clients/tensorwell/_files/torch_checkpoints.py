"""What `torch.save` wrote, through torch's weights-only loader, which runs no code from a file."""

import pickle
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tensorwell._files.pickled_arrays import STAND_INS
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats import checkpoints
from tensorwell_core.formats.contents import with_valid_keys
from tensorwell_core.formats.loading import open_source
from tensorwell_core.formats.paths import naming
from tensorwell_core.formats.sources import File
from tensorwell_core.mutex import Mutex

_allowing = Mutex()  # torch has one list of what it allows, for all threads


def read(path: Path) -> Any:
    """The value in a file, or the tensors of an index's shards."""
    with naming(path):
        if not checkpoints.is_index(path.name):
            return _read_file(path)
        with ExitStack() as opened:
            index = checkpoints.parse_index(open_source(path, opened).read)
        return index.members({name: _read_shard(path.parent, name) for name in index.shards})


def _read_shard(folder: Path, name: str) -> dict[str, Any]:
    with naming(name):
        shard = _read_file(folder / name)
        if not (isinstance(shard, Mapping) and all(isinstance(key, str) for key in shard)):
            raise InvalidArgument(f"a shard maps keys to tensors, and this is {quote(shard)}")
        return with_valid_keys(shard)


def _read_file(path: Path) -> Any:
    with ExitStack() as opened:
        source = open_source(path, opened)
        try:
            import torch  # noqa: F401
        except ImportError:
            raise InvalidArgument(
                "by its suffix this is what torch.save writes, and reading it needs torch: install "
                "that, or use a .safetensors file"
            ) from None
        # Only the zip format can be mapped. The one before it is read into private memory.
        maps = isinstance(source, File) and source.opening.startswith(b"PK")
        file = path if maps else source.seekable()
        try:
            return _load(file, maps)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise InvalidArgument(_explained(error)) from error


def _load(file: Any, maps: bool) -> Any:
    """The stand-ins for NumPy are allowed only while a file that needs them is read."""
    import torch

    load = partial(torch.load, file, map_location="cpu", weights_only=True, mmap=maps)
    try:
        return load()
    except pickle.UnpicklingError as error:
        if _needed(error) not in STAND_INS:
            raise
    if not maps:
        file.seek(0)
    allowed: list[Any] = [(stand_in, name) for name, stand_in in STAND_INS.items()]
    with _allowing, torch.serialization.safe_globals(allowed):
        return load()


def _needed(error: Exception) -> str | None:
    """The class or function that the loader refused."""
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return found[1] if found and isinstance(error, pickle.UnpicklingError) else None


def _explained(error: Exception) -> str:
    if needed := _needed(error):
        return (
            f"the pickle needs {needed}, and only tensors and plain values are ever loaded: "
            "save a state_dict() instead"
        )
    return f"torch's weights-only loader cannot read it: {quote(str(error) or repr(error))}"
