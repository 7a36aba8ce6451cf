"""What the workloads that every store can do need from one."""

from typing import Protocol

from tensorwell_core.dtypes import Array


class Client(Protocol):
    """The arrays are flat float32, so a peer that keeps only bytes need not keep a shape."""

    def put(self, name: str, array: Array) -> None:
        """Store a copy, and free what the name held before."""

    def get(self, name: str) -> Array:
        """A usable array, by the cheapest way that the system has."""


class GroupClient(Protocol):
    def put_group(self, name: str, arrays: dict[str, Array]) -> None: ...

    def get_group(self, name: str) -> dict[str, Array]: ...
