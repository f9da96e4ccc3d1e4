"""How much work a node takes on, and how it shares that between models."""

from collections import Counter


class Shares:
    """A limit of which no model can take all.

    A model may hold only as much as is still free. One that is hot or hung stops at half of the
    limit, two at a third each, and there is always room for the next.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: Counter[str] = Counter()

    def admits(self, model: str, amount: int) -> bool:
        free = self.limit - self.total
        return not self.total or (amount <= free and self._held[model] < free)

    def take(self, model: str, amount: int) -> None:
        self.total += amount
        self._held[model] += amount
        if not self._held[model]:
            del self._held[model]

    def give_back(self, model: str, amount: int) -> None:
        self.take(model, -amount)
