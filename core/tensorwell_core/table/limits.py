"""What a table may be asked for. docs/tables.md lists these for users."""

from tensorwell_core.limits import GiB

MAX_ROWS = 1 << 32
MAX_FIELDS = 4096
MAX_RESULT_ROWS = 1 << 20
MAX_RESULT_BYTES = GiB
MAX_READERS = 128
MAX_READER_NAME_BYTES = 128
MAX_PRIORITY = 1e298  # so that the priorities of the longest table have a finite sum
MAX_RECEIPTS = 2048
