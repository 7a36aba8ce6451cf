"""Completing a command line in bash, zsh and fish.

Typer's own scripts expand or evaluate what is offered, and anyone with a token chooses names. Here
the shell hands over its line, and takes back plain text.
"""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

import typer

from tensorwell_core.errors import TensorwellError
from tensorwell_service.cli.commands import COMMANDS, command_first, load_command

_SCRIPTS = {
    "bash": """\
_tensorwell() {
    mapfile -t COMPREPLY < <("$1" __complete "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
}
complete -o default -F _tensorwell tensorwell""",
    "zsh": """\
_tensorwell() {
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    local -a offers=(${(f)"$($words[1] __complete $line 2>/dev/null)"})
    compadd -a offers || _files
}
compdef _tensorwell tensorwell""",
    "fish": """\
function __tensorwell_offers
    set -l line (commandline --current-process --cut-at-cursor | string collect)
    tensorwell __complete $line 2>/dev/null | string match '*'
    or __fish_complete_path (commandline --current-token)
end
complete --command tensorwell --no-files --arguments '(__tensorwell_offers)'""",
}

_PATIENCE_SECONDS = 2.0
_TAKE_NAMES = ("name", "names", "prefix")
# For each open quote, what is special within it, and how bash is told that it is not.
_ESCAPES = {
    "": [(r"[^\w./@+,:=-]", r"\\\g<0>")],
    "'": [("'", r"'\\''")],
    '"': [(r'["$`\\]', r"\\\g<0>"), ("!", r'"\\!"')],
}


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument()]) -> None:
    """In bash or zsh, add this to the start-up file: source <(tensorwell completion SHELL)

    In fish: tensorwell completion fish | source
    """
    print(_SCRIPTS[shell])


def complete(line: str, bash_word: str | None = None) -> None:
    """Print what the last word of `line` could become. Bash quotes nothing by itself."""
    (_, *words, typed), open_quote = _split(line)
    offers: Iterable[str] = ()
    with suppress(TensorwellError, OSError, typer.TyperException):
        offers = _offers(words, typed)
    for offer in offers:
        if offer.startswith(typed):
            rest = offer.removeprefix(typed)
            print(offer if bash_word is None else bash_word + _escaped(rest, open_quote))


def _split(line: str) -> tuple[list[str], str]:
    """The words, of which the last may be empty or unfinished, and the quote that it left open."""
    for closer in ("", "'"):
        with suppress(ValueError):
            return _words(line, closer), closer
    return _words(line, '"'), '"'


def _words(line: str, closer: str) -> list[str]:
    return [word.removesuffix("\0") for word in shlex.split(f"{line}\0{closer}")]


def _escaped(text: str, open_quote: str) -> str:
    for special, replacement in _ESCAPES[open_quote]:
        text = re.sub(special, replacement, text)
    return text


def _offers(words: list[str], typed: str) -> Iterable[str]:
    if command_first([*words, "?"])[0] == "?":
        return ["--help", "--version"] if typed.startswith("-") else COMMANDS
    words = command_first(words)
    if words[0] not in COMMANDS:
        return ()
    command = load_command(words[0])
    context = command.make_context(words[0], words[1:], resilient_parsing=True)
    options = [item for item in command.get_params(context) if item.param_type_name == "option"]
    if "--" not in words:
        for option in options:
            if words[-1] in option.opts and not option.is_flag:
                return _choices(option, context)
        if typed.startswith("-"):
            return [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
    for argument in command.params:
        is_given = context.get_parameter_source(argument.name).name == "COMMANDLINE"
        if argument.param_type_name == "argument" and (argument.nargs < 0 or not is_given):
            if argument.name not in _TAKE_NAMES:
                return _choices(argument, context)
            names = _names(context.params, typed)
            return _folded([name for name in names if "--" in words or not name.startswith("-")])
    return ()


def _choices(parameter: Any, context: Any) -> list[str]:
    return [item.value for item in parameter.shell_complete(context, "")]


def _names(flags: dict[str, Any], prefix: str) -> list[str]:
    from tensorwell_service.cli.target import Target

    given = {name: os.path.expandvars(text) for name, text in flags.items() if type(text) is str}
    given.pop("disk_dir", None)  # pressing a key must not make a store
    if re.search("[$`]", given.get("url", "")):  # only the shell knows where that leads
        return []
    with Target.of(given).open(timeout=_PATIENCE_SECONDS) as store:
        names = [str(entry.name) for entry in (*store.list_groups(prefix), *store.list(prefix))]
        return names + [table.name for table in store.list_tables(prefix)]


def _folded(names: list[str]) -> list[str]:
    """As with files: each only up to the first slash after they begin to differ."""
    start = len(os.path.commonprefix(names))  # noqa: RUF071 (names are not paths)
    return sorted({name[: name.find("/", start) + 1 or None] for name in names})
