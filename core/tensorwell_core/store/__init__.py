"""The embedded store: all of its state is in one directory, which any process may open."""
