"""torch modules on a group's memory: shared between processes, or following its versions."""
