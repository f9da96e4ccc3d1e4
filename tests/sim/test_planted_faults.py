"""The simulator is worth only what it catches. Each test gives it a core with one known fault."""

import copy
import math
import re
from dataclasses import replace

import pytest

from mesh import node
from mesh.plan import planner
from mesh.state import CopyState, Intent, Memory, Phase
from mesh.traffic import diagnosis, routing
from mesh.traffic.diagnosis import Evidence
from mesh.traffic.request import Fail, Request
from mesh.traffic.routing import Holder, Rank
from mesh.traffic.stream import StreamOrder, Write
from tests.sim.run import Failed, run, transcript


def first_failure(**planted):
    with pytest.raises(Failed) as caught:
        for seed in range(200):
            run(seed, **planted)
    return caught.value


def planning_that(amend):
    """A planner whose every status passes through `amend`."""

    def plan(fleet, *arguments):
        made = planner.plan(fleet, *arguments)
        writes = {model: new and amend(fleet, new) for model, new in made.writes.items()}
        return replace(made, writes=writes)

    return plan


def test_unloading_from_a_draining_node_before_the_replacement_is_caught():
    def hasty(fleet, status):
        leaving = {n.id for n in fleet.nodes.values() if n.phase is not Phase.SERVING}
        orders = [
            replace(a, intent=Intent.UNLOAD) if a.node in leaving else a for a in status.assignments
        ]
        return replace(status, assignments=tuple(orders))

    assert first_failure(plan=planning_that(hasty)).invariant == 1


def test_a_transaction_that_does_not_compare_the_surviving_copy_is_caught():
    def plan(*arguments):
        return replace(planner.plan(*arguments), relies_on=())

    assert first_failure(plan=plan).invariant == 1


def test_a_node_that_drops_its_copies_when_it_begins_to_drain_is_caught():
    def step(fleet, this, held, max_loads):
        if this.phase is Phase.SERVING:
            return node.step(fleet, this, held, max_loads)
        ready = [copy for copy in held.values() if copy.state is CopyState.READY]
        return [node.Unload(node.moved(copy, CopyState.UNLOADING)) for copy in ready]

    assert first_failure(step=step).invariant == 1


def test_a_node_that_trusts_the_planner_on_room_is_caught():
    def step(fleet, this, held, max_loads):
        boundless = Memory(2**60, (2**60,) * len(this.capacity.gpu_bytes))
        return node.step(fleet, replace(this, capacity=boundless), held, max_loads)

    assert first_failure(step=step).invariant == 2


def test_routing_to_a_copy_that_is_still_loading_is_caught():
    def route(fleet, model):
        found = routing.route(fleet, model)
        loading = [c for c in fleet.copies(model) if c.state is CopyState.LOADING]
        early = tuple(Holder(copy.node, "", copy.revision) for copy in loading)
        return found and replace(found, holders=found.holders + early)

    assert first_failure(route=route).invariant == 3


def test_claiming_readiness_for_a_model_that_is_not_loaded_is_caught():
    def route(fleet, model):
        found = routing.route(fleet, model)
        return found and replace(found, on_demand=True)

    assert first_failure(route=route).invariant == 3


def test_a_planner_that_loses_count_of_its_tries_is_caught():
    def forgetful(_, status):
        return replace(status, failure=status.failure and replace(status.failure, attempts=0))

    assert first_failure(plan=planning_that(forgetful)).invariant == 4


@pytest.mark.parametrize("forgotten", [{"wake_at": math.inf}, {"needs_room": False}])
def test_a_planner_that_never_comes_back_to_a_model_is_caught(forgotten):
    def plan(*arguments):
        return replace(planner.plan(*arguments), **forgotten)

    assert first_failure(plan=plan).invariant == 5


@pytest.mark.parametrize(
    "believed", [Evidence(loaded=False), Evidence(live=False), Evidence(process_died=True)]
)
def test_a_node_that_takes_an_errors_word_for_it_is_caught(believed):
    def verdict(suspicion, _):
        return diagnosis.verdict(suspicion, believed)

    assert first_failure(verdict=verdict).invariant == 6


def test_a_request_that_is_sent_again_after_every_broken_connection_is_caught():
    class Tireless(Request):
        def lost(self, details, now):
            return self.refused(details, False, (), now)

    assert first_failure(request=Tireless).invariant == 6


def test_a_request_that_gives_up_at_its_first_refusal_is_caught():
    class Meek(Request):
        def refused(self, details, *_):
            return Fail("UNAVAILABLE", details)

    assert first_failure(request=Meek).invariant == 1


def test_a_stream_that_writes_replies_as_they_come_is_caught():
    class Unordered(StreamOrder):
        def replied(self, number, reply):
            return [Write(number, reply)]

    assert "overtakes" in str(first_failure(stream=Unordered))


def test_a_planner_that_suspects_no_revision_is_caught():
    def trusting(_, status):
        return replace(status, suspects=())

    assert first_failure(plan=planning_that(trusting)).invariant == 7


def test_a_node_that_frees_the_slot_of_a_load_it_has_given_up_on_is_caught():
    def step(fleet, this, held, max_loads):
        abandoned = sum(copy.still_loading for copy in held.values())
        return node.step(fleet, this, held, max_loads + abandoned)

    assert first_failure(step=step).invariant == 7


def test_routing_to_a_copy_that_has_stopped_answering_is_caught():
    def route(fleet, model):
        found = routing.route(fleet, model)
        holders = found.holders if found else ()
        equal = [h._replace(rank=Rank.READY) if h.rank is Rank.STALLED else h for h in holders]
        return found and replace(found, holders=tuple(equal))

    assert first_failure(route=route).invariant == 7


def test_a_failure_names_its_seed_and_shows_what_led_to_it():
    failure = first_failure(step=lambda *_: [])

    seed = int(re.match(r"seed (\d+): invariant 5", str(failure))[1])
    assert transcript(failure.world, 20) in str(failure)
    assert str(failure).endswith(f"python -m tests.sim --seed {seed}")
    with pytest.raises(Failed, match=f"seed {seed}: invariant 5"):
        run(seed, step=lambda *_: [])


def test_a_planner_that_reserves_another_gpu_than_it_names_is_caught():
    def first_gpu(_, status):
        orders = [replace(a, gpus=tuple(range(len(a.gpus)))) for a in status.assignments]
        return replace(status, assignments=tuple(orders))

    assert first_failure(plan=planning_that(first_gpu)).invariant == 2


def test_a_planner_that_forgets_what_was_measured_is_caught():
    def forgetful(fleet, status):
        spec = fleet.specs.get(status.model)
        orders = [
            replace(a, footprint=replace(a.footprint, host_bytes=spec.memory_bytes))
            if spec and not a.ready_at and status.target and status.target.parts[0].measured_bytes
            else a
            for a in status.assignments
        ]
        return replace(status, assignments=tuple(orders))

    assert "measured" in str(first_failure(plan=planning_that(forgetful))).partition("\n")[0]


def test_a_planner_that_asks_the_source_about_a_revision_that_serves_is_caught():
    def plan(fleet, *arguments):
        blind = copy.copy(fleet)
        blind.copy = lambda *key: (found := fleet.copy(*key)) and replace(found, has_files=False)
        blind.copies = lambda model: [replace(c, has_files=False) for c in fleet.copies(model)]
        return planner.plan(blind, *arguments)

    assert first_failure(plan=plan).invariant == 8
