"""Dtypes, layouts, operations, shared memory and the catalog. Nothing here knows HTTP."""
