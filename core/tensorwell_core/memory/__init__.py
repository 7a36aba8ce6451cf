"""Files, mappings and locks: the only code that needs Linux."""
