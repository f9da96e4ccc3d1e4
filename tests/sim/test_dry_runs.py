from collections import Counter
from functools import lru_cache

from mesh.footprint import Sizing
from tests.sim.dry_runs import trial

FLEETS = 200
TRAITS = ("labels", "GPUs", "a scarce format", "a priority", "on demand", "a rollout")
FATES = ("move", "evict", "drop", "no room")


def test_a_dry_runs_verdict_matches_the_drain_that_follows(monkeypatch):
    for name in ("memory", "counts"):  # They are pure, so this only saves time.
        monkeypatch.setattr(Sizing, name, lru_cache(4096)(getattr(Sizing, name)))
    seen, mistaken = Counter(), []
    for seed in range(FLEETS):
        each = trial(seed)
        mistaken += [] if each.agrees else [seed]
        seen.update({each.forecast.ok, *each.traits, *(c.fate for c in each.forecast.copies)})

    assert mistaken == []
    assert min(seen[True], seen[False]) >= FLEETS // 3
    assert [kind for kind in (*TRAITS, *FATES) if seen[kind] < 10] == []
