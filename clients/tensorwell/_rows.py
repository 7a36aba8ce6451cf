"""Rows that came out of a table."""

from typing import TYPE_CHECKING

from tensorwell import _interop
from tensorwell_core import arrays
from tensorwell_core.dtypes import Array

if TYPE_CHECKING:
    import torch


class Rows(dict[str, Array]):
    """For each field, an array with the rows first. `len(rows.ids)` counts the rows."""

    ids: Array
    probabilities: Array | None = None
    """From `sample`: the chance that one draw had of giving each row."""
    attempts: Array | None = None
    """From `take`: how often each row has been given out, this time included."""
    missed: int = 0
    """From `take`: the rows that were overwritten since the reader's last, before it had them."""

    def torch(self) -> dict[str, "torch.Tensor"]:
        """Tensors on the same memory. Lent rows are copied, since no tensor is read-only."""
        return {
            key: _interop.to_torch(
                array if array.flags.writeable else array.copy(), arrays.layout_of(array)
            )
            for key, array in self.items()
        }

    def __repr__(self) -> str:
        return f"Rows({len(self.ids)} of {', '.join(self)})"
