"""Sizes and durations as people write them, in model files and in flags."""

import math
import re
from fractions import Fraction

MAX_SIZE_BYTES = 2**63 - 1

_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,3})?"
_TERM = re.compile(rf"({_NUMBER})\s*([A-Za-z]*)\s*")

_BINARY: dict[str, int] = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTP", 1)}
_DECIMAL: dict[str, int] = {letter: 1000**power for power, letter in enumerate("KMGTP", 1)}
_BYTES = dict.fromkeys(("", "b", "byte", "bytes"), 1) | {
    unit.lower() + ending: scale
    for unit, scale in (_BINARY | _DECIMAL).items()
    for ending in ("", "b")
}
_SECONDS = {
    unit: Fraction(scale_ms, 1000)
    for units, scale_ms in (
        ("ms msec millisecond milliseconds", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
    )
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes, rounded up. Ki, Mi, Gi count in 1024s and K, M, G in 1000s, with or without a B."""
    text = text.strip()
    match = _TERM.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise ValueError(
            f"{text!r} is not a size. {_slip(text)}Write it like 512Mi, 1.5Gi or 2G, or in bytes."
        )
    number, unit = match.groups()
    if unit == "m":
        raise ValueError(
            f"{text!r} is ambiguous: m means mebibytes to Docker and thousandths of a byte to "
            f"Kubernetes. Write {number}Mi or {number}M."
        )
    scale = _BYTES[unit.lower()]
    size = Fraction(number) * scale
    if scale == 1 and size.denominator != 1:
        raise ValueError(f"{text!r} is not a whole number of bytes. Add a unit, as in {number}Gi.")
    if size > MAX_SIZE_BYTES:
        raise ValueError(f"{text!r} is too large a size. Check the number and its unit.")
    return math.ceil(size)


def parse_duration(text: str) -> float:
    """Seconds. Units add up from large to small, as in 1h30m; a plain number is seconds."""
    text = text.strip()
    terms, at = [], 0
    while match := _TERM.match(text, at):
        terms.append((Fraction(match[1]), match[2].lower()))
        at = match.end()
    if len(terms) == 1 and not terms[0][1]:
        terms = [(terms[0][0], "s")]
    scales = [_SECONDS[unit] for _, unit in terms if unit in _SECONDS]
    if not terms or at < len(text) or len(set(scales)) < len(terms) or scales != _falling(scales):
        raise ValueError(
            f"{text!r} is not a duration. {_slip(text)}Write it like 500ms, 90s, 2m or 1h30m."
        )
    try:
        return float(sum(number * _SECONDS[unit] for number, unit in terms))
    except OverflowError:
        raise ValueError(f"{text!r} is too long a duration. Check the number.") from None


def format_size(size_bytes: int) -> str:
    """The shortest text, of at most three decimals, that `parse_size` takes back exactly."""
    spellings = []
    for unit, scale in (*reversed(_BINARY.items()), *reversed(_DECIMAL.items())):
        thousandths, rest = divmod(size_bytes * 1000, scale)
        if size_bytes >= scale and not rest:
            number = f"{thousandths // 1000}.{thousandths % 1000:03}".rstrip("0").rstrip(".")
            spellings.append(number + unit)
    return min((*spellings, str(size_bytes)), key=len)


def format_duration(seconds: float) -> str:
    """Text that `parse_duration` takes back exactly."""
    for unit in ("h", "m", "s", "ms"):
        count = round(Fraction(seconds) / _SECONDS[unit])
        if 0 < count < 10**9 and float(count * _SECONDS[unit]) == seconds:
            return f"{count}{unit}"
    return f"{seconds!r}s" if seconds else "0s"


def _falling(scales: list[Fraction]) -> list[Fraction]:
    return sorted(scales, reverse=True)


def _slip(text: str) -> str:
    if text.startswith("-"):
        return "It cannot be negative. "
    return "Use a point for decimals, and nothing between thousands. " if "," in text else ""
