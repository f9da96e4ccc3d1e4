"""Days and months in UTC, written as 2026-03-09 and 2026-03, and how long their totals are kept."""

from calendar import monthrange
from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

DAYS_KEPT = 62
MONTHS_KEPT = 24


class Span(NamedTuple):
    since: date
    until: date  # The last day that counts.
    periods: tuple[str, ...]  # The days and months that make it up.


def day_at(at: float) -> date:
    return datetime.fromtimestamp(at, UTC).date()


def month_of(day: str) -> str:
    return day[:7]


def end_of_month(day: date) -> date:
    return day.replace(day=monthrange(day.year, day.month)[1])


def span(since: date | None, until: date | None, today: date) -> Span:
    """By default it is the present month, or that of `until`. It is cut to the months that are
    kept. Raises `ValueError` if it is empty, or needs days that are no longer kept."""
    until = min(until or today, today)
    since = since or until.replace(day=1)
    if since > until:
        raise ValueError(f"the period begins on {since}, after its end on {until} (UTC)")
    year, month = divmod(today.year * 12 + today.month - MONTHS_KEPT, 12)
    if until < (oldest := date(year, month + 1, 1)):
        raise ValueError(f"figures are kept for {MONTHS_KEPT} months, which begin on {oldest}")
    since = day = max(since, oldest)
    periods = []
    while day <= until:
        if day.day == 1 and min(end_of_month(day), today) <= until:
            periods.append(month_of(str(day)))
            day = end_of_month(day)
        elif (today - day).days < DAYS_KEPT:
            periods.append(str(day))
        else:
            raise ValueError(
                f"single days are kept for {DAYS_KEPT} days, and {day} is older. "
                f"Ask for the whole of {month_of(str(day))}."
            )
        day += timedelta(days=1)
    return Span(since, until, tuple(periods))


def kept(stored: Collection[str]) -> set[str]:
    """Returns the latest of the stored days and months. It takes no time, so a node with a wrong
    clock cannot erase the history."""
    months = {period for period in stored if period == month_of(period)}
    return {*sorted(set(stored) - months)[-DAYS_KEPT:], *sorted(months)[-MONTHS_KEPT:]}


def first_day_kept(stored: Collection[str]) -> str:
    """Returns the day before which no figure would be kept, or "" while there is room for all."""
    days = sorted(period for period in stored if period != month_of(period))
    return days[-DAYS_KEPT] if len(days) >= DAYS_KEPT else ""
