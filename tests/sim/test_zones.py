"""Worlds with zones, each of which loses one in the end."""

import pytest

from mesh.plan import spreading, supply
from mesh.plan.zones import Spread
from mesh.traffic.request import Request
from tests.sim import zones
from tests.sim.events import ZONES
from tests.sim.run import run
from tests.sim.test_planted_faults import Bug, first_failure, plant
from tests.sim.zones import OF_ZONES, SEEDS

OUTCOMES = (
    "lost zone with the planner",
    "model that only the lost zone could hold",
    "model that outlives a zone",
    "model that outlives a zone in a plain world",
    "model with a quota that outlives a zone",
    "model with no room to spread",
    "move to another zone",
    "request to another zone",
    "scale-down across zones",
)
BUGS = {
    "never moves a copy": Bug(
        spreading.spread, "_why_not_now(draft, revision)", "1", OF_ZONES, 657
    ),
    "scales down any copy": Bug(supply.trim, ", turns[a.ticket]", "", OF_ZONES, 633),
    "routes to any zone": Bug(Request._choices, "pool.spans_zones", "False", OF_ZONES, 657),
}


def test_models_stay_spread_and_outlive_a_zone():
    unseen = {*ZONES, *OUTCOMES}
    for seed in (657, 633, 653, 686, 710, *SEEDS[::5]):  # Five are enough, until the dice move.
        if not (unseen := unseen - (+run(seed).seen).keys()):
            break
    assert not unseen


@pytest.mark.parametrize("name", BUGS)
def test_the_simulator_catches_a_mesh_that(name, monkeypatch):
    plant(monkeypatch, bug := BUGS[name])
    assert first_failure(bug.seed).invariant == bug.invariant


@pytest.mark.parametrize(("seed", "words"), [(663, "had room"), (690, "with room for all")])
def test_the_loss_of_a_zone_alone_catches_a_planner_that_gathers_copies(seed, words, monkeypatch):
    monkeypatch.setattr(Spread, "crowding", lambda self, zone: (zone != "a", False))
    monkeypatch.setattr(spreading, "spread", lambda draft: None)
    monkeypatch.setattr(zones, "check", lambda *given: None)
    monkeypatch.setattr(zones, "commit", lambda *given: None)
    assert words in str(first_failure(seed)).partition("\n")[0]
