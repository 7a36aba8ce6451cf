"""The store as a read-only Zarr v3 hierarchy."""
