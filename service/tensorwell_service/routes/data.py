"""A tensor's elements, in and out."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core import arrays, attributes, dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, WouldBlock, quote
from tensorwell_core.formats import npy, safetensors
from tensorwell_core.formats.contents import NO_NOTES, Notes
from tensorwell_core.formats.reading import json_object
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.limits import MAX_JSON_ELEMENTS, MiB
from tensorwell_core.operations import Operation, copies, in_place, queries
from tensorwell_core.operations.fields import integers
from tensorwell_core.rules import literals
from tensorwell_core.store.snapshot import Snapshot
from tensorwell_core.stream import Chunk, Stream
from tensorwell_core.wire import Decoder
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of, in_thread
from tensorwell_service.downloads import SMALL_BYTES, Download, etag, is_unconditional
from tensorwell_service.exchange import Reply, Request
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version
from tensorwell_service.routes.operations import metadata
from tensorwell_service.uploads import Body

router = APIRouter(tags=["data"], route_class=StrictRoute)

Format = Literal["raw", "npy", "safetensors", "json"]

_INDEX = Field(None, description="As in Python, without the brackets.", examples=["0:10,::2"])
UPLOAD = schemas.binary_body("An .npy file, or row-major little-endian bytes with shape and dtype.")
_JSON_PIECE_ELEMENTS = 1 << 14


class ReadQuery(schemas.Parameters):
    index: str | None = _INDEX
    format: Format = "raw"


class RawQuery(schemas.Parameters):
    shape: str | None = Field(None, description="Of a raw body.", examples=["2,3"])
    dtype: str | None = Field(None, description="Of a raw body.", examples=["float32"])


class PutQuery(RawQuery):
    ttl: float | None = Field(None, description="Seconds until the name expires.")
    device: str | None = Field(None, examples=["shm"])
    attrs: str | None = Field(None, examples=['{"units": "m"}'])


class PatchQuery(RawQuery):
    index: str = Field("...", description="The region to write.", examples=["0:1"])


@router.post(
    "/v1/read",
    response_class=Response,
    responses=schemas.DOWNLOAD,
    openapi_extra=schemas.json_body(schemas.of_operation(queries.Read)),
)
def read(request: Request) -> Response:
    """Raw bytes, for an index too long for a URL or a tensor that has no name."""
    return download(request, parse_read(request), "raw")


def parse_read(request: Request) -> queries.Read:
    body = Body(request)

    def parse() -> Any:
        return Decoder(engine_of(request).attach).operation(queries.Read, body.json())

    parsed: queries.Read = body.feed(parse)
    return parsed


@router.get("/v1/data/{name:name}", response_class=Response, responses=schemas.DOWNLOAD)
def get_data(request: Request, name: Name, query: Annotated[ReadQuery, Query()]) -> Response:
    """Row-major little-endian bytes, or a file. The index may also hold lists of positions."""
    return download(request, queries.Read.of(tensor=name, index=query.index), query.format)


@router.put("/v1/data/{name:name}", response_model=schemas.Metadata, openapi_extra=UPLOAD)
def put_data(request: Request, name: Name, query: Annotated[PutQuery, Query()]) -> Response:
    """Create or replace a tensor, atomically."""
    attrs = None if query.attrs is None else json_object(query.attrs.encode(), "attrs")
    options = {"name": name, "ttl": query.ttl, "device": query.device, "attrs": attrs}
    return _upload(request, name, query, copies.Put, "data", **options)


@router.patch("/v1/data/{name:name}", response_model=schemas.Metadata, openapi_extra=UPLOAD)
def write_region(request: Request, name: Name, query: Annotated[PatchQuery, Query()]) -> Response:
    """Write a region, once the whole body has arrived."""
    return _upload(request, name, query, in_place.Copy, "source", tensor=name, index=query.index)


@router.post("/v1/data/{name:name}", response_model=schemas.Metadata, openapi_extra=UPLOAD)
def append_rows(request: Request, name: Name, query: Annotated[RawQuery, Query()]) -> Response:
    """Append rows, once the whole body has arrived."""
    return _upload(request, name, query, in_place.Append, "source", tensor=name)


def _upload(
    request: Request,
    name: str,
    /,
    query: RawQuery,
    operation: type[Operation[Handle]],
    operand: str,
    **arguments: Any,
) -> Response:
    body = Body(request)

    def apply() -> Response:
        arguments[operand], notes = contents(body, query)
        if notes.attrs and operation is copies.Put and arguments["attrs"] is None:
            arguments["attrs"] = notes.attrs
        built = operation.of(if_version=if_version(request, name), **arguments)
        return metadata(apply_once(request, built))

    return body.feed(apply, json_bytes=0)


def contents(body: Body, query: RawQuery) -> tuple[Array | Stream, Notes]:
    if query.shape is not None and query.dtype is not None:
        layout, described = _raw_layout(query.dtype, query.shape)
        body.expect(layout.nbytes, described)
        return body.data(layout, 0), NO_NOTES
    if query.shape is not None or query.dtype is not None:
        raise InvalidArgument("raw bytes need both ?shape= and ?dtype=, and an .npy file neither")
    try:
        header = npy.read_header(body.read)
        stream = npy.stream(header, body.rest)
    except InvalidArgument as error:
        raise InvalidArgument(f"{error} (raw bytes need both ?shape= and ?dtype=)") from None
    body.expect(stream.layout.nbytes, _described(stream.layout))
    return body.at_hand(stream), header.notes


@lru_cache(maxsize=256)
def _raw_layout(dtype: str, shape: str) -> tuple[Layout, str]:
    layout = contiguous(dtypes.resolve(dtype), _shape(shape))
    return layout, _described(layout)


def _described(layout: Layout) -> str:
    return f"shape {layout.shape} of {layout.dtype}"


def _shape(text: str) -> tuple[int, ...]:
    """`2,3`, also as Python prints it. No sizes at all mean no dimensions."""
    inner = text.strip().removeprefix("(").removeprefix("[").removesuffix(")").removesuffix("]")
    sizes = inner.strip().removesuffix(",").split(",") if inner.strip() else []
    if not all(re.fullmatch(r"\s*-?\d{1,30}\s*", size, re.ASCII) for size in sizes):
        raise InvalidArgument(f"shape must be integers between commas, not {quote(text)}")
    return integers([int(size) for size in sizes])


def download(request: Request, read: queries.Read, format: Format) -> Response:
    engine = engine_of(request)
    if format == "raw" and (small := engine.read_small(read.tensor, read.index, SMALL_BYTES)):
        handle, array = small
        headers = _headers(handle, handle.layout, format)
        if is_unconditional(request):
            plain = [(name.encode(), value.encode()) for name, value in headers.items()]
            return Reply(array.tobytes(), 200, *plain)
        return Download(request, array.nbytes, arrays.as_bytes(array).data, headers)
    take = partial(engine.snapshot, read.tensor, read.index, engine.lock_timeout)
    try:
        snapshot = take()  # it parks while a writer is at work
    except WouldBlock:
        snapshot = in_thread(request, take)
    try:
        layout = snapshot.layout
        headers = _headers(snapshot.handle, layout, format)
        if format == "json":
            text = in_thread(request, _as_json, snapshot)
            return Download(request, len(text), memoryview(text), headers)
        head = _file_header(snapshot, format)
        chunks = itertools.chain([head] if head else [], snapshot.stream().chunks())
        seek = partial(_chunks_from, head, snapshot) if _is_view(snapshot, read) else None
        return Download(request, len(head) + layout.nbytes, chunks, headers, snapshot, seek)
    except BaseException:
        snapshot.close()
        raise


def _headers(handle: Handle, layout: Layout, format: Format) -> dict[str, str]:
    return {
        "content-type": "application/json" if format == "json" else "application/octet-stream",
        "accept-ranges": "bytes",
        "cache-control": "no-store",
        "etag": etag(handle.version),
        protocol.SHAPE: ",".join(map(str, layout.shape)),
        protocol.DTYPE: layout.dtype.name,
    }


def _file_header(snapshot: Snapshot, format: Format) -> bytes:
    layout = snapshot.layout
    if format == "safetensors":
        notes = Notes(attributes.from_text(snapshot.handle.attrs))
        return safetensors.header({str(snapshot.handle.name): layout}, {}, notes, extended=False)[0]
    return npy.header(layout.dtype, layout.shape) if format == "npy" else b""


def _is_view(snapshot: Snapshot, read: queries.Read) -> bool:
    """Whether its array is the result itself: not gathered from, and not on another node."""
    gathers = any(isinstance(item, np.ndarray) for item in read.index or ())
    return type(snapshot) is Snapshot and not gathers


def _chunks_from(head: bytes, snapshot: Snapshot, position: int) -> Iterator[Chunk]:
    yield head[position:]
    array = snapshot.array
    first, skipped = divmod(max(position - len(head), 0), array.itemsize)
    step = max(MiB // array.itemsize, 1)
    for start in range(first, array.size, step):
        yield arrays.as_bytes(copying.read(array, start, start + step))[skipped:].data
        skipped = 0


def _as_json(snapshot: Snapshot) -> bytes:
    literals.check_list_size(snapshot.layout, MAX_JSON_ELEMENTS)
    array = snapshot.copy_to(arrays.private(snapshot.layout))
    snapshot.close()
    return f"{_nested_lists(array)}\n".encode()


def _nested_lists(array: Array) -> str:
    """In pieces, since the encoder holds the GIL and other requests must run."""
    if array.size <= _JSON_PIECE_ELEMENTS:
        return json.dumps(literals.to_json(array), separators=(",", ":"))
    if step := _JSON_PIECE_ELEMENTS // array[0].size:
        starts = range(0, len(array), step)
        return f"[{','.join(_nested_lists(array[at : at + step])[1:-1] for at in starts)}]"
    return f"[{','.join(map(_nested_lists, array))}]"
