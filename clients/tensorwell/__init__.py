"""A dict of PyTorch-like tensors in shared memory.

Start with `open` for a store on this host, or with `connect` or `aconnect` for a service.
"""

from tensorwell._async import (
    AsyncBatch,
    AsyncDraft,
    AsyncGroup,
    AsyncRecords,
    AsyncStore,
    AsyncTensor,
    aconnect,
)
from tensorwell._async_table import AsyncReader, AsyncTable
from tensorwell._batch import Batch, Pending
from tensorwell._draft import Draft
from tensorwell._group import Group
from tensorwell._modules.live import LiveModule
from tensorwell._record_packing import records
from tensorwell._records import Records
from tensorwell._rows import Rows
from tensorwell._store import Store, connect, open
from tensorwell._table import Table
from tensorwell._table_handle import TableInfo
from tensorwell._table_reader import Reader
from tensorwell._tensor import Tensor
from tensorwell._tensor_info import TensorInfo
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    TensorwellError,
    Timeout,
    Unauthorized,
    Unavailable,
)
from tensorwell_core.handle import Holder, Limit, Usage
from tensorwell_core.kernels.summary import Stats
from tensorwell_core.operations.tree import Branch, Tree
from tensorwell_core.table.results import ReaderStatus, TableStatus

__all__ = [
    "AlreadyExists",
    "AsyncBatch",
    "AsyncDraft",
    "AsyncGroup",
    "AsyncReader",
    "AsyncRecords",
    "AsyncStore",
    "AsyncTable",
    "AsyncTensor",
    "Batch",
    "Branch",
    "Conflict",
    "DType",
    "Draft",
    "Group",
    "Holder",
    "InvalidArgument",
    "Limit",
    "LiveModule",
    "NotFound",
    "OutOfMemory",
    "Pending",
    "Reader",
    "ReaderStatus",
    "Records",
    "Rows",
    "Stats",
    "Store",
    "Table",
    "TableInfo",
    "TableStatus",
    "Tensor",
    "TensorInfo",
    "TensorwellError",
    "Timeout",
    "Tree",
    "Unauthorized",
    "Unavailable",
    "Usage",
    "aconnect",
    "connect",
    "open",
    "records",
]
