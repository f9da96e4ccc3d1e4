"""Invariant 5: once faults stop, the fleet reaches the latest specs or says why it cannot.

Invariant 10: those specs, and the owners, are the ones that were applied, whatever befell etcd.
"""

import math
from dataclasses import replace
from itertools import combinations

from mesh import formats, gpus
from mesh.fleet import LAPSED_KEPT_S
from mesh.footprint import Sizing
from mesh.node.memory_watch import EVERY_S
from mesh.plan import planner
from mesh.state import NO_MEMORY, CopyState, Intent, ModelState, Phase, clashing_helper
from mesh.traffic import routing
from tests.sim import events, owners, zones
from tests.sim.traffic import Outcome
from tests.sim.triton import OWN_BYTES
from tests.sim.violation import Violation
from tests.sim.world import STEP_S

_STEPS_ALLOWED = 900
_MEASURED_S = 3 * EVERY_S  # In which a node has seen a change of memory, and that it lasts.


def heal(world):
    world.say("***", "the faults stop")
    world.healed = True
    world.crowds.clear()
    world.sequences.clear()
    world.sources.missing.clear()
    for host in world.running():
        host.view.lag_s = 0.0
        host.departure.cancel()


def settle(world):
    """Run until the planner has nothing left to do or to wake up for."""
    world.step()
    for _ in range(_STEPS_ALLOWED):
        leader = world.store.leader
        if not (leader and leader.idle and all(host.settled for host in world.hosts.values())):
            world.step()
            continue
        rebalanced = leader.rebalance_at - world.policy.rebalance_every_s > world.last_commit_at + 5
        wake_at = leader.term.queue.next_timer_at() if rebalanced else leader.next_timer_at()
        if any(world.now < host.triton.resized_at + _MEASURED_S for host in world.running()):
            wake_at = min(wake_at, world.now + EVERY_S)
        if wake_at == math.inf:
            return
        world.step(max(wake_at - world.now, STEP_S))
    states = {model: (s.state, s.reason) for model, s in world.store.fleet.statuses.items()}
    raise Violation(5, f"the fleet never goes quiet: {states}")


def check(world):
    fleet = world.store.fleet
    if fleet.specs != world.applied:
        raise Violation(10, f"users have applied {world.applied}, and etcd has {fleet.specs}")
    if fleet.owners != (applied := world.owners.applied):
        raise Violation(10, f"admins have applied {applied}, and etcd has {fleet.owners}")
    stuck = {c.model for host in world.running() for c in host.held.values() if c.stuck}
    if left := set(fleet.models()) - set(fleet.specs) - stuck:
        raise Violation(5, f"deleted models remain: {sorted(left)}")
    for host in world.running():
        _check_node(fleet, host)
        world.leaks.check(host)
    world.owners.check()
    for model, spec in fleet.specs.items():
        status = fleet.status(model)
        if wrong := _what_is_wrong(world, spec, status):
            raise Violation(5, f"{model} {wrong}\n{status}")
        if (plan := planner.plan(fleet, model, world.now, world.policy)).writes:
            raise Violation(5, f"the planner has overlooked {model}\n{status}\n{plan}")
    zones.check(world, _node_with_room)


def call_everything(world):
    """Each model in turn is answered, after a load if need be, or refused with a cause."""
    for model in list(world.store.fleet.specs):
        front = world.rng.choice(world.running()).front
        front.node.max_wait_s = math.inf
        if front.request(model) is Outcome.WAITS:
            for _ in range(_STEPS_ALLOWED):
                world.step()
                if not front.waits_for(model):
                    break
            else:
                raise Violation(5, f"callers wait for good\n{world.store.fleet.status(model)}")


def lose_a_zone(world):
    """A zone goes and returns, and then the models with many copies scale down."""
    lost = zones.lose_one(world, _node_with_room)
    settle(world)
    world.step(LAPSED_KEPT_S + 1)  # A model that only those nodes could run has waited for them.
    world.store.fleet.forget_lapsed(world.now)
    settle(world)
    check(world)
    for host in lost:
        host.starts_at = world.now
    settle(world)
    check(world)
    for spec in list(world.applied.values()):
        if spec.min_copies > 2:
            events.scale(world, spec, 2)
    settle(world)
    check(world)


def lower_the_quotas(world):
    for name in owners.NAMES:
        held_bytes = world.store.fleet.reserved_by(name).host_bytes
        record = replace(world.store.fleet.owner(name), memory_bytes=held_bytes * 2 // 3)
        world.say("***", f"lowered: {record}")
        world.owners.apply(record)
    settle(world)
    check(world)


def drain_one(world):
    """With no faults about, a drain strands only what has nowhere to go."""
    host = world.rng.choice(world.running())
    world.say("***", f"drain: {host.id}")
    host.begin_drain(exiting=False)
    settle(world)
    fleet = world.store.fleet
    for model in host.departure.drain.stranded:
        status = fleet.status(model)
        if not status.failure and not status.serving_failure and status.current:
            if node := _node_with_room(world, fleet.specs[model], status.current, is_forced=True):
                raise Violation(5, f"{model} is stranded though {node} has room\n{status}")


def _check_node(fleet, host):
    orders, held = fleet.ledger(host.id).orders, host.held
    if orders.keys() != held.keys():
        raise Violation(5, f"{host.id} holds {sorted(held)} under the orders {orders}")
    for slot, copy in held.items():
        resting = copy.state is CopyState.READY and orders[slot].intent in _RESTING
        if not resting and not copy.stuck:
            raise Violation(5, f"{host.id} is left with {copy} under {orders[slot]}")
        agreed = (copy.reserved, copy.gpus) == (orders[slot].footprint, orders[slot].gpus)
        measured_bytes = copy.corrected[0].measured_bytes if copy.corrected else 0
        if resting and not (agreed and copy.reserved.host_bytes >= measured_bytes):
            raise Violation(5, f"{host.id} has {copy}, but the planner counts {orders[slot]}")
    _check_memory(host)
    if any(bounds.requests.total or bounds.bytes.total for bounds in host.front.limits):
        raise Violation(7, f"{host.id} counts requests against its limits, and has none")


def _check_memory(host):
    """What Triton really uses is reserved or withheld, but for what it may take for itself."""
    known = sum((copy.reserved for copy in host.held.values()), host.record.withheld)
    in_use = host.triton.in_use().at_most(host.capacity)
    allowed = host.capacity.host_bytes / 10 + OWN_BYTES + host.driver.used_before_models
    if in_use.host_bytes > known.host_bytes + allowed:
        raise Violation(2, f"the Triton of {host.id} uses {in_use}, and the node counts {known}")


_RESTING = (Intent.KEEP, Intent.MOVE)


def _what_is_wrong(world, spec, status):
    if status is None or status.generation != spec.generation:
        return "has a spec that the planner has not seen"
    if status.target and status.target.recipe != spec.recipe:
        return "aims at an old spec"
    copies = world.really_ready(spec.name)
    new = [c for c in copies if status.target and c.revision == status.target.id]
    route = routing.route(world.store.fleet, spec.name)
    if not route.ready and not route.refusal:
        return "is not ready, and its callers are not told why"
    if spec.min_copies and status.serving and not copies and not status.serving_failure:
        if node := _node_with_room(world, spec, status.serving):
            return f"has no copy of the revision that works, though {node} has room"
    lacking, failure = status.target, status.failure
    is_shadowed = status.target and status.shadow_percent and status.wanted
    if is_shadowed and len(copies) == len(new) and route.refusal:
        lacking, failure = status.serving, status.serving_failure or failure
    if status.is_falling_back:
        lacking, failure = status.serving, status.serving_failure
    elif status.rolled_back and new and len(copies) > len(new):
        return "keeps a revision that was rolled back"
    match status.state:
        case ModelState.IDLE:
            return "is idle, but should be loaded" if spec.min_copies or copies else ""
        case ModelState.READY:
            if len(new) != max(spec.min_copies, 1) and not _moving(status):
                return f"is ready with {len(new)} copies"
            if len(copies) > len(new):
                return "is ready with old copies left"
            labels = [world.hosts[copy.node].record.labels for copy in new]
            placed = sum(owners.may_run(world.store.fleet, spec, has) for has in labels)
            return "is on the wrong nodes" if placed < max(spec.min_copies, 1) else ""
        case ModelState.UPDATING if spec.canary_percent or spec.shadow_percent:
            return "" if new else "is held for a canary that is not there"
        case ModelState.FAILED:
            spent = failure.attempts == spec.retry.attempts
            return "" if spent and failure.cause in status.reason else "failed for no cause"
        case ModelState.BLOCKED if status.spec_of(spec, status.target.id) != spec:
            return "" if "quota" in status.reason else "keeps an old size for no cause"
        case ModelState.BLOCKED:
            node = _node_with_room(world, spec, lacking)
            return f"is blocked though {node} has room" if node or not status.reason else ""
    return f"is stuck, {status.state}: {status.reason}"


def _moving(status):
    return any(order.intent is Intent.MOVE for order in status.assignments)


def _is_last(world, copy):
    holders = {each.node for each in world.really_ready(copy.model)}
    holders -= {each.node for each in world.really_ready(copy.model) if each.hung} - {copy.node}
    staying = {node for node in holders if world.hosts[node].record.phase is Phase.SERVING}
    return copy.node in holders and staying <= {copy.node}


def _may_have_backend(world, spec, revision, host):
    return not formats.lacking(world.store.fleet.status(spec.name), revision, host.record)


def _node_with_room(world, spec, revision, is_forced=False, among=None):
    """A copy that a drain forces to move needs no room in its owner's quota."""
    fleet = world.store.fleet
    if (status := fleet.status(spec.name)).granted:
        spec = status.spec_of(spec, revision.id)
    copies = [host.held.get((spec.name, revision.id)) for host in world.running()]
    if sum(copy.stuck for copy in copies if copy) >= 2:
        return None  # It may not hang a third Triton.
    gpus_needed = gpus.required(revision)
    suited = [h for h in world.hosts.values() if owners.may_run(fleet, spec, h.record.labels)]
    if any(h.capacity.gpu_bytes and _may_have_backend(world, spec, revision, h) for h in suited):
        gpus_needed = max(gpus_needed, gpus.preferred(spec, revision))
    for host in world.running() if among is None else among:
        node, held = host.record, host.held
        gpu_count = len(node.capacity.gpu_bytes)
        if (
            (spec.name, revision.id) in held
            or node.phase is not Phase.SERVING
            or node.needs_restart
        ):
            continue
        if not owners.may_run(fleet, spec, node.labels) or gpu_count < gpus_needed:
            continue
        if host.backend_lacking(revision.parts):
            continue
        if world.sources.problem(revision.recipe.source, host.id):
            continue
        if any(clashing_helper(revision.helpers, copy.helpers) for copy in held.values()):
            continue
        suspect = revision.id in status.suspects
        if suspect and any(_is_last(world, copy) for copy in held.values()):
            continue
        taken = sum((copy.reserved for copy in held.values()), NO_MEMORY)
        for chosen in (
            combinations(range(gpu_count), gpus.to_choose(revision)) if gpu_count else [()]
        ):
            need = Sizing.of(spec, revision, node, chosen).memory()
            if need.fits(node.capacity - taken) and (is_forced or world.owners.allows(spec, need)):
                return host.id
    return None
