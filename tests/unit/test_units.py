import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.base.units import (
    MAX_SIZE_BYTES,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("512Mi", 512 * 2**20),
        ("512MiB", 512 * 2**20),
        (" 512 mib ", 512 * 2**20),
        ("512M", 512_000_000),
        ("2G", 2_000_000_000),
        ("2gb", 2_000_000_000),
        ("1.5Gi", 3 * 2**29),
        (".5Ti", 2**39),
        ("1.1G", 1_100_000_000),
        ("0.1Ki", 103),
        ("1048576", 2**20),
        ("129e6", 129_000_000),
        ("100B", 100),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_write_them(text: str, size_bytes: int) -> None:
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    ("text", "way_out"),
    [
        ("512m", "Write 512Mi or 512M"),
        ("1.5", "as in 1.5Gi"),
        ("1,5Gi", "point for decimals"),
        ("-1Gi", "negative"),
        ("1e30", "too large"),
        ("2 gigs", "like 512Mi"),
        ("1Gi512Mi", "like 512Mi"),
        ("nan", "like 512Mi"),
        ("", "like 512Mi"),
    ],
)
def test_a_wrong_size_is_refused_with_the_way_out(text: str, way_out: str) -> None:
    with pytest.raises(ValueError, match=way_out):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("2m", 120),
        ("500ms", 0.5),
        ("1h30m", 5400),
        ("1h 30m 5s", 5405),
        ("1.5h", 5400),
        ("10 minutes", 600),
        ("1d", 86400),
        ("2.5", 2.5),
        ("0", 0),
    ],
)
def test_durations_are_read_as_people_write_them(text: str, seconds: float) -> None:
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-5s", "1h30", "30m1h", "1s1s", "5x", "1:30", "inf"])
def test_a_wrong_duration_is_refused_with_the_way_out(text: str) -> None:
    with pytest.raises(ValueError, match="like 500ms"):
        parse_duration(text)


def test_a_duration_beyond_a_float_is_refused() -> None:
    with pytest.raises(ValueError, match="too long"):
        parse_duration("1e999s")


@pytest.mark.parametrize("text", ["512Mi", "1.5Gi", "2G", "1Ki", "1234567", "0"])
def test_sizes_are_written_in_the_units_that_people_use(text: str) -> None:
    assert format_size(parse_size(text)) == text


@pytest.mark.parametrize("text", ["500ms", "90s", "10m", "2h", "0s"])
def test_durations_are_written_in_the_units_that_people_use(text: str) -> None:
    assert format_duration(parse_duration(text)) == text


@given(st.integers(0, MAX_SIZE_BYTES))
def test_a_written_size_is_exact(size_bytes: int) -> None:
    assert parse_size(format_size(size_bytes)) == size_bytes


@given(st.floats(0, allow_infinity=False))
def test_a_written_duration_is_exact(seconds: float) -> None:
    assert parse_duration(format_duration(seconds)) == seconds
