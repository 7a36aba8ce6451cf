"""The commands. Only the one that runs is imported, so each pays for no other's libraries."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

PROGRAM = "tensorwell"

# For each command, the module with the function of that name, and what it does.
COMMANDS = {
    "serve": ("serve", "Run the service."),
    "ls": ("ls", "List tensors and groups."),
    "info": ("ls", "Describe a tensor or a group."),
    "put": ("put", "Store one tensor from a file or standard input."),
    "get": ("get", "Print a tensor, or a part of it."),
    "attrs": ("attributes", "Print or replace the attributes of a name."),
    "mv": ("rm", "Rename a tensor, a group or a table."),
    "rm": ("rm", "Delete tensors and groups."),
    "history": ("history", "List the versions that a group keeps."),
    "link": ("history", "Give a group another name."),
    "rollback": ("history", "Return a group to an earlier version."),
    "load": ("put", "Store a checkpoint or another file."),
    "save": ("get", "Write a tensor or a group to a file."),
    "backup": ("backups", "Write the whole store to a folder."),
    "restore": ("backups", "Bring a backup back into an empty store."),
    "usage": ("accounting", "Show how much memory the store uses."),
    "du": ("accounting", "Show what each name and prefix takes."),
    "holders": ("accounting", "Show which processes and leases keep memory."),
    "limit": ("accounting", "Show the limits on prefixes, or set one."),
    "token": ("tokens", "Print the service's token, or manage the tokens of prefixes."),
    "check": ("check", "Verify the store, and reclaim what has no owner."),
    "doctor": ("doctor", "Examine this host's memory and access to the store."),
    "nodes": ("nodes", "List the members of a cluster, or remove one."),
    "leave": ("nodes", "Take a stopped node's store out of its cluster."),
    "completion": ("completion", "Print the script that completes commands and names."),
}

_PLACES = ("--dir", "--url", "--token", "--ca", "--disk-dir")
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Misuse(typer.TyperException):
    """The command line is wrong, whatever the store holds."""

    exit_code = 2


def refuse_blanks(flags: Mapping[str, object]) -> None:
    """An unset shell variable must not lead to some other store, or to no disk directory."""
    for name, value in flags.items():
        if isinstance(value, str) and not value.strip():
            raise Misuse(f"--{name.replace('_', '-')} is empty")


def load_command(name: str) -> Any:
    module, summary = COMMANDS[name]
    function = getattr(import_module(f"{__package__}.{module}"), name)
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, help=f"{summary}\n\n{inspect.getdoc(function) or ''}")(function)
    return typer.main.get_command(app)


def command_first(arguments: list[str]) -> list[str]:
    """`--url U ls` as `ls --url U`, so that an alias can name a store."""
    count = 0
    while count < len(arguments) and arguments[count].partition("=")[0] in _PLACES:
        count += 1 if "=" in arguments[count] else 2
    return arguments[count : count + 1] + arguments[:count] + arguments[count + 1 :]


def dispatch(arguments: list[str]) -> None:
    app = typer.Typer(cls=_Commands, add_completion=False, rich_markup_mode=None)
    app.callback(context_settings=_SETTINGS)(_tensorwell)
    program = typer.main.get_command(app)
    with program.make_context(PROGRAM, command_first(arguments) or ["--help"]) as context:
        program.invoke(context)


class _Commands(TyperGroup):
    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(str(name)), rest


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        raise typer.Exit


def _tensorwell(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tensors in shared memory.

    Commands work on a store's directory (--dir) or on a service (--url). With neither, they take
    TENSORWELL_URL, then TENSORWELL_DIR, then your own folder in /dev/shm.
    """
