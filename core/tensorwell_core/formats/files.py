"""Files on the caller's disk, opened and saved by their suffix."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats import checkpoints, npy, npz, safetensors
from tensorwell_core.formats.reading import CHUNK_BYTES, check_length, exactly
from tensorwell_core.sizes import parse_size
from tensorwell_core.stream import Chunk, Stream

SHARD_BYTES = 5 * 10**9

_SUFFIXES = f"the suffix must be .safetensors, {checkpoints.INDEX_SUFFIX}, .npy or .npz"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[Stream | dict[str, Stream]]:
    """One stream for `.npy`; one per key for `.npz`, safetensors, an index or a directory.

    Headers and lengths are checked on entry. Until exit, the streams can be read again and in any
    order, and show the files that were opened even if others have replaced them.
    """
    path = check_path(path)
    with ExitStack() as opened:
        with _naming(path):
            contents = _read(checkpoints.find(path) if path.is_dir() else path, opened)
        yield contents


def _read(path: Path, opened: ExitStack) -> Stream | dict[str, Stream]:
    def open_shard(name: str) -> dict[str, Stream]:
        with _naming(name):
            return _read_safetensors(_open(path.parent / name, opened))

    file = _open(path, opened)
    name = path.name.lower()
    if name.endswith(".npy"):
        return _read_npy(file)
    if name.endswith(".npz"):
        return npz.read(file)
    if name.endswith(".safetensors"):
        return _read_safetensors(file)
    if name.endswith(checkpoints.INDEX_SUFFIX):
        return checkpoints.read_index(file, open_shard)
    if name.endswith(checkpoints.PICKLE_SUFFIXES):
        raise InvalidArgument(
            "by its suffix this is a pickle, as torch.save writes. Pickles can run code and are "
            "never loaded: use a .safetensors file, or pass the result of "
            "torch.load(path, weights_only=True) to put_group"
        )
    raise InvalidArgument(_SUFFIXES)


def _open(path: Path, opened: ExitStack) -> BinaryIO:
    file = opened.enter_context(path.open("rb"))
    if file.peek().startswith(_LFS_POINTER):
        raise InvalidArgument("this is a Git LFS pointer, not the data: run `git lfs pull`")
    return file


def _read_npy(file: BinaryIO) -> Stream:
    header = npy.read_header(file.read)
    body = _Body(file, header.layout.nbytes)
    return npy.stream(header, partial(body.chunks, 0, header.layout.nbytes))


def _read_safetensors(file: BinaryIO) -> dict[str, Stream]:
    contents = safetensors.read_header(file.read)
    body = _Body(file, contents.nbytes)
    streams = {
        id(entry): Stream(entry.layout, partial(body.chunks, entry.begin, entry.layout.nbytes))
        for entry in contents.entries.values()
    }
    return {key: streams[id(entry)] for key, entry in contents.entries.items()}


class _Body:
    """The rest of a file. It is read, not mapped, so that truncating it cannot raise SIGBUS."""

    def __init__(self, file: BinaryIO, nbytes: int) -> None:
        self._file = file
        self._start = file.tell()
        self._position_lock = threading.Lock()
        check_length(file.seek(0, os.SEEK_END) - self._start, nbytes, "the file's data")

    def chunks(self, begin: int, nbytes: int) -> Iterator[Chunk]:
        for done in range(0, nbytes, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, nbytes - done)
            with self._position_lock:
                self._file.seek(self._start + begin + done)
                chunk = self._file.read(wanted)
            if len(chunk) < wanted:
                raise InvalidArgument(f"{self._file.name} was cut short while it was being read")
            yield chunk


def save_file(
    path: str | os.PathLike[str],
    contents: Stream | Mapping[str, Stream],
    key: str,
    shard_size: int | str = SHARD_BYTES,
) -> None:
    """Replace the file whole or not at all. A single stream goes into a container under `key`.

    Safetensors holds tied data once, under its first key, as `safetensors.torch.save_model` does.
    The path of an index asks for a checkpoint in shards of up to `shard_size`.
    """
    path = check_path(path)
    with _naming(path):
        if path.name.lower().endswith(checkpoints.INDEX_SUFFIX):
            members = {key: contents} if isinstance(contents, Stream) else contents
            _save_checkpoint(path, members, parse_size(shard_size))
        else:
            _replace(path, _writer(path.suffix.lower(), contents, key))


def _save_checkpoint(path: Path, members: Mapping[str, Stream], shard_bytes: int) -> None:
    """The shards get new names, so that replacing the index replaces all of them at once."""
    shards = checkpoints.split(path.name, members, shard_bytes)
    writers = {name: _writer(".safetensors", shard, "") for name, shard in shards.items()}
    replaced = checkpoints.own_shards(path)
    try:
        for name, write in writers.items():
            _replace(path.with_name(name), write)
        _replace(path, lambda file: file.writelines([checkpoints.index_of(shards)]))
    finally:
        for name in {*replaced, *shards} - checkpoints.own_shards(path):
            path.with_name(name).unlink(missing_ok=True)


def _replace(path: Path, write: Callable[[BinaryIO], None]) -> None:
    temporary = path.with_name(f".{path.name[:40]}.{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.filename == str(temporary):  # which the caller has never heard of
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _writer(
    suffix: str, contents: Stream | Mapping[str, Stream], key: str
) -> Callable[[BinaryIO], None]:
    members = {key: contents} if isinstance(contents, Stream) else contents
    if suffix == ".npz":
        return partial(npz.write, members=members)
    if suffix == ".safetensors":
        # Transformers refuses metadata that names no format.
        _, chunks = safetensors.write(members, {"format": "pt"}, extended=False)
    elif suffix != ".npy":
        raise InvalidArgument(_SUFFIXES)
    elif isinstance(contents, Stream):
        chunks = _npy_chunks(npy.header(contents.layout.dtype, contents.layout.shape), contents)
    else:
        raise InvalidArgument(".npy holds one tensor: save a group as .safetensors or .npz")
    return lambda file: file.writelines(chunks)


def _npy_chunks(header: bytes, stream: Stream) -> Iterator[Chunk]:
    yield header
    yield from exactly(stream.chunks(), stream.layout.nbytes, "the tensor's data")


def check_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgument(f"expected the path of a file, not {quote(path)}")
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from error.__cause__
