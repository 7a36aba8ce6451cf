"""The pages that the service serves to browsers, and the samples that they draw."""

from pathlib import Path

_STATIC = Path(__file__).parent / "static"

FILES = {
    "/": _STATIC / "dashboard.html",
    "/docs": _STATIC / "reference.html",
    "/docs/": _STATIC / "to_reference.html",
    **{f"/static/{file.name}": file for file in _STATIC.iterdir() if file.suffix != ".html"},
}
"""By the path at which each is served."""
