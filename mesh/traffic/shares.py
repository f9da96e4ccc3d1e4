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
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: dict[str | Sharer, int] = {}

    def held(self, holder: str | Sharer) -> int:
        return self._held.get(holder, 0)

    @property
    def has_spare(self) -> bool:
        """Whether there is room for work that nobody waits for."""
        return self.total < self.limit // 4

    def claim(self, holder: str | Sharer, amount: int) -> bool:
        """Takes `amount` for a holder, if its share allows. Returns whether it did."""
        free, held = self.limit - self.total, self._held.get(holder, 0)
        if self.total and (amount > free or held >= free):
            return False
        self.total += amount
        self._held[holder] = held + amount
        return True

    def take(self, holder: str | Sharer, amount: int) -> None:
        """Takes `amount` even beyond the holder's share, for what is in memory already."""
        self.total += amount
        self._held[holder] = self._held.get(holder, 0) + amount

    def give_back(self, holder: str | Sharer, amount: int) -> None:
        self.total -= amount
        if left := self._held.pop(holder, 0) - amount:
            self._held[holder] = left


class CallerShares(Shares):
    """Shares whose holders may be `Sharer`s, so that each caller holds its own share of a model.

    All of one caller's shares together stop at seven eighths of what the others leave, however many
    models it calls.
    """

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._callers: dict[str, int] = {}

    def held_by(self, caller: str) -> int:
        return self._callers.get(caller, 0)

    def leaves_room(self, holder: str | Sharer, amount: int) -> bool:
        """Whether the holder's caller would leave enough for the others."""
        own = self.held_by(holder.caller) if type(holder) is Sharer else 0
        return not own or own + amount <= _TIMES_FREE * (self.limit - self.total - amount)

    def claim(self, holder: str | Sharer, amount: int) -> bool:
        if is_taken := self.leaves_room(holder, amount) and super().claim(holder, amount):
            self._count(holder, amount)
        return is_taken

    def take(self, holder: str | Sharer, amount: int) -> None:
        super().take(holder, amount)
        self._count(holder, amount)

    def give_back(self, holder: str | Sharer, amount: int) -> None:
        super().give_back(holder, amount)
        self._count(holder, -amount)

    def _count(self, holder: str | Sharer, change: int) -> None:
        if type(holder) is Sharer and (left := self._callers.pop(holder.caller, 0) + change):
            self._callers[holder.caller] = left
