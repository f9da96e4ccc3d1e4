"""How busy each copy is, as one entry node knows it: its own requests, and those of others."""

from collections.abc import Callable, Sequence

from mesh.traffic.routing import Holder

_SHORTEST_S = 0.05
_FAR_KEPT_S = 2.0
_REPORTS_KEPT = 65_536


class Loads:
    def __init__(self, here: str, load_here: Callable[[str], int] | None = None) -> None:
        """`load_here` gives the requests that this node's copy of a model has, from all nodes."""
        self.own: dict[tuple[str, str], int] = {}  # In flight from here, by model and node.
        self._here, self._load_here = here, load_here
        self._reports: dict[tuple[str, str], tuple[int, float]] = {}  # Others' load, until when.
        self._far: dict[str, tuple[int, float]] = {}  # A model's last one from another zone.

    def report(self, key: tuple[str, str], others: int, now: float, took_s: float) -> None:
        """A reply has said that its copy has so many requests besides the one that it answers.
        Load lasts about as long as a request does, and the report is believed for that long."""
        if len(self._reports) >= _REPORTS_KEPT:
            self._reports.clear()
        of_other_nodes = max(others + 1 - self.own.get(key, 0), 0)
        self._reports[key] = of_other_nodes, now + max(took_s, _SHORTEST_S)

    def note_far(self, key: tuple[str, str]) -> None:
        """The report that has just come is from a copy in another zone."""
        if len(self._far) >= _REPORTS_KEPT:
            self._far.clear()
        others, until = self._reports[key]
        self._far[key[0]] = others, until + _FAR_KEPT_S

    def seen_from(
        self, zone: str, model: str, holders: Sequence[Holder], now: float
    ) -> list[float]:
        """Is like `of`, but for the copies in other zones that have no report. They get too few
        requests from here to send one, so a busy zone would never learn that another is idle. They
        count as idle, unless one of them has lately reported otherwise."""
        loads = self.of(model, holders, now)
        others, until = self._far.get(model, (0, 0.0))
        for place, holder in enumerate(holders):
            if holder.zone != zone:
                own, report = self.own.get(key := (model, holder.node), 0), self._reports.get(key)
                if not (report and (own or now < report[1])):
                    loads[place] = own + (others if now < until else 0)
        return loads

    def of(self, model: str, holders: Sequence[Holder], now: float) -> list[float]:
        """Returns each copy's load. A copy with no report is taken to be as busy as the average."""
        owns, reported = [], []
        for holder in holders:
            key = model, holder.node
            owns.append(own := self.own.get(key, 0))
            if holder.node == self._here and self._load_here:
                reported.append(max(self._load_here(model) - own, 0))
            elif (report := self._reports.get(key)) and (own or now < report[1]):
                reported.append(report[0])
            else:
                reported.append(-1)
        known = [others for others in reported if others >= 0]
        usual = sum(known) / len(known) if known else 0
        pairs = zip(owns, reported, strict=True)
        return [own + (others if others >= 0 else usual) for own, others in pairs]
