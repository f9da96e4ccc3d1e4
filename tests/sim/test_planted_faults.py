"""The simulator is worth only what it catches. Each test gives it one known fault: a bug written
into the source of the shipped node, or a faulty planner, route, request or stream."""

import copy
import inspect
import math
import re
import textwrap
from dataclasses import replace
from typing import NamedTuple

import pytest

from mesh import formats, recovery
from mesh.node import engines, orders
from mesh.node.departure import Departure
from mesh.node.lifecycle import Lifecycle
from mesh.node.machine import NodeMachine
from mesh.node.memory_watch import MemoryWatch
from mesh.node.stall_watch import StallWatch
from mesh.plan import leaks, planner
from mesh.state import CopyState, Intent, Phase
from mesh.traffic import routing
from mesh.traffic.moves import Moves
from mesh.traffic.request import Fail, Request
from mesh.traffic.routing import Holder, Rank
from mesh.traffic.shares import Shares
from mesh.traffic.stream import StreamOrder, Write
from tests.sim.generations import OF_MOVES
from tests.sim.run import Failed, run, transcript


class Bug(NamedTuple):
    function: object
    right: str
    wrong: str
    invariant: object
    seed: int  # One that finds it. The search goes on from there, as any new rule moves the dice.


BUGS = {
    "unloads under its requests": Bug(
        Lifecycle._leave, "Stage.REQUESTS if idle or copy.hung", "Stage.REQUESTS", 1, 14
    ),
    "unloads under an open sequence": Bug(
        Lifecycle._leave, "not local.requests.sequences.any(context.now)", "True", 1, 7
    ),
    "drains without handing off": Bug(Departure.advance, "context.held.values()", "()", 1, 6),
    "trusts the planner on room": Bug(
        orders._loads, " or not order.footprint.fits(free)", "", 2, 1
    ),
    "gives away the memory of a stuck unload": Bug(
        Lifecycle.helpers_released, "copy.reserved", "NO_MEMORY", 2, 3
    ),
    "thinks that it can cancel a load": Bug(
        Lifecycle._next_stage, "local.jobs.keys() - _OF_A_LOAD", "local.jobs", 2, 5
    ),
    "does not withhold a leak": Bug(
        MemoryWatch.describe, "account.unaccounted, account.leaked", "Memory(), Memory()", 2, 31
    ),
    "renews a copy without room for both": Bug(orders._renewing, " + fresh", "", 2, 26),
    "has a leak replaced without a budget": Bug(leaks._tries_left, " - owed", "", 4, 58),
    "is left overfull by a leak": Bug(leaks._is_overdrawn, "_TOLERATED_SHARE", "100", 7, 6),
    "admits requests to a copy that is leaving": Bug(
        NodeMachine.admits, "local.copy.state is CopyState.READY", "local.copy.served", 3, 3
    ),
    "overlooks an order to unload": Bug(NodeMachine.model_changed, "if revisions or ", "if ", 5, 0),
    "never fails a request that hangs": Bug(
        StallWatch._conclude, "examiner.hung_requests(health, now)", "()", 5, 12
    ),
    "takes an error's word that a copy is gone": Bug(
        NodeMachine.conclude, "(suspicion, evidence)", "(suspicion, Evidence(loaded=False))", 6, 1
    ),
    "takes an error's word that Triton is stopping": Bug(
        NodeMachine.conclude, "(suspicion, evidence)", "(suspicion, Evidence(live=False))", 6, 1
    ),
    "takes an error's word that a process has died": Bug(
        NodeMachine.conclude, "evidence)", "Evidence(process_died=True))", 6, 1
    ),
    "frees the slot of a load that it has given up on": Bug(
        orders._LoadSlots.__init__, " or c.still_loading", "", 7, 250
    ),
    "moves two engines at once on a GPU": Bug(
        engines.must_wait, "local.has_gpu_turn or (", "True or (", 7, 9
    ),
    "lets one model take all of its limit": Bug(Shares.claim, " or held >= free", "", 7, 8),
    "repairs etcd without the newer spec": Bug(
        recovery._ours_wins, "our_time > their_time", "False", 10, 119
    ),
    "is sent a model whose backend it does not list": Bug(
        formats.lacking, "_is_without(node, part.needs_format)", "False", 4, 2
    ),
    "is sent a model again that has found no backend there": Bug(
        formats.lacking, "(lack.node, lack.boot) == (node.id, node.boot) or ", "", 4, 0
    ),
    "ignores a request's key": Bug(
        Request._choices, "if self._affinity and ", "if False and ", "of affinity", 11
    ),
    "moves an answer to any revision": Bug(
        Moves.interrupted, "holder.revision if goes_on", '"serving" if goes_on', OF_MOVES, 5
    ),
    "counts tokens whose text has died with their copy": Bug(
        Moves.interrupted, "written.rewind()", "pass", OF_MOVES, 2
    ),
}


def plant(monkeypatch, bug):
    source = textwrap.dedent(inspect.getsource(bug.function))
    assert source.count(bug.right) == 1, "the code that this bug is planted in has changed"
    defined = {}
    exec(source.replace(bug.right, bug.wrong), bug.function.__globals__, defined)
    monkeypatch.setattr(bug.function, "__code__", defined[bug.function.__name__].__code__)


@pytest.mark.parametrize("name", BUGS)
def test_the_simulator_catches_a_node_that(name, monkeypatch):
    bug = BUGS[name]
    plant(monkeypatch, bug)

    with pytest.raises(Failed) as caught:
        for seed in range(bug.seed, bug.seed + 300):
            run(seed)
    assert caught.value.invariant == bug.invariant, caught.value


def first_failure(first_seed=0, **planted):
    with pytest.raises(Failed) as caught:
        for seed in range(first_seed, first_seed + 200):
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

    assert first_failure(3, plan=planning_that(forgetful)).invariant == 4


@pytest.mark.parametrize(
    ("seed", "forgotten"), [(5, {"wake_at": math.inf}), (1, {"needs_room": False})]
)
def test_a_planner_that_never_comes_back_to_a_model_is_caught(seed, forgotten):
    def plan(*arguments):
        return replace(planner.plan(*arguments), **forgotten)

    assert first_failure(seed, plan=plan).invariant == 5


def test_a_request_that_is_sent_again_after_every_broken_connection_is_caught():
    class Tireless(Request):
        def lost(self, details, now):
            return self.refused(details, False, (), now)

    assert first_failure(4, request=Tireless).invariant == 6


def test_a_request_that_gives_up_at_its_first_refusal_is_caught():
    class Meek(Request):
        def refused(self, details, *_):
            return Fail("UNAVAILABLE", details)

    assert first_failure(7, request=Meek).invariant == 1


def test_a_stream_that_writes_replies_as_they_come_is_caught():
    class Unordered(StreamOrder):
        def replied(self, number, reply):
            return [Write(number, reply)]

    assert "overtakes" in str(first_failure(stream=Unordered))


def test_a_planner_that_suspects_no_revision_is_caught():
    def trusting(_, status):
        return replace(status, suspects=())

    assert first_failure(3, plan=planning_that(trusting)).invariant == 7


def test_routing_to_a_copy_that_has_stopped_answering_is_caught():
    def route(fleet, model):
        found = routing.route(fleet, model)
        holders = found.holders if found else ()
        equal = [h._replace(rank=Rank.READY) if h.rank is Rank.STALLED else h for h in holders]
        return found and replace(found, holders=tuple(equal))

    assert first_failure(12, route=route).invariant == 7


def test_a_failure_names_its_seed_and_shows_what_led_to_it():
    def idle(*arguments):
        return replace(planner.plan(*arguments), writes={})

    failure = first_failure(plan=idle)

    seed = int(re.match(r"seed (\d+): invariant 5", str(failure))[1])
    assert transcript(failure.world, 20) in str(failure)
    assert str(failure).endswith(f"python -m tests.sim --seed {seed}")
    with pytest.raises(Failed, match=f"seed {seed}: invariant 5"):
        run(seed, plan=idle)


def test_a_planner_that_reserves_another_gpu_than_it_names_is_caught():
    def first_gpu(_, status):
        orders = [replace(a, gpus=tuple(range(len(a.gpus)))) for a in status.assignments]
        return replace(status, assignments=tuple(orders))

    assert first_failure(3, plan=planning_that(first_gpu)).invariant == 2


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

    assert first_failure(130, plan=plan).invariant == 8
