"""`tensorwell serve`, whose flags are the fields of `Settings`."""

import inspect
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from tensorwell_service.cli.commands import Misuse, refuse_blanks
from tensorwell_service.settings import Settings


def serve(**flags: Any) -> None:
    """Each flag is also a variable: --disk-dir is TENSORWELL_DISK_DIR."""
    given = {name: value for name, value in flags.items() if value is not None}
    refuse_blanks(given)
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name, message = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        origin = "" if name in given else f" (from TENSORWELL_{name.upper()})"
        raise Misuse(f"--{name.replace('_', '-')}{origin}: {message}") from None
    from tensorwell_service import server  # FastAPI is slow to import, and only this needs it

    server.serve(settings)


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    is_switch = field.annotation is bool
    default = ("on" if field.default else "off") if is_switch else field.default
    option = typer.Option(
        help=field.description if default is None else f"{field.description} [default: {default}]",
        metavar=None if is_switch else name.rpartition("_")[2].upper(),
        show_default=False,
    )
    annotation: Any = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_signature = inspect.Signature([_flag(name) for name in Settings.model_fields])
serve.__signature__ = _signature  # type: ignore[attr-defined]
serve.__annotations__ = {name: flag.annotation for name, flag in _signature.parameters.items()}
