"""Vineyard on its Unix socket. Objects go by their ids, which spares it the cost of names."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks.cases import Opener, System
from benchmarks.processes import Place, accepts, server
from tensorwell_core.dtypes import Array


class Vineyard:
    def __init__(self, socket: Path, ids: dict[str, int]) -> None:
        with warnings.catch_warnings(action="ignore"):  # about its use of pkg_resources
            import vineyard

        self._socket = socket
        self._connection = vineyard.connect(str(socket))
        self._ids = {name: vineyard.ObjectID(number) for name, number in ids.items()}
        self._keys: dict[str, list[str]] = {}

    @property
    def reopen(self) -> Opener["Vineyard"]:
        """For another process, which is told the ids."""
        return partial(
            _client, type(self), self._socket, {name: int(id) for name, id in self._ids.items()}
        )

    def put(self, name: str, array: Any) -> None:
        """The old object is freed, so that the next put gets memory that is already warm."""
        old, self._ids[name] = self._ids.get(name), self._connection.put(array)
        if old is not None:
            self._connection.delete(old)

    def get(self, name: str) -> Any:
        return self._connection.get(self._ids[name])

    def put_group(self, name: str, arrays: dict[str, Array]) -> None:
        """As a tuple, which Vineyard stores as one object for each member."""
        self._keys[name] = list(arrays)
        self.put(name, tuple(arrays.values()))

    def get_group(self, name: str) -> dict[str, Array]:
        return dict(zip(self._keys[name], self.get(name), strict=True))

    def close(self) -> None:
        self._connection.delete(list(self._ids.values()))
        self._connection.close()


class PicklingVineyard(Vineyard):
    """Given a dict, Vineyard pickles it: more copying, but only one object."""

    def put_group(self, name: str, arrays: dict[str, Array]) -> None:
        self.put(name, arrays)

    def get_group(self, name: str) -> dict[str, Array]:
        return dict(self.get(name))


def _client(kind: type[Vineyard], socket: Path, ids: dict[str, int]) -> closing[Vineyard]:
    return closing(kind(socket, ids))


@contextmanager
def _serve(place: Place, kind: type[Vineyard] = Vineyard) -> Iterator[Opener[Vineyard]]:
    program = distribution("vineyard-bdist").locate_file("vineyard/bdist/vineyardd")
    socket = place.memory / "vineyard.sock"
    # Its RPC port would listen on every interface.
    command = [program, "--socket", socket, "--size", "4Gi", "--meta", "local", "--rpc=false"]
    with server(command, place, partial(accepts, socket)):
        yield partial(_client, kind, socket, {})


VINEYARD = System("Vineyard", _serve, ("vineyard",))
VINEYARD_PICKLING = System(
    "Vineyard (pickled)", partial(_serve, kind=PicklingVineyard), ("vineyard",)
)
