"""The `zarr.json` documents of arrays and groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorwell_core.documents import Document
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Shape
from tensorwell_core.names import ancestors
from tensorwell_service.zarr import seals

Attributes = Mapping[str, Any]

_FILL_VALUES = {"bool": False, "int": 0, "uint": 0, "float": "NaN", "complex": ["NaN", "NaN"]}
# These have registered names, which tensorstore knows and zarr-python does not.
_EXTENSIONS = ("bfloat16", "float8_")
_OMITTED = "tensorwell_omitted"


def of_array(
    tensor: Handle, chunk: Shape, attributes: Attributes, dims: object, seal: seals.Seal = ()
) -> Document:
    tensor.check_readable()
    data_type, fill_value = _data_type(tensor.layout.dtype)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": tensor.layout.shape,
        "data_type": data_type,
        "fill_value": fill_value,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *seals.codecs(seal)],
        "attributes": attributes,
        "dimension_names": _dimension_names(tensor.layout.shape, dims),
    }


def of_group(attributes: Attributes) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def consolidated(
    attributes: Attributes, nodes: Mapping[str, Document], omitted: Iterable[str]
) -> Document:
    """A group with all that is below it, by relative path, since HTTP has no listing.

    An array has no children in Zarr, so the names below a tensor's are omitted too.
    """
    below: dict[str, Document] = {}
    left_out = list(omitted)
    for path, node in nodes.items():
        parents = ancestors(path)
        if any(nodes[parent]["node_type"] == "array" for parent in parents if parent in nodes):
            left_out.append(path)
            continue
        for parent in parents:
            below.setdefault(parent, of_group({}))
        below[path] = node
    if left_out:
        attributes = {**attributes, _OMITTED: sorted(left_out)}
    listing = {"kind": "inline", "must_understand": False, "metadata": below}
    return of_group(attributes) | {"consolidated_metadata": listing}


def is_extension(dtype: DType) -> bool:
    """One such array would keep zarr-python from opening the group around it."""
    return dtype.name.startswith(_EXTENSIONS)


def dims_of_member(group: Attributes, key: str, ndim: int) -> object:
    """A member has no attributes. Its group's `dims` is a list by key, or one list for all."""
    dims = group.get("dims")
    if isinstance(dims, dict):
        return dims.get(key)
    is_coordinate = ndim == 1 and isinstance(dims, list) and key in dims
    return [key] if is_coordinate else dims


def _dimension_names(shape: Shape, dims: object) -> list[str]:
    """xarray needs names, and takes equal ones for one dimension: so ours include the size."""
    if isinstance(dims, list) and list(map(type, dims)) == [str] * len(shape):
        return dims
    return [f"dim_{dim}_{size}" for dim, size in enumerate(shape)]


def _data_type(dtype: DType) -> tuple[object, object]:
    """Zarr's name for it, and a fill value. No reader gets that value: no chunk is missing."""
    numpy = dtype.numpy
    if numpy.kind in "Mm":
        unit, scale = np.datetime_data(numpy)
        configuration = {"unit": unit, "scale_factor": scale}
        return {"name": f"numpy.{numpy.type.__name__}", "configuration": configuration}, "NaT"
    if numpy.kind == "U":
        return {"name": "fixed_length_utf32", "configuration": {"length_bytes": numpy.itemsize}}, ""
    if is_extension(dtype) or (numpy.isbuiltin == 1 and dtype.kind in _FILL_VALUES):
        return dtype.name, _FILL_VALUES[dtype.kind]
    raise InvalidArgument(f"Zarr has no data type for {quote(dtype.name)}; read it from /v1/data")
