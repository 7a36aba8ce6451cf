import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.limits import MAX_INT64, GiB, MiB
from tensorwell_core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("value", "nbytes"),
    [
        (0, 0),
        (4096, 4096),
        ("4096", 4096),
        (" 12 B ", 12),
        ("8G", 8 * GiB),
        ("8 GiB", 8 * GiB),
        ("8Gi", 8 * GiB),
        ("512m", 512 * MiB),
        ("0.5T", 512 * GiB),
        ("1.1K", 1126),
        ("2kB", 2000),
        ("1.5gb", 1_500_000_000),
        ("4.35MB", 4_350_000),
        (str(MAX_INT64), MAX_INT64),
    ],
)
def test_parse(value, nbytes):
    assert parse_size(value) == nbytes


@pytest.mark.parametrize(
    "value",
    [
        *(True, None, 1.5, float("nan"), b"8G", -1, 1 << 63),
        *("", "G", "-1G", "nan", "inf", "1e9", "1,5G", "1.5", "1.5B", "8iB", "8 gigs", "50%"),
        *("1G 2M", "8E", "\N{ARABIC-INDIC DIGIT EIGHT}G", pytest.param("9" * 10_000, id="long")),
    ],
)
def test_refused(value):
    with pytest.raises(InvalidArgument, match="size") as refusal:
        parse_size(value)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1 KiB"), (MiB - 1, "1 MiB"), (3 * GiB // 2, "1.5 GiB")],
)
def test_format(nbytes, text):
    assert format_size(nbytes) == text


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1 << 62))
def test_what_is_printed_parses_to_nearly_the_same(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.05)
