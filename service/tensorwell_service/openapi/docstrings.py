"""The docstrings under a class's fields, which Python does not keep."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise


def of_fields(owner: type) -> dict[str, str]:
    """Inherited fields included."""
    found: dict[str, str] = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("tensorwell"):
            found |= _of_module(base.__module__).get(base.__name__, {})
    return found


@cache
def _of_module(name: str) -> dict[str, dict[str, str]]:
    module = ast.parse(inspect.getsource(sys.modules[name]))
    return {node.name: _of_class(node) for node in module.body if isinstance(node, ast.ClassDef)}


def _of_class(definition: ast.ClassDef) -> dict[str, str]:
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(ast.Constant(str(text))):
                found[field] = " ".join(text.split())
    return found
