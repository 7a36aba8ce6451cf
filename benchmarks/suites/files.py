"""Files and backups, beside the safetensors library."""

from collections.abc import Iterator

from benchmarks.cases import Case, Pace, System, no_server, race
from benchmarks.systems.ours import EMBEDDED
from benchmarks.workloads import files
from tensorwell_core.limits import KiB, MiB

_SAFETENSORS = System("safetensors", no_server, ("safetensors",))
_FEW = Pace(rounds=3, calls=1)


def cases(quick: bool) -> Iterator[Case]:
    nbytes = 16 * KiB if quick else MiB
    ours = EMBEDDED.unstarted()
    for verb in ("load", "save", "backup", "restore"):
        peer = files.their_load if verb in ("load", "restore") else files.their_save
        theirs = _SAFETENSORS.doing(peer, nbytes)
        name = f"{verb} of a checkpoint with {files.MEMBERS} tensors"
        yield race(name, ours.doing(files.ours, verb, nbytes), [theirs], None, pace=_FEW)
