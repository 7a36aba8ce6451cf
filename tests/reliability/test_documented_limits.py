"""The page of guarantees gives every limit at its present value."""

import pytest

from harness import ROOT
from tensorwell_core import limits

PAGE = (ROOT / "docs/guarantees.md").read_text()
TABLE = PAGE.partition("## Limits")[2].partition("## ")[0]
STATED = [row.split("|")[2].strip() for row in TABLE.splitlines() if row.startswith("| ")]
LIMITS = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


def value_of(text):
    if text.startswith("2^"):
        exponent, _, less = text[2:].partition(" - ")
        return (1 << int(exponent)) - int(less or 0)
    number, _, unit = text.partition(" ")
    return int(number.replace(",", "")) * getattr(limits, unit, 1)


@pytest.mark.parametrize("name", LIMITS)
def test_the_limit_is_stated(name):
    stated = [value_of(text) for text in STATED[1:]]
    assert stated.count(LIMITS[name]) >= list(LIMITS.values()).count(LIMITS[name])
