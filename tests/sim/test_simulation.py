from collections import Counter

from mesh.plan.draft import Act
from tests.sim.events import EVENTS
from tests.sim.run import run
from tests.sim.traffic import Outcome

SEEDS = 120
MISHAPS = (
    "clean exit",
    "conflict",
    "drain timeout",
    "failed load",
    "fenced commit",
    "rebalance",
    "rerouted request",
    "slow load",
    "source on one node",
)


def test_invariants_hold_through_every_kind_of_fault():
    seen = sum((run(seed).seen for seed in range(SEEDS)), Counter())

    requests = (Outcome.ANSWERED, Outcome.WAITS, Outcome.REFUSED)
    expected = (*EVENTS, *MISHAPS, *Act, *(f"request {outcome}" for outcome in requests))
    assert [kind for kind in expected if not seen[kind]] == []


def test_a_seed_replays_exactly():
    assert run(7).transcript == run(7).transcript != run(8).transcript
