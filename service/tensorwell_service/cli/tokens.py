"""`token`, and its commands `create`, `list` and `revoke`."""

from contextlib import closing
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import typer

import tensorwell as tw
from tensorwell_core.store.directory import read_note
from tensorwell_service.cli import output
from tensorwell_service.cli.commands import Misuse, refuse_blanks
from tensorwell_service.cli.output import AsJson
from tensorwell_service.cli.target import Target, on_target
from tensorwell_service.tokens import Grant, id_of

_PROBE_SECONDS = 10.0


@on_target
def token(
    target: Target,
    action: Annotated[
        str | None, typer.Argument(metavar="[create|list|revoke]", show_default=False)
    ] = None,
    which: Annotated[str | None, typer.Argument(metavar="[ID]", show_default=False)] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the new token's names start with.")
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="The new token may only read.")
    ] = False,
    ttl: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When the new token expires.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Alone, it prints the service's own token, where the store's directory can be read.

    `create --prefix team/` makes a token that reaches only those names, and prints it last: the
    store keeps just its hash. `list` shows such tokens, and `revoke` ends one, by its id or itself.
    """
    refuse_blanks({"prefix": prefix})
    if action != "create" and (prefix or read_only or ttl is not None):
        raise Misuse("--prefix, --read-only and --ttl are for `token create`")
    match action, which:
        case None, _:
            _print_own(target, as_json)
        case "create", None if prefix:
            _create(target, prefix, read_only, ttl, as_json)
        case "create", _:
            raise Misuse("`token create` needs --prefix, such as --prefix team/")
        case "list", None:
            _list(target, as_json)
        case "revoke", str(which):
            _revoke(target, id_of(which), as_json)
        case _:
            raise Misuse("give `token`, `token create`, `token list` or `token revoke ID`")


def _print_own(target: Target, as_json: bool) -> None:
    path = target.path
    if not target.has_store:
        raise tw.NotFound(f"there is no store in {path}; on the service's host, name it with --dir")
    if target.url and _served_store(target.url, target.ca) != read_note(path, "id"):
        raise tw.NotFound(
            f"{target.url} does not serve the store in {path}; on the service's host, name its "
            "directory with --dir"
        )
    found = read_note(path, "token")
    if not found:
        raise tw.NotFound(f"{path} has no token that this user can read; serve makes one")
    if as_json:
        output.print_json({"token": found})
    else:
        print(found)


def _create(target: Target, prefix: str, read_only: bool, ttl: float | None, as_json: bool) -> None:
    with target.tokens() as tokens:
        grant, secret = tokens.create(prefix, read_only, ttl)
    if as_json:
        output.print_json(msgspec.structs.asdict(grant) | {"token": secret})
        return
    until = f", until {_when(grant.expires)}" if grant.expires else ""
    output.tell(
        f"token {grant.id} may {_rights(grant)} the names that start with {grant.prefix!r}"
        f"{until}; it is shown only now"
    )
    print(secret)


def _list(target: Target, as_json: bool) -> None:
    with target.tokens() as tokens:
        grants = tokens.in_force()
    if as_json:
        output.print_json(msgspec.to_builtins(grants))
        return
    rows = [(it.id, it.prefix, _rights(it), _when(it.created), _when(it.expires)) for it in grants]
    output.print_table(("ID", "PREFIX", "MAY", "CREATED", "EXPIRES"), rows)


def _revoke(target: Target, token_id: str, as_json: bool) -> None:
    with target.tokens() as tokens:
        tokens.revoke(token_id)
    if as_json:
        output.print_json({"revoked": token_id})
    else:
        print(f"revoked {token_id}")


def _rights(grant: Grant) -> str:
    return "read" if grant.read_only else "read and write"


def _when(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    return datetime.fromtimestamp(seconds, UTC).astimezone().isoformat(" ", "seconds")


def _served_store(url: str, ca: str | None) -> object:
    from tensorwell._http.connection import Connection

    with closing(Connection(url, _PROBE_SECONDS, ca)) as connection:
        return connection.json("GET", "/healthz", seconds=0).get("store")
