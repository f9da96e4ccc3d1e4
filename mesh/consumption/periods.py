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
    if since > today:
        raise ValueError(f"the period has not begun: it begins on {since}, and it is {today} (UTC)")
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


def kept(stored: Collection[str], today: date) -> set[str]:
    """Returns the stored days and months that stay. One goes only when enough later ones are stored
    and over, so neither a period in the future nor a jump of this clock pushes any out."""
    months = {period for period in stored if period == month_of(period)}
    past_days = sorted(day for day in set(stored) - months if day < str(today))
    past_months = sorted(month for month in months if month < month_of(str(today)))
    return set(stored) - {*past_days[:-DAYS_KEPT], *past_months[:-MONTHS_KEPT]}


def first_day_kept(stored: Collection[str], today: date) -> str:
    """Returns the day before which no figure would be kept, or "" while there is room for all."""
    days = sorted(day for day in stored if day != month_of(day) and day < str(today))
    return days[-DAYS_KEPT] if len(days) >= DAYS_KEPT else ""
