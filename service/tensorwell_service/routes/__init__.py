"""The routes. They carry operations to the engine, and hold no rules of their own."""

from tensorwell_core.table import consuming  # noqa: F401 (a batch knows the operations so far)
