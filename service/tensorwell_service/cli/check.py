"""`check`."""

from dataclasses import asdict

import typer

from tensorwell_core.sizes import format_size
from tensorwell_service.cli import output
from tensorwell_service.cli.output import AsJson, counted
from tensorwell_service.cli.target import Target, on_target

_CHECK_SECONDS = 3600.0


@on_target
def check(target: Target, as_json: AsJson = False) -> None:
    """The store may be in use meanwhile. The exit status is 1 if data has been lost."""
    with output.working("checking"):
        if target.url:
            with target.service() as service:
                report = service.json("POST", "/v1/check", timeout=_CHECK_SECONDS)
        else:
            from tensorwell_core.store import fsck

            with target.insides() as insides:
                report = asdict(fsck.check(insides))
    if as_json:
        output.print_json(report)
    else:
        for verdict in ("repaired", "damaged"):
            for sentence in report[verdict]:
                print(f"{verdict}: {output.printable(sentence)}")
        counts = ", ".join(counted(report[f"{n}s"], n) for n in ("tensor", "group", "storage"))
        verdict = "data has been lost" if report["damaged"] else "no damage"
        print(f"checked {counts}: {verdict}, {format_size(report['reclaimed_bytes'])} reclaimed")
    if report["damaged"]:
        raise typer.Exit(1)
