from workflows.peers import peer  # noqa: F401
