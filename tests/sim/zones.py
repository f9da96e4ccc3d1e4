"""Worlds with zones, and what must hold in them. The rules are restated, not borrowed.

- Scaling down and rebalancing never gather a model's copies in one zone.
- At rest, no zone has two copies of a model more than another zone that has room for one.
- When a zone is lost, every model with two copies answers at once, unless no other zone could have
  taken one. The fleet then comes to rest with all the copies that it has room for, and again when
  the zone is back. A plain world excuses only a canary that was placed while one zone was left.
- A request goes to another zone first only if it knows a reason to.
"""

import math
from collections import Counter

from mesh.state import CopyState, Intent, ModelState, Phase
from tests.sim.traffic import Outcome
from tests.sim.violation import Violation

SEEDS = range(625, 750)  # Of every thousand.
PLAIN = SEEDS[60:85]  # Every node has room for every model, and no model misbehaves.
WITH_QUOTAS = SEEDS[85:]
OF_ZONES = "of zones"


def labels_of(world):
    """Deals the zones out in turn, with a few nodes in none."""
    names = "abc" if world.seed % 3 else "ab"
    if len(world.hosts) > 1 and world.rng.random() < 0.1:
        return ()
    return (f"zone={names[len(world.hosts) % len(names)]}",)


def zone_of(host):
    return "".join(label.partition("=")[2] for label in host.labels if label.startswith("zone="))


def names(world):
    return sorted({zone_of(host) for host in world.running()} - {""})


def members(world, zone):
    return [host for host in world.running() if zone_of(host) == zone]


def commit(world, seen, plan, old, new):
    """`seen` is the planner's view."""
    serving = (node for node in seen.nodes.values() if node.phase is Phase.SERVING)
    if world.of_zones and len({zone_of(world.hosts[node.id]) for node in serving}) == 1:
        placed = {a.ticket for a in new.assignments} - {a.ticket for a in old.assignments}
        world.placed_with_one_zone |= {(new.model, ticket) for ticket in placed}
    if new.model != plan.model or not (old.proven and old.target and old.target == new.target):
        return
    before, after = ([a for a in s.assignments if a.intent is Intent.KEEP] for s in (old, new))
    if len(after) < 2 or not all(_is_well(seen, old, order) for order in before):
        return
    had, has = ({zone_of(world.hosts[a.node]) for a in orders} for orders in (before, after))
    world.seen["scale-down across zones"] += len(after) < len(before) and len(had) > 1
    world.seen["move to another zone"] += len(after) == len(before) and len(has) > len(had)
    if len(had - {""}) > 1 and len(has) == 1:
        raise Violation(OF_ZONES, f"{new.model} is gathered in zone {has}, from {had}")


def _is_well(seen, status, order):
    """Whether the copy serves, and has no reason to leave."""
    copy, node = seen.copy(status.model, order.node, order.revision), seen.nodes.get(order.node)
    if not (copy and copy.state is CopyState.READY and copy.ticket == order.ticket):
        return False
    if copy.hung or copy.growth or status.charges or order.revision != status.target.id:
        return False
    is_wanted = set(seen.specs[status.model].node_labels) <= set(node.labels)
    return is_wanted and node.phase is Phase.SERVING and node.id not in seen.overfull_nodes


def chosen_first(world, host, call, route, holder):
    loads, zone = host.front.node.loads, zone_of(host)
    if call.key or call.step or not zone or zone == zone_of(world.hosts[holder.node]):
        return
    world.seen["request to another zone"] += 1
    alike = (h for h in route.holders if (h.revision, h.rank) == (holder.revision, holder.rank))
    near = [h.node for h in alike if zone_of(world.hosts[h.node]) == zone]
    if near and sum(loads.own.values()) <= 1:  # No copy here reports its load.
        raise Violation(OF_ZONES, f"{host.id} sends {call.model} to {holder.node}, not to {near}")


def check(world, node_with_room):
    for model, spec in world.store.fleet.specs.items():
        status, copies = world.store.fleet.status(model), world.really_ready(model)
        if status.state is not ModelState.READY or status.failure or status.reason:
            continue
        counts = Counter(zone_of(world.hosts[copy.node]) for copy in copies)
        for zone in names(world) if len(names(world)) > 1 else ():
            if counts[zone] + 2 <= max(counts.values()):
                world.seen["model with no room to spread"] += 1
                hosts = [host for host in members(world, zone) if not _has_a_killer(world, host)]
                if node := node_with_room(world, spec, status.target, among=hosts):
                    raise Violation(OF_ZONES, f"{model} has {dict(counts)}, and {node} has room")


def _has_a_killer(world, host):
    return any(world.store.fleet.statuses[model].charges for model, _ in host.held)


def lose_one(world, node_with_room):
    """Returns the hosts that have gone. They stay away until `starts_at` is set."""
    lost = members(world, zone := world.rng.choice(names(world)))
    world.say("***", f"zone {zone} is lost")
    world.seen["lost zone with the planner"] += world.store.leader.host in lost
    fleet = world.store.fleet
    several = {m: copies for m in fleet.specs if len(copies := _answering(world, m)) > 1}
    few = [m for m, spec in fleet.specs.items() if spec.min_copies > 1 and m not in several]
    if world.is_plain and few:
        raise Violation(OF_ZONES, f"{few} lack copies in a world with room for all")
    for model, copies in list(several.items()):
        if all(world.hosts[copy.node] in lost for copy in copies):
            _check_had_no_choice(world, model, lost, node_with_room)
            del several[model]
    for host in lost:
        host.crash(math.inf, with_triton=True)
    for model in several:
        revisions = (fleet.status(model).revision(c.revision) for c in _answering(world, model))
        if any(r and world.sources.by_digest[r.digest].hostility for r in revisions):
            world.seen["hostile model that keeps a copy"] += 1
            continue
        world.seen["model that outlives a zone"] += 1
        world.seen["model that outlives a zone in a plain world"] += world.is_plain
        owner = fleet.owner(fleet.specs[model].owner)
        world.seen["model with a quota that outlives a zone"] += owner.has_quota
        for host in world.running():
            if (outcome := host.front.request(model, takes_s=0)) is not Outcome.ANSWERED:
                raise Violation(OF_ZONES, f"a request for {model} at {host.id} {outcome}")
    return lost


def _answering(world, model):
    status = world.store.fleet.status(model)
    shadow = status.target.id if status.target and status.shadow_percent else status.referee_copy_of
    return [copy for copy in world.really_ready(model) if copy.revision != shadow]


def _check_had_no_choice(world, model, lost, node_with_room):
    """A move takes no more of a quota, so a full quota is no excuse."""
    fleet = world.store.fleet
    spec, status = fleet.specs[model], fleet.status(model)
    if spec.canary_percent and not status.proven:  # No copy moves for its zone until that ends.
        if (model, max(a.ticket for a in status.assignments)) in world.placed_with_one_zone:
            world.seen["canary that was placed while one zone was left"] += 1
            return
    if world.is_plain:
        raise Violation(OF_ZONES, f"{model} is lost with its zone, in a world with room for all")
    others = [h for h in world.running() if h not in lost and not _has_a_killer(world, h)]
    for revision, count in Counter(copy.revision for copy in _answering(world, model)).items():
        if count > 1 and (found := status.revision(revision)):
            if node := node_with_room(world, spec, found, is_forced=True, among=others):
                raise Violation(OF_ZONES, f"{model} is lost with its zone, but {node} had room")
    world.seen["model that only the lost zone could hold"] += 1
