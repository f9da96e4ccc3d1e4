"""One node's copy of the audit records, with their budgets, and those that await a write.

Records are stored in pages, as events are. Each page belongs to one account: whose token it was,
whose model it was about, and whether it was refused. An account that is past its budget loses its
oldest pages, and if all together are past theirs, the largest accounts do. A flood therefore pushes
out only its own kind. What an account has lost is counted in a page of its own.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mesh.events.audit import DROPPED, MERGED, Actor, AuditRecord, Token

ACCOUNT_BYTES = 256 * 1024
TOTAL_BYTES = 4 * 2**20
TOLD_APART = 64  # The different records of an account that can await a write.
_NAMES_LIKE_A_RECORD = 5  # So many of the models that one names take the room of another.
WAITING_ACCOUNTS = 256
PAUSE_S = 5.0  # Between two writes of one account's waiting records, so that repeats are merged.
_TRIMMED_TO = 0.9  # Of a budget, so that not every write is followed by a deletion.
_ALIKE_BYTES = 4096  # Of accounts that differ by less, the one with the oldest page loses first.

AuditPage = tuple[AuditRecord, ...]  # Of one account, and never empty.


class Account(NamedTuple):
    is_refused: bool = False
    token: str = ""  # Empty for all tokens that prove neither an admin nor an owner.
    actor: str = ""
    owner: str = ""

    @classmethod
    def of(cls, record: AuditRecord) -> "Account":
        """Anyone can be refused any model, so only the admin's refusals go by the model's owner."""
        actor, is_refused = record.actor, bool(record.refused)
        token = actor.token if actor.token in (Token.ADMIN, Token.OWNER) else ""
        owner = "" if is_refused and token != Token.ADMIN else record.owner
        return cls(is_refused, token, actor.owner, owner)

    def counting(self, act: str, count: int, at: float, detail: str = "") -> AuditRecord:
        actor, refused = Actor(self.token, self.actor), "VARIOUS" * self.is_refused
        return AuditRecord(at, act, actor, "", self.owner, detail, refused, count)


def paged(records: Iterable[AuditRecord]) -> list[AuditPage]:
    by_account: dict[Account, list[AuditRecord]] = {}
    for record in records:
        by_account.setdefault(Account.of(record), []).append(record)
    return list(map(tuple, by_account.values()))


def _room_taken(records: Iterable[AuditRecord]) -> int:
    return sum(1 + len(record.owners) // _NAMES_LIKE_A_RECORD for record in records)


class Waiting:
    """The records that no transaction of a change has carried. Repeats are merged into one."""

    def __init__(self) -> None:
        self.sealed: dict[
            Account, AuditPage
        ] = {}  # These never change, so a write may be repeated.
        self._open: dict[Account, dict[AuditRecord, AuditRecord]] = {}
        self._unlogged: Counter[AuditRecord] = Counter()
        self._sealed_at: dict[Account, float] = {}

    def __iter__(self) -> Iterator[AuditRecord]:
        pages = (*self.sealed.values(), *(each.values() for each in self._open.values()))
        return (record for page in pages for record in page)

    def add(self, record: AuditRecord) -> bool:
        """Returns whether it is to be logged now. If not, `seal` returns its count later."""
        account, kind = Account.of(record), replace(record, at=0.0, count=0)
        accounts = len(self._open) + len(self.sealed)
        if is_crowded := account not in self._open and accounts >= WAITING_ACCOUNTS:
            account = Account(account.is_refused)
        alike = self._open.setdefault(account, {})
        if kind not in alike and not is_crowded and _room_taken(alike) < TOLD_APART:
            alike[kind] = record
            return True
        if kind not in alike:
            kind = account.counting(MERGED, 0, 0.0, "more calls than could be told apart")
        first = alike.get(kind) or replace(kind, at=record.at)
        alike[kind] = replace(first, count=first.count + record.count)
        self._unlogged[kind] += record.count
        return False

    def seal(self, now: float, is_last: bool = False) -> list[AuditRecord]:
        """Makes a page for each account whose turn has come, and returns the repeats to log."""
        self._sealed_at = {a: at for a, at in self._sealed_at.items() if 0 <= now - at < PAUSE_S}
        repeats = []
        for account in list(self._open):
            if is_last or not (account in self.sealed or account in self._sealed_at):
                alike, self._sealed_at[account] = self._open.pop(account), now
                self.sealed[account] = (*self.sealed.get(account, ()), *alike.values())
                for kind in alike.keys() & self._unlogged.keys():
                    repeats.append(replace(alike[kind], count=self._unlogged.pop(kind)))
        return repeats


class AuditLog:
    def __init__(self) -> None:
        self.waiting = Waiting()
        self.lost: dict[bytes, AuditPage] = {}  # What etcd has lost, for the planner to write back.
        self._pages: dict[bytes, AuditPage] = {}
        self._sizes: dict[Account, dict[bytes, int]] = {}  # Of the pages that hold records.
        self._tallies: dict[Account, set[bytes]] = {}  # The pages that count dropped ones.
        self._held: Counter[Account] = Counter()
        self._has_grown = False

    def page_names(self) -> set[bytes]:
        return set(self._pages)

    def pages(self) -> list[AuditPage]:
        return [*self._pages.values(), *self.lost.values(), tuple(self.waiting)]

    def put(self, name: bytes, page: AuditPage, size_bytes: int) -> None:
        """Takes a page that etcd holds."""
        self.drop(name)
        self.lost.pop(name, None)
        self._pages[name], account = page, Account.of(page[0])
        if self.waiting.sealed.get(account) == page:
            del self.waiting.sealed[account]
        if page[0].act == DROPPED:
            self._tallies.setdefault(account, set()).add(name)
        else:
            self._sizes.setdefault(account, {})[name] = size_bytes
            self._held[account] += size_bytes
            self._has_grown = True

    def drop(self, name: bytes) -> None:
        if (page := self._pages.pop(name, None)) is None:
            return
        account = Account.of(page[0])
        if page[0].act == DROPPED:
            self._tallies[account].remove(name)
            if not self._tallies[account]:
                del self._tallies[account]
        else:
            self._held[account] -= self._sizes[account].pop(name)
            if not self._sizes[account]:
                del self._sizes[account], self._held[account]

    def distrust(self) -> None:
        """etcd has lost records. Each page counts as lost until etcd turns out to have it."""
        self.lost |= self._pages
        for name in self.page_names():
            self.drop(name)

    def surplus(self) -> list[bytes]:
        """Names the pages that are past a budget."""
        if not self._has_grown:
            return []
        held = self._held.copy()
        names: list[bytes] = []
        left: dict[Account, list[bytes]] = {}

        def oldest_last(account: Account) -> list[bytes]:
            if account not in left:
                left[account] = sorted(self._sizes[account], key=self._age, reverse=True)
            return left[account]

        def take(account: Account) -> int:
            names.append(name := oldest_last(account).pop())
            held[account] -= (size_bytes := self._sizes[account][name])
            return size_bytes

        def rank(account: Account) -> tuple[int, tuple[float, bytes], Account]:
            return -(held[account] // _ALIKE_BYTES), self._age(oldest_last(account)[-1]), account

        for account in [each for each, size_bytes in held.items() if size_bytes > ACCOUNT_BYTES]:
            while held[account] > ACCOUNT_BYTES * _TRIMMED_TO:
                take(account)
        if (total_bytes := held.total()) > TOTAL_BYTES:
            heapq.heapify(largest := [rank(account) for account in +held])
            while total_bytes > TOTAL_BYTES * _TRIMMED_TO:
                total_bytes -= take(account := heapq.heappop(largest)[2])
                if held[account]:
                    heapq.heappush(largest, rank(account))
        self._has_grown = bool(names)
        return names

    def dropping(self, names: Iterable[bytes]) -> tuple[set[bytes], list[AuditPage]]:
        """Returns the pages to delete with these, and the new counts to write in their place.
        An account that is left with no record hands its count to the one that is nobody's."""
        gone = self._pages.keys() & set(names)
        counted: dict[Account, list[AuditRecord]] = {}
        for account in {Account.of(self._pages[name][0]) for name in gone}:
            heir = account if self._sizes[account].keys() - gone else Account(account.is_refused)
            tallies = self._tallies.get(account, set()) | self._tallies.get(heir, set())
            for name in (self._sizes[account].keys() & gone) | (tallies - gone):
                counted.setdefault(heir, []).extend(self._pages[name])
            gone |= tallies
        return gone, [
            (heir.counting(DROPPED, sum(r.count for r in records), max(r.at for r in records)),)
            for heir, records in counted.items()
        ]

    def _age(self, name: bytes) -> tuple[float, bytes]:
        return self._pages[name][-1].at, name
