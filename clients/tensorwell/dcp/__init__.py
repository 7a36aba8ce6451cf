"""Storage for `torch.distributed.checkpoint`: a checkpoint is a group of whole tensors."""

from tensorwell.dcp._reader import Reader
from tensorwell.dcp._writer import Writer

__all__ = ["Reader", "Writer"]
