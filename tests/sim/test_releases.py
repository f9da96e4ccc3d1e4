"""Worlds in which rollouts have limits, and are promoted, watched and rolled back."""

from collections import Counter
from dataclasses import replace

from mesh.state import Intent
from tests.sim.events import RELEASES
from tests.sim.run import run
from tests.sim.test_planted_faults import first_failure, planning_that
from tests.sim.world import FIRST_OF_RELEASES

SEEDS = range(FIRST_OF_RELEASES, FIRST_OF_RELEASES + 25)
OUTCOMES = (
    "revision that passes",
    "rollback after a takeover",
    "takeover after a promotion",
    "watch that ends",
)


def test_invariants_hold_through_verdicts_promotions_and_watches():
    seen = sum((run(seed).seen for seed in SEEDS), Counter())
    assert [kind for kind in (*RELEASES, *OUTCOMES) if not seen[kind]] == []


def test_a_planner_that_unloads_a_failing_revision_before_the_old_one_is_back_is_caught():
    def hasty(_, status):
        orders = [
            replace(order, intent=Intent.UNLOAD) if order.revision == status.stand_in else order
            for order in status.assignments
        ]
        return replace(status, assignments=tuple(orders))

    assert first_failure(FIRST_OF_RELEASES, plan=planning_that(hasty)).invariant == 1
