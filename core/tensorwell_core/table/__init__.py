"""Tables: a fixed number of rows in one storage, which many processes add, sample and consume.

All that a table knows is in its storage, so a call never asks the store's index. `spec`, `values`
and `results` are plain Python, for clients on any system; the rest works on the mapped memory.
"""
