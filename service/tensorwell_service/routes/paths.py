"""What several routes read from a request: the name in its path, and its conditions."""

import re
from typing import Annotated

from fastapi import Path
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request

from tensorwell_core.errors import InvalidArgument, quote


class _NameConvertor(PathConvertor):
    regex = r"[\s\S]*"  # "." would stop at a newline, and so take "x\n" for "x"


register_url_convertor("name", _NameConvertor())

Name = Annotated[str, Path(description="It may contain slashes.", examples=["x"])]


def if_version(request: Request) -> int | None:
    """`If-Match: "7"` asks for that version, and `If-None-Match: *` for none at all."""
    if (unless := request.headers.get("if-none-match")) is not None:
        if unless != "*" or "if-match" in request.headers:
            raise InvalidArgument("a write takes If-None-Match only as *, and without If-Match")
        return 0
    if (tag := request.headers.get("if-match")) is None:
        return None
    if not re.fullmatch(r'"?\d{1,18}"?', tag, re.ASCII):
        raise InvalidArgument(f'If-Match takes one version, such as "7", not {quote(tag)}')
    return int(tag.strip('"'))
