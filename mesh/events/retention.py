"""Cuts events into pages, and decides which pages of an act are past its budget."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from mesh import humanize
from mesh.sources import without_credentials
from mesh.state import Event

KEPT = 500  # Events of each act,
KEPT_BYTES = 96 * 1024  # or as many as fit in this.
PAGE_EVENTS = 64
PAGE_BYTES = 32 * 1024
_REASON_LENGTH = 4000
_NOISY_SHARE = 0.1  # Of an act's budget. A subject that has more loses its pages first.
_CLOCKS_DIFFER_S = 60.0

Page = tuple[Event, ...]  # Of one act, oldest first, and never empty.


def storable(event: Event) -> Event:
    """Returns the event with a reason of bounded length that holds no credentials of a URL."""
    reason = humanize.shortened(without_credentials(event.reason), _REASON_LENGTH)
    return event if reason == event.reason else replace(event, reason=reason)


def in_order(events: Iterable[Event]) -> list[Event]:
    """Sorts events by time. Ties are broken in the same way on every node."""
    by_time = sorted(events, key=attrgetter("at"))  # Far faster, and it leaves little to do.
    return sorted(by_time, key=attrgetter("at", "model", "node", "act", "reason"))


def size_bytes(event: Event) -> int:
    return 24 + len((event.model + event.node + event.act + event.reason).encode())


def worth_writing(events: Iterable[Event], written: Counter[str]) -> list[Event]:
    """Only counts the events of an act whose budget one call has filled with those that it has
    `written`. More would only push those out, and every node would have to read them first."""
    kept = []
    alike: dict[tuple[str, str, str], list[Event]] = {}  # By their act, and who may read them.
    for event in events:
        if written[event.act] < KEPT:
            kept.append(event)
        else:
            alike.setdefault((event.act, event.private_to, event.owner), []).append(event)
    for first, *others in alike.values():
        reason = f"{len(others) + 1} more models of one call, which triton-mesh audit names"
        kept.append(replace(first, model="", reason=reason) if others else first)
    return kept


def paged(events: Iterable[Event]) -> Iterator[Page]:
    """Yields the pages to store, with no more of an act than its budget would keep."""
    by_act: dict[str, list[Event]] = {}
    for event in in_order(events):
        by_act.setdefault(event.act, []).append(event)
    for of_act in by_act.values():
        page: list[Event] = []
        room = PAGE_BYTES
        for event in of_act[-KEPT:]:
            if len(page) == PAGE_EVENTS or (page and size_bytes(event) > room):
                yield tuple(page)
                page, room = [], PAGE_BYTES
            page.append(event)
            room -= size_bytes(event)
        yield tuple(page)


def surplus(pages: Mapping[bytes, Page], now: float) -> list[bytes]:
    """Names the pages of one act to delete: first the older ones of noisy models and nodes, and
    then the oldest. What stays fills the budget, and exceeds it by less than a page."""

    def age(name: bytes) -> tuple[float, bytes]:
        at = pages[name][-1].at
        return (at if at < now + _CLOCKS_DIFFER_S else 0.0), name  # A clock was wrong.

    oldest_first, dropped = sorted(pages, key=age), []
    noisy = _noisy([pages[name] for name in oldest_first])
    sizes = {name: sum(map(size_bytes, page)) for name, page in pages.items()}
    count, total_bytes = sum(map(len, pages.values())), sum(sizes.values())
    for place in sorted(range(len(pages)), key=lambda place: place not in noisy):
        name = oldest_first[place]
        count, total_bytes = count - len(pages[name]), total_bytes - sizes[name]
        if count < KEPT and total_bytes < KEPT_BYTES:
            break
        dropped.append(name)
    return dropped


def horizon(pages: Iterable[Page]) -> float:
    """Returns the time up to which an act's budget has no room for events, or 0 if it has."""
    pages = list(pages)
    events = [event for page in pages for event in page]
    is_full = len(events) >= KEPT or sum(map(size_bytes, events)) >= KEPT_BYTES
    return min(page[-1].at for page in pages) if is_full else 0.0


def _noisy(oldest_first: Sequence[Page]) -> set[int]:
    """Finds the pages whose every subject has had its share of the budget in later pages."""
    shares: Counter[str] = Counter()
    found = set()
    for place, page in reversed(list(enumerate(oldest_first))):
        if all(shares[event.model or event.node] >= KEPT_BYTES * _NOISY_SHARE for event in page):
            found.add(place)
        for event in page:
            shares[event.model or event.node] += max(size_bytes(event), KEPT_BYTES // KEPT)
    return found
