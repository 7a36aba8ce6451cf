"""What takes part: how each is started, and the best way to call it."""
