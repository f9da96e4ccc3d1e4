"""Worlds in which owners have quotas, which are changed while all else goes on."""

import pytest

from mesh.plan import excess, overlaps, quota
from tests.sim.events import OWNERS
from tests.sim.owners import OF_QUOTAS, SEEDS
from tests.sim.run import run
from tests.sim.test_planted_faults import Bug, first_failure, plant

OUTCOMES = (
    "drain past a quota",
    "eviction for a quota",
    "growth past a quota",
    "last copy cut for a quota",
    "model blocked by a quota",
    "owner left over its quota",
    "replacement past a quota",
)
BUGS = {
    "ignores a quota": Bug(
        quota.Claim.allows, "eviction.is_whole(self._left_now(need))", "True", OF_QUOTAS, 500
    ),
    "replaces any number of copies at once": Bug(
        overlaps.Overlaps.total, "not pair.is_forced", "False", OF_QUOTAS, 511
    ),
    "grants any declared size": Bug(
        excess._room_to_grow, "eviction.is_whole(short)", "True", OF_QUOTAS, 505
    ),
    "leaves an owner over its quota": Bug(
        excess.shed, "not account.is_over", "True", OF_QUOTAS, 501
    ),
    "lets a last copy keep what it has grown by": Bug(
        excess._cut_overgrowth, "not allowance.passed_at", "True", OF_QUOTAS, 594
    ),
}


def test_no_owner_passes_its_quota_but_for_replacements():
    unseen = {*OWNERS, *OUTCOMES}
    for seed in (505, 501, *SEEDS):  # The first two have nearly all.
        if not (unseen := unseen - set(+run(seed).seen)):
            break
    assert unseen == set()


@pytest.mark.parametrize("name", BUGS)
def test_the_simulator_catches_a_planner_that(name, monkeypatch):
    plant(monkeypatch, bug := BUGS[name])
    assert first_failure(bug.seed).invariant == bug.invariant
