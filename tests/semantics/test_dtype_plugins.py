"""Dtypes from a package, found through a real entry point. This process never has the package."""

import os

import numpy as np
import pytest

import tensorwell as tw
from harness import run_python
from semantics.support import refused

PACKAGE = """
import ml_dtypes, numpy as np, tensorwell as tw

RGB = tw.DType("rgb", np.dtype([("r", "u1"), ("g", "u1"), ("b", "u1")]), b"\\xff\\x00\\xff")
E3M4 = tw.DType("float8_e3m4", np.dtype(ml_dtypes.float8_e3m4), b"\\x78", "float")
INT4 = tw.DType("int4", np.dtype(ml_dtypes.int4), b"\\x07", "int")
IMPOSTOR = tw.DType("float32", np.dtype("V4"), b"fake")
"""
ENTRY_POINTS = """
[tensorwell.dtypes]
broken = pixels_that_are_missing:RGB
rgb = pixels:RGB
float8_e3m4 = pixels:E3M4
int4 = pixels:INT4
float32 = pixels:IMPOSTOR
"""
USES = """
import pixels

def refusal(call):
    try:
        call()
    except tw.InvalidArgument as error:
        return str(error)

for store in (tw.open(sys.argv[1]), tw.connect(*sys.argv[2:], shared_memory=False)):
    fill = pixels.RGB.fill
    x = store.empty_strided((2,), (2,), dtype="rgb")
    assert x.dtype == pixels.RGB.numpy and x.resize_(4).tobytes() == fill * 4
    x[1] = np.array((1, 2, 3), x.dtype)
    x[2] = 0
    assert x.view(2, 2).t().clone().tobytes() == fill + bytes(3) + b"\\1\\2\\3" + fill
    assert x.stats() == tw.Stats(4, None, None, None, 2, 0)
    assert store.put("image", x.numpy()).digest() == x.digest()
    x[0] = x.numpy(copy=True)[1]
    x[3] = (4, 5, 6)
    assert x.tolist() == [(1, 2, 3), (1, 2, 3), (0, 0, 0), (4, 5, 6)]
    store.save("image", file := pixels.__file__ + ".npy")
    assert np.load(file).dtype == x.dtype
    assert store["image"].digest() == store.load(file, "image").digest()
    assert store.empty(5, dtype=pixels.RGB, device="meta").nbytes == 15
    for convert in (lambda: x.to("float32"), lambda: x.copy_(np.ones(4)), lambda: x.append_(1)):
        assert "cannot be converted" in refusal(convert)
    assert "cannot be converted" in refusal(lambda: x.to("meta").to("float32"))
    assert "opaque" in refusal(lambda: x.fill_(1))

    y = store.empty(3, dtype="float8_e3m4")
    y[:2] = [1.5, 2.5]
    assert y.stats() == tw.Stats(3, 1.5, 2.5, 2, 1, 1)
    assert y[:2].to("bfloat16").to("int4").to(y).to("complex32").tolist() == [1, 2]
    assert "overflows int4" in refusal(lambda: store.full(1, 8, dtype="int4"))
    assert store.empty(2, dtype="int4").assign_(0, -8).stats() == tw.Stats(2, -8, 7, -0.5, 1, 0)

    assert store.ones(1, dtype="float32").item() == 1
    unknown = refusal(lambda: store.empty(1, dtype="broken"))
    assert "pixels_that_are_missing" in unknown and "float32 is taken" in unknown
"""


@pytest.fixture
def installed(tmp_path):
    """The environment of a process that has the package."""
    (tmp_path / "pixels.py").write_text(PACKAGE)
    info = tmp_path / "pixels-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pixels\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_a_server_with_the_package(serve, installed):
    server = serve(env=installed)
    run_python(USES, server.directory, server.url, server.token, env=installed)

    with server.http() as http:
        created = http.post("/v1/tensors", json={"name": "x", "shape": [2], "dtype": "rgb"})
        assert (created.json()["dtype"], created.json()["nbytes"]) == ("rgb", 6)
        assert http.get("/v1/data/x").content == b"\xff\x00\xff" * 2

    for store in (tw.open(server.directory), server.connect(shared_memory=False)):
        with store:
            assert [(info.name, info.nbytes) for info in store.list()] == [("image", 12), ("x", 6)]
            for use in (store.get, store.read):
                with refused("unknown dtype 'rgb'.*install that package"):
                    use("image")
            with refused("unknown dtype 'rgb'.*install that package"):
                store.empty(1, dtype="rgb")


def test_a_server_without_the_package(http, server, installed):
    program = """
        mapped, remote = (tw.connect(*sys.argv[1:], shared_memory=way) for way in (True, False))
        mapped.empty(2, dtype="rgb", name="x")
        for call in (lambda: remote.empty(2, dtype="rgb"), lambda: remote["x"].numpy()):
            try:
                call()
            except tw.InvalidArgument as error:
                print(error)
    """
    errors = run_python(program, server.url, server.token, env=installed).splitlines()
    assert ["unknown dtype 'rgb'" in error for error in errors] == [True, True]

    assert [item["dtype"] for item in http.get("/v1/tensors").json()["items"]] == ["rgb"]
    for response in (
        http.get("/v1/data/x"),
        http.post("/v1/tensors/x:resize", json={"shape": [9]}),
    ):
        assert response.is_client_error
        assert "install that package" in response.json()["detail"]
    assert http.delete("/v1/tensors/x").is_success


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("My Type", np.dtype("V1"), b"a"), "name"),
        (("a", np.dtype("V1"), b"a", "number"), "kind"),
        (("a", np.dtype("V2"), b"a"), "fill of 2 bytes"),
        (("a", np.dtype(object), bytes(8)), "plain"),
        (("a", np.dtype(("u1", 3)), b"abc"), "plain"),
        (("a", np.dtype(">u2"), b"ab"), "little-endian"),
    ],
)
def test_a_wrong_definition_is_refused(arguments, cause):
    with refused(cause):
        tw.DType(*arguments)
