"""Between a store and files. A path is the caller's, also when the store is remote."""
