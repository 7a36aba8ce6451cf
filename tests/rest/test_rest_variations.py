"""Input as people and their tools really write it works as the clean form does."""

import codecs
import io
import json
import sys

import numpy as np
import pytest
from bodies import GRID, get, in_pieces, npy, ok, put

CLEAN = json.dumps({"name": "é", "shape": [2, 3]}, indent=2, ensure_ascii=False).encode()


def test_dtype_aliases(http):
    aliases = {
        "float32": ["FP32", "torch.float32", "float", "np.float32", " Float32 ", "F32"],
        "int32": ["int", "torch.int"],
        "int64": ["long", "I64"],
        "float16": ["half"],
        "bfloat16": ["BF16"],
        "float64": ["double"],
    }
    for dtype, spellings in aliases.items():
        for spelled in spellings:
            made = http.post("/v1/tensors", json={"shape": [1], "dtype": spelled})
            uploaded = http.put("/v1/data/x", params={"shape": 0, "dtype": spelled})
            assert made.json()["dtype"] == uploaded.json()["dtype"] == dtype


def test_sizes(http):
    for spelled, nbytes in {"8K": 8192, "16 KiB": 16384, "0.5m": 1 << 19, "1MB": 10**6}.items():
        put(http, "x", GRID)
        reserved = ok(http.post("/v1/tensors/x:reserve", json={"nbytes": spelled}))
        assert reserved.json()["capacity"] == nbytes


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        pytest.param(CLEAN, "application/x-www-form-urlencoded", id="curl's default type"),
        pytest.param(CLEAN, "text/plain;charset=UTF-8", id="fetch's default type"),
        pytest.param(CLEAN, None, id="no type"),
        pytest.param(codecs.BOM_UTF8 + CLEAN, "application/json", id="a BOM"),
        pytest.param(CLEAN.replace(b"\n", b"\r\n") + b"\r\n", "application/json", id="CRLF"),
        pytest.param(b'{"name":"\\u00e9","shape":[2,3],"dtype":null}', None, id="escapes, null"),
        pytest.param([CLEAN[:14], CLEAN[14:]], None, id="chunks that split a character"),
    ],
)
def test_json(http, body, content_type):
    headers = {"content-type": content_type} if content_type else {}
    made = ok(http.post("/v1/tensors", content=body, headers=headers), 201).json()
    assert (made["name"], made["shape"], made["dtype"]) == ("é", [2, 3], "float32")


def test_pythons_spelling_of_numbers_that_are_not_finite(http):
    ok(http.post("/v1/tensors:tensor", content='{"name": "x", "data": [NaN, -Infinity]}'), 201)
    assert http.get("/v1/data/x?format=json").json() == ["nan", "-inf"]


def test_shapes_and_indices_in_a_query(http):
    for shape in ["3,4", "3, 4", "(3, 4)", "[3,4]", "3,4,"]:
        ok(http.put("/v1/data/x", params={"shape": shape, "dtype": "f32"}, content=GRID.tobytes()))
        np.testing.assert_array_equal(get(http, "x"), GRID)
    np.testing.assert_array_equal(get(http, "x", index=" 0 : 2 , ::2 ,"), GRID[0:2, ::2])
    for shape in ["", "()"]:
        ok(http.put("/v1/data/x", params={"shape": shape, "dtype": "int8"}, content=b"\7"))
        assert get(http, "x").tolist() == 7


def test_a_version_whose_quotes_the_shell_ate(http):
    version = str(put(http, "x", GRID)["version"])
    ok(http.get("/v1/data/x", headers={"if-none-match": version}), 304)
    ok(http.delete("/v1/tensors/x", headers={"if-match": version}), 204)


def version_3(array):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, (3, 0))
    return file.getvalue()


@pytest.mark.parametrize(
    "file",
    [npy(GRID), npy(np.asfortranarray(GRID)), npy(GRID.astype(">f4")), version_3(GRID)],
    ids=["plain", "Fortran order", "big-endian", "version 3"],
)
def test_npy_files_in_chunks_that_split_elements(http, file):
    ok(http.put("/v1/data/x", content=in_pieces(file)))
    ok(http.post("/v1/data/x", content=in_pieces(file)))
    np.testing.assert_array_equal(get(http, "x"), np.vstack([GRID, GRID]), strict=True)


def test_a_large_upload_in_fortran_order_needs_no_temporary_folder(serve):
    refusing = "import tempfile; tempfile.tempdir = '/proc/none'\n"
    start = refusing + "from tensorwell_service.cli import main; main()"
    server = serve(command=[sys.executable, "-c", start])
    array = np.arange(3 << 20, dtype="float32").reshape(1024, -1)
    with server.http() as http, server.connect() as store:
        ok(http.put("/v1/data/x", content=npy(np.asfortranarray(array))))
        np.testing.assert_array_equal(store.read("x"), array)
