"""What a caller may do. The engine checks every name, handle, lease and retry key against it."""

from typing import NamedTuple

from tensorwell_core.errors import Unauthorized


class Rights(NamedTuple):
    read_only: bool = False
    prefix: str = ""
    """Only names that start with this are within reach."""

    def check(self, name: str) -> None:
        if not name.startswith(self.prefix):
            raise Unauthorized(f"this token reaches only names that start with {self.prefix!r}")

    def check_write(self) -> None:
        if self.read_only:
            raise Unauthorized("this token is read-only")

    def narrowed(self, prefix: str) -> str:
        """The part of a listing that is within reach."""
        if self.prefix.startswith(prefix):
            return self.prefix
        self.check(prefix)
        return prefix

    def scoped(self, key: str) -> str:
        """A lease's id, kept apart from those of other prefixes. No client can spell a tab."""
        return f"{self.prefix}\t{key}" if self.prefix else key


ALL = Rights()
