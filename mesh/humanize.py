"""Numbers and long texts as they appear in reasons."""

from collections.abc import Sequence
from datetime import UTC, datetime

_GAP = " [...] "


def size(count_bytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30)):
        if abs(count_bytes) >= scale:
            return f"{count_bytes / scale:.1f} {unit}"
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if abs(count_bytes) >= scale:
            return f"{count_bytes / scale:.0f} {unit}"
    return f"{count_bytes:.0f} B"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"


def latency(seconds: float) -> str:
    if seconds >= 120:
        return duration(seconds)
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 1):.3g} ms"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def count(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{number} {noun if number == 1 else plural}"


def listed(names: Sequence[str], shown: int = 10) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")


def shortened(text: str, length: int) -> str:
    """Cuts a text in the middle, since an error names its kind first and its cause last."""
    if len(text) <= length:
        return text
    kept = (length - len(_GAP)) // 2
    return text[:kept] + _GAP + text[len(text) - kept :]
