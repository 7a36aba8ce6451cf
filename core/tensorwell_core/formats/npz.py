"""NumPy's `.npz` format: a zip archive of `.npy` files.

A tied member is written out in full, so that NumPy finds every key. Its zip comment names the
member that it repeats. The comment of the whole archive holds the attributes.
"""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats import npy
from tensorwell_core.formats.contents import (
    Contents,
    Notes,
    as_comment,
    from_comment,
    with_valid_keys,
)
from tensorwell_core.formats.reading import CHUNK_BYTES, check_length, check_member_count, exactly
from tensorwell_core.formats.safetensors import find_ties
from tensorwell_core.stream import Chunk, Stream

_SUFFIX = ".npy"
_TIE = b"tensorwell: tied to "
_ENCRYPTED = 0x1
_MAX_COMMENT_BYTES = 0xFFFF

# The most that a byte can expand to. NumPy writes no other method, and zipfile would unpack the
# others without a bound on memory.
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def read(file: BinaryIO) -> Contents:
    """Check every member's header. The streams work for as long as `file` is open."""
    with _damage("the .npz archive"):
        archive = zipfile.ZipFile(file)
    infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
    check_member_count(len(infos))
    if sum(info.compress_size for info in infos) > file.seek(0, os.SEEK_END):
        raise InvalidArgument("the members of the .npz archive claim more bytes than it has")

    arrays = [info for info in infos if _is_array(archive, info)]
    if any(info.filename.endswith("/data.pkl") for info in infos) and not arrays:
        raise InvalidArgument("it is a pickle, as torch.save writes: load it from a .pt file")
    if infos and not arrays:
        raise InvalidArgument(f"the archive holds no .npy data, only {quote(archive.namelist())}")

    members: dict[str, Stream] = {}
    originals: dict[tuple[bytes, int, int], Stream] = {}
    for info in arrays:
        key = info.filename.removesuffix(_SUFFIX)
        if key in members:
            raise InvalidArgument(f"the .npz archive has a duplicate member {quote(key)}")
        member = _member(archive, info)
        # The checksum unties a member that another tool has since changed.
        members[key] = originals.get((info.comment, info.CRC, info.file_size), member)
        originals[_TIE + key.encode(), info.CRC, info.file_size] = members[key]
    return Contents(with_valid_keys(members), from_comment(archive.comment))


def _is_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bool:
    """Or a side file, such as a README or what macOS adds to a zip. NumPy goes by its bytes too."""
    if info.filename.endswith(_SUFFIX) and not info.filename.startswith("__MACOSX/"):
        return True
    with _damage(f"the .npz member {quote(info.filename)}"):
        _check(info)
        with archive.open(info) as file:
            return file.read(len(npy.MAGIC)) == npy.MAGIC


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Stream:
    what = f"the .npz member {quote(info.filename)}"
    with _damage(what):
        _check(info)
        with archive.open(info) as file:
            header = npy.read_header(file.read)
            start = file.tell()
        check_length(info.file_size - start, header.layout.nbytes, "its data")

    def body() -> Iterator[Chunk]:
        with _damage(what), archive.open(info) as file:
            file.read(start)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    return npy.stream(header, body)


def _check(info: zipfile.ZipInfo) -> None:
    if info.flag_bits & _ENCRYPTED:
        raise InvalidArgument("it is encrypted")
    if info.compress_type not in _MAX_EXPANSION:
        raise InvalidArgument(f"compression method {info.compress_type} is not stored or deflate")
    if info.file_size > info.compress_size * _MAX_EXPANSION[info.compress_type]:
        raise InvalidArgument(
            f"it claims {info.file_size} bytes, more than {info.compress_size} can unpack to"
        )


@contextmanager
def _damage(what: str) -> Iterator[None]:
    """Translate the many ways in which zipfile reports a bad archive."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    except EOFError as error:
        raise InvalidArgument(f"{what} is cut short") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        NotImplementedError,
        ValueError,
        OverflowError,
    ) as error:
        raise InvalidArgument(f"{what} cannot be read: {error}") from error
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise InvalidArgument(f"{what} has an offset outside the file") from error


def write(file: BinaryIO, members: Mapping[str, Stream], notes: Notes) -> None:
    """Uncompressed, as `numpy.savez` does."""
    headers = {
        key: npy.header(member.layout.dtype, member.layout.shape) for key, member in members.items()
    }
    ties = find_ties(members)
    if len(comment := as_comment(notes).encode()) > _MAX_COMMENT_BYTES:
        raise InvalidArgument(
            f"an .npz holds {_MAX_COMMENT_BYTES} bytes of attributes, and these take "
            f"{len(comment)}: use safetensors"
        )
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for key, member in members.items():
            info = zipfile.ZipInfo(key + _SUFFIX)
            if key in ties:
                info.comment = _TIE + ties[key].encode()
            with archive.open(info, "w", force_zip64=True) as entry:
                entry.write(headers[key])
                for chunk in exactly(member.chunks(), member.layout.nbytes, f"tensor {quote(key)}"):
                    entry.write(chunk)
