"""Byte counts as people write and read them."""

import re

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_INT64

_PREFIXES = "KMGTPE"
_SIZE = re.compile(
    r"(?P<whole>\d{1,20})(?:\.(?P<fraction>\d{1,20}))? *"
    rf"(?:(?P<prefix>[{_PREFIXES}])(?P<suffix>I|IB|B|)|B|)",
    re.ASCII,
)


def parse_size(value: int | str) -> int:
    """Bytes. `8G`, `8Gi` and `8 GiB` are binary and `8GB` is decimal, in any letter case."""
    nbytes = _parse_text(value) if isinstance(value, str) else value
    if not isinstance(nbytes, int) or isinstance(nbytes, bool):
        raise InvalidArgument(
            f"a size is a whole number of bytes, or text such as '512M', '8 GiB' or '1.5GB', "
            f"not {quote(value)}"
        )
    if not 0 <= nbytes <= MAX_INT64:
        problem = "is negative" if nbytes < 0 else "overflows 64 bits"
        raise InvalidArgument(f"the size {quote(value)} {problem}")
    return nbytes


def _parse_text(text: str) -> int | None:
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        return None
    whole, fraction, prefix, suffix = match.groups("")
    if not prefix:
        return None if fraction else int(whole)
    unit = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1)
    return int(int(whole + fraction) * unit // 10 ** len(fraction))


def format_size(nbytes: int) -> str:
    """Binary units with at most one decimal, such as `1.5 GiB`."""
    amount, unit = float(nbytes), "B"
    for prefix in _PREFIXES:
        if round(abs(amount), 1) < 1024:
            break
        amount, unit = amount / 1024, f"{prefix}iB"
    number = f"{amount:.1f}".removesuffix(".0")
    return f"{number} {unit}"
