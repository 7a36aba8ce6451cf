"""The `tensorwell` command."""

import sys

import typer

from tensorwell_core.errors import TensorwellError
from tensorwell_service.cli import serve

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve.serve)


@app.callback()
def tensorwell() -> None:
    """Tensors in shared memory."""


def main() -> None:
    try:
        app()
    except TensorwellError as error:
        sys.exit(f"tensorwell: {error}")
