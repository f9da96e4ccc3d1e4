"""How much work a node takes on, and how it shares that between models or connections."""

from typing import NamedTuple

_TIMES_FREE = 7


class Sharer(NamedTuple):
    """One caller's use of a model or a connection, in a mesh that tells its callers apart."""

    caller: str
    of: str


class Shares:
    """A limit of which no holder can take all.

    Each may hold only as much as is still free. A model that is hot or hung stops at half of the
    limit, two at a third each, and there is always room for the next.

    Where callers are told apart, each holds its own share of a model. All of one caller's shares
    together stop at seven eighths of what the others leave, however many models it calls.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: dict[str | Sharer, int] = {}
        self._callers: dict[str, int] = {}

    def held(self, holder: str | Sharer) -> int:
        return self._held.get(holder, 0)

    def held_by(self, caller: str) -> int:
        return self._callers.get(caller, 0)

    def leaves_room(self, holder: str | Sharer, amount: int) -> bool:
        """Whether the holder's caller would leave enough for the others."""
        own = self.held_by(holder.caller) if type(holder) is Sharer else 0
        return not own or own + amount <= _TIMES_FREE * (self.limit - self.total - amount)

    @property
    def has_spare(self) -> bool:
        """Whether there is room for work that nobody waits for."""
        return self.total < self.limit // 4

    def claim(self, holder: str | Sharer, amount: int) -> bool:
        """Takes `amount` for a holder, if its share allows. Returns whether it did."""
        free, held = self.limit - self.total, self._held.get(holder, 0)
        if self.total and (amount > free or held >= free):
            return False
        if type(holder) is Sharer:
            if not self.leaves_room(holder, amount):
                return False
            self._count(holder.caller, amount)
        self.total += amount
        self._held[holder] = held + amount
        return True

    def take(self, holder: str | Sharer, amount: int) -> None:
        """Takes `amount` even beyond the holder's share, for what is in memory already."""
        self.total += amount
        self._held[holder] = self._held.get(holder, 0) + amount
        if type(holder) is Sharer:
            self._count(holder.caller, amount)

    def give_back(self, holder: str | Sharer, amount: int) -> None:
        self.total -= amount
        if left := self._held.pop(holder, 0) - amount:
            self._held[holder] = left
        if type(holder) is Sharer:
            self._count(holder.caller, -amount)

    def _count(self, caller: str, change: int) -> None:
        if left := self._callers.pop(caller, 0) + change:
            self._callers[caller] = left
