"""Founding a cluster in etcd, or bringing one of format 1 up to format 2.

Format 2 adds `members/` and `floor`. A record of format 1 stays as it is until its name is put
again, and `Record.decode` reads it. A node of format 1 can neither join format 2 nor read its
records, so it cannot replace them.
"""

import json
import os

from tensorwell_core.errors import Unavailable
from tensorwell_service.cluster import keys
from tensorwell_service.cluster.etcd import Clause, Etcd
from tensorwell_service.cluster.roster import Enrolment, Roster

FORMAT_VERSION = 2


def establish(etcd: Etcd) -> str:
    """The value of the `identity` key, which an emptied etcd would not have."""
    while True:
        [found] = etcd.read(etcd.get("identity"))
        if not found:
            _write(etcd, os.urandom(16).hex(), [etcd.is_at("identity", 0)])
            continue
        [identity] = found
        cluster = json.loads(str(identity.value))
        if cluster["format"] == FORMAT_VERSION:
            return str(identity.value)
        if cluster["format"] > FORMAT_VERSION:
            raise Unavailable("a newer Tensorwell made this cluster: upgrade this node")
        if urls := ", ".join(node.url for node in Roster.read(etcd).answering()):
            raise Unavailable(
                f"an older Tensorwell runs this cluster at {urls}: stop all of its nodes, and this "
                "one then upgrades the cluster"
            )
        unchanged = [etcd.is_at("identity", identity.revision), etcd.none_under("nodes/")]
        _write(etcd, cluster["id"], unchanged)


def _write(etcd: Etcd, cluster_id: str, conditions: list[Clause]) -> None:
    """One transaction changes the format, and what comes before it can be done again."""
    entries, revision = etcd.scan("blobs/")
    # Format 1 knew its members only while they ran, and its versions were revisions.
    for holder in {entry.key.split("/")[2] for entry in entries if entry.key.count("/") == 2}:
        etcd.keep(f"members/{holder}", Enrolment().encode())
    identity = json.dumps({"format": FORMAT_VERSION, "id": cluster_id})
    steps = [etcd.put("identity", identity), etcd.put("floor", keys.of_version(revision))]
    etcd.transact(steps, conditions)
