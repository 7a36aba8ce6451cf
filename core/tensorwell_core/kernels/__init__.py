"""Loops over NumPy arrays: copies, fills, random streams and summaries."""
