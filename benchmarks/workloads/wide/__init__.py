"""Every operation, written once for Tensorwell and once for the libraries that it is held to."""
