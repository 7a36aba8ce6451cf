"""One array over HTTP, read by tensorstore: from our Zarr route, or as files that nginx serves."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.cases import Opener, System, handing
from benchmarks.payloads import expect_same, payload
from benchmarks.processes import LOOPBACK, Place, accepts, free_port, server
from benchmarks.systems.ours import service
from benchmarks.trials import Timed, Trial
from tensorwell_core.dtypes import Array
from tensorwell_service.zarr.chunks import fixed_shape

KvStore = dict[str, Any]


def _year_of_maps() -> Array:
    return payload(365 * 180 * 360 * 4).reshape(365, 180, 360)


def _open(kvstore: KvStore | str, **options: Any) -> Any:
    import tensorstore

    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, **options).result()


def read(kvstore: KvStore, index: tuple[int | slice, ...]) -> Iterator[Trial]:
    array, expected = _open(kvstore), _year_of_maps()[index]
    yield Timed(lambda: array[index].read().result(), lambda got: expect_same(got, expected))


@contextmanager
def _ours(place: Place) -> Iterator[Opener[KvStore]]:
    with service(place) as started, started.connect(shared_memory=True) as store:
        url = f"{started.url}/zarr-at/{store.put('x', _year_of_maps()).version}/x/"
        headers = [f"Authorization: Bearer {started.token}"]
        yield handing({"driver": "http", "base_url": url, "headers": headers})


@contextmanager
def _files(place: Place) -> Iterator[Opener[KvStore]]:
    """The same uncompressed chunks, cut beforehand and kept in memory."""
    import tensorstore

    data, port = _year_of_maps(), free_port()
    chunks = tensorstore.ChunkLayout(chunk_shape=fixed_shape(data.shape, data.itemsize))
    form = {"shape": data.shape, "dtype": data.dtype, "chunk_layout": chunks}
    _open(f"file://{place.memory}/x/", create=True, **form).write(data).result()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (place.disk / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; sendfile on; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{ listen {LOOPBACK}:{port}; root {place.memory}; }}
        }}""")
    command = ["nginx", "-p", place.disk, "-c", "nginx.conf", "-e", "stderr"]
    with server(command, place, partial(accepts, port)):
        yield handing({"driver": "http", "base_url": f"http://{LOOPBACK}:{port}/x/"})


ZARR_ROUTE = System("Tensorwell", _ours, modules=("tensorstore",))
ZARR_FILES = System("files behind nginx", _files, modules=("tensorstore",), programs=("nginx",))
