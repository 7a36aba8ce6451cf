"""The `tensorwell` command: how it starts, and how it ends."""

import io
import os
import signal
import sys
from typing import NoReturn

import typer

from tensorwell_core.errors import TensorwellError
from tensorwell_service.cli.commands import dispatch
from tensorwell_service.cli.output import tell

_BY_SIGNAL = 128


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which cleans up as Ctrl-C does."""


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed, as with >&-
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if (stop := status - _BY_SIGNAL) in (signal.SIGINT, signal.SIGTERM):
        # A shell ends its loop or script only if the signal itself ended the command.
        signal.signal(stop, signal.SIG_DFL)
        signal.raise_signal(stop)
    try:
        sys.stdout.flush()
    except OSError:  # it would fail once more, and loudly, as the interpreter exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit status."""
    try:
        if arguments[:1] == ["__complete"]:
            from tensorwell_service.cli.completion import complete

            complete(*arguments[1:])
        else:
            dispatch(arguments)
        sys.stdout.flush()
    except typer.Exit as leaving:
        return leaving.exit_code
    except KeyboardInterrupt as stop:
        return _BY_SIGNAL + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        return _BY_SIGNAL + signal.SIGPIPE
    except typer.TyperException as error:
        tell(" ".join(error.format_message().split()))
        return error.exit_code
    except (TensorwellError, OSError, MemoryError) as error:
        tell(_explained(error))
        return 1
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated
