"""The routes. They carry operations to the engine, and hold no rules of their own."""
