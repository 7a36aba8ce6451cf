"""`nodes` and `leave`."""

from typing import Annotated
from urllib.parse import quote

import typer

import tensorwell as tw
from tensorwell_core.sizes import format_size
from tensorwell_service.cli import output
from tensorwell_service.cli.commands import Misuse, refuse_blanks
from tensorwell_service.cli.output import AsJson, counted
from tensorwell_service.cli.target import Target, on_target


@on_target
def nodes(
    target: Target,
    remove: Annotated[
        str | None,
        typer.Option(metavar="ID", help="First stop counting this member, which is gone for good."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Any node can be asked. A star marks the one that was."""
    if not target.url:
        raise Misuse("only a service knows its cluster: give --url, or set TENSORWELL_URL")
    refuse_blanks({"remove": remove})
    with target.service() as service:
        if remove:
            service.json("DELETE", f"/v1/nodes/{quote(remove, safe='')}")
        found = service.json("GET", "/v1/nodes")
    silent = {"capacity": 0, "free": 0, "is_self": False, "is_silent": True}
    members = [node | {"is_silent": False} for node in found["items"]]
    members += [node | silent for node in found["silent"]]
    if as_json:
        output.print_json(members)
        return
    rows = [
        (
            str(node["id"]),
            node["url"],
            "silent" if node["is_silent"] else format_size(node["capacity"]),
            "" if node["is_silent"] else format_size(node["free"]),
            "*" if node["is_self"] else "",
        )
        for node in members
    ]
    output.print_table(("ID", "URL", "CAPACITY", "FREE", "SELF"), rows, right=("CAPACITY", "FREE"))


@on_target
def leave(target: Target, as_json: AsJson = False) -> None:
    """Its replicas and cached copies are dropped, and its local names stay."""
    from tensorwell_service.cluster.node_store import leave_cluster

    if target.url:
        raise Misuse("stop the node's service, and name its store with --dir")
    if not target.hides_a_cluster():
        raise tw.NotFound(f"there is no node of a cluster in {target.path}")
    with target.insides() as insides:
        dropped = leave_cluster(insides)
    if as_json:
        output.print_json({"dropped": dropped})
    else:
        print(f"left the cluster, and dropped {counted(dropped, 'version')}")
