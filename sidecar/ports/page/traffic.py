"""Boils each model's figures down to the few numbers that the page shows and sorts by."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from mesh import health
from mesh.figures import UNSERVED, SparseTally, Sums
from mesh.fleet import Fleet
from mesh.health import Failing


class Calls(NamedTuple):
    """The calls of the last five minutes."""

    requests: int = 0
    errors: int = 0
    mistakes: int = 0  # Of the errors, those that were the callers' own,
    unserved: int = 0  # and those that no copy answered.
    p95_s: float = 0.0  # Of the calls that a copy answered.

    @classmethod
    def of(cls, ran: SparseTally, unserved: int = 0) -> Self:
        mistakes, p95_s = max(ran.mistakes, 0), ran.tally().quantile_s(0.95)
        return cls(ran.requests + unserved, ran.errors + unserved, mistakes, unserved, p95_s)


@dataclass(slots=True)
class FleetTraffic:
    models: dict[str, Calls] = field(default_factory=dict)
    revisions: dict[tuple[str, str], Calls] = field(default_factory=dict)  # Only in rollouts.
    failing: dict[str, Failing] = field(default_factory=dict)
    requests_by_owner: Counter[str] = field(default_factory=Counter)  # Those to its models.
    # By node that has stopped answering, the models that count with its last figures.
    out_of_date: dict[str, set[str]] = field(default_factory=dict)

    def enter(self, fleet: Fleet, model: str, sums: Sums) -> None:
        if (status := fleet.status(model)) is None:
            return
        # Other revisions may be those of a deleted model that had the same name.
        own = {r.id for r in (status.serving, status.target, *status.past) if r}
        calls = Calls.of(sums.of(own, with_shadows=False), sums.of([UNSERVED]).requests)
        if calls.requests:
            self.models[model] = calls
            self.requests_by_owner[fleet.specs[model].owner] += calls.requests
        for revision in filter(None, (status.rival, status.target) if status.rival else ()):
            self.revisions[model, revision.id] = Calls.of(sums.of([revision.id]))
        if calls.errors and (failing := health.failing(fleet, model, sums)):
            self.failing[model] = failing
