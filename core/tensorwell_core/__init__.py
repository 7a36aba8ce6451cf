"""Dtypes, layouts, operations, shared memory and the store. Nothing here knows HTTP."""
