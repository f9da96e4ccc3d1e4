"""Says which owner's turn it is: the one that has used least for its `share`.

This is start-time fair queueing. An owner that has been idle counts as having used as much as the
last one to be served had, so it goes next but has saved nothing up.
"""

from collections.abc import Callable

_OWNERS_KEPT = 256  # Above this, those that owe nothing are forgotten.


class Turns:
    def __init__(self, share_of: Callable[[str], float]) -> None:
        self._share_of = share_of
        self._used: dict[str, float] = {}
        self._least = 0.0

    def of(self, owner: str, after: float = 0.0) -> float:
        """The lowest goes first. `after` is what the owner will have used besides by then."""
        used = max(self._used.get(owner, 0.0), self._least)
        return used + after / self._share_of(owner) if after else used

    def take(self, owner: str, cost: float) -> None:
        self._least = self.of(owner)
        if len(self._used) > _OWNERS_KEPT and owner not in self._used:
            self._used = {name: used for name, used in self._used.items() if used > self._least}
        self.charge(owner, cost)

    def charge(self, owner: str, cost: float) -> None:
        """Adds to the cost of a turn that is under way."""
        self._used[owner] = self.of(owner, after=cost)
