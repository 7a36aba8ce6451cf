"""The backend for a store that this process reaches only through its service."""
