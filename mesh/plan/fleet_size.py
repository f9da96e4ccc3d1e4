"""How many nodes the planner would like in each pool, if new ones were like those that it has.

    more    for copies that have no place, and for models that callers keep waiting for because
            they are evicted while still in use
    fewer   by one, when nothing has been short of room for a while, and the other nodes could take
            every needed copy of the node that is cheapest to drain

Nodes that are leaving do not count, so a drain that strands copies asks for its node back.
Of the pools that could hold a copy, the one with the fewest GPUs to a node grows for it. A pool in
which some nodes are of the wrong kind for it does not, as its next node may be one of those.
The planner knows a pool only by its nodes, so it sizes none to or from zero.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from mesh import formats, humanize, privacy
from mesh.fleet import Fleet
from mesh.ledgers import quota_of
from mesh.owners import ANYONE
from mesh.plan import filters, quota, zones
from mesh.plan.draft import Act, Draft, Plan, Policy, Unplaced
from mesh.plan.eviction import Entitlement
from mesh.plan.filters import Obstacle
from mesh.plan.supply import Shortage
from mesh.state import (
    NO_MEMORY,
    Assignment,
    FleetSize,
    Intent,
    Memory,
    Node,
    Phase,
    PoolSize,
    Revision,
)

WINDOW_S = 300.0  # How long an eviction counts.
THRASHING = 3  # So many loads of models evicted in that time count as thrashing.

_A_NODE_WOULD_HELP = (
    Obstacle.FULL,
    Obstacle.HOLDS_IT,
    Obstacle.HELPER,
    Obstacle.SUSPECT,
    Obstacle.BLAMED,
    Obstacle.NEEDS_RESTART,
    Obstacle.TOO_SMALL,  # Another pool may have larger nodes, which each hold a copy already.
)
_NODES_SAMPLED = 16
_MODELS_NAMED = 3


def unplaced(draft: Draft, shortage: Shortage | None) -> Unplaced | None:
    unfit = shortage.unfit if shortage else None
    if not (shortage and unfit and unfit.node and unfit.obstacle in _A_NODE_WOULD_HELP):
        return None
    revision, options = shortage.revision, []
    kind = filters.kind_needed(draft, revision)
    for name, nodes in draft.fleet.pools().items():
        staying = [node for node in nodes if node.phase is Phase.SERVING] or nodes
        if not any(filters.wrong_kind(draft, revision, node, kind) for node in staying):
            node = unfit.node if unfit.node.pool == name else staying[0]
            need = draft.sizing(revision, node, node.whole).memory()
            if need.fits(node.whole) and (charge := _charge(draft, revision, need)) is not None:
                options.append((len(node.whole.gpu_bytes), name, _share(need, node), charge))
    if not options:
        return None
    _, pool, share, charge = min(options)
    return Unplaced(shortage.copies, share, pool, draft.spec.owner, charge)


def _charge(draft: Draft, revision: Revision, need: Memory) -> Memory | None:
    """Returns what a copy would take of its owner's quota, or None if no node would help."""
    if not draft.quota or (claim := quota.Claim(draft, revision)).is_forced:
        return NO_MEMORY
    if claim.allows(need):
        return NO_MEMORY if claim.old else need.pooled()
    return None if claim.make_room(need, Entitlement.REQUIRED) is Obstacle.QUOTA else need.pooled()


class _Reload(NamedTuple):
    pool: str
    share: float  # The fraction of a node that the copy takes.


class FleetSizer:
    """Works out the fleet's size from the plans that take effect during one planner's term."""

    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet, self._policy = fleet, policy
        self._unplaced: dict[str, Unplaced] = {}
        self._evicted_at: OrderedDict[str, float] = OrderedDict()
        self._reloads: OrderedDict[tuple[str, float], _Reload] = OrderedDict()
        self._thrashed_at: dict[str, float] = {}  # By pool.
        self._grown_at: dict[str, float] = {}  # By pool.
        self._serving: Counter[str] = Counter()  # Each pool's nodes, as last counted.

    def planned(self, plan: Plan, now: float) -> None:
        if plan.unplaced:
            self._unplaced[plan.model] = plan.unplaced
        else:
            self._unplaced.pop(plan.model, None)
        for decision in plan.decisions:
            model = decision.model
            if decision.act == Act.EVICT and model not in plan.for_quota:
                self._evicted_at[model] = now
                self._evicted_at.move_to_end(model)
            elif decision.act == Act.LOAD and model in self._evicted_at:
                self._note_reload(plan, self._evicted_at.pop(model), now)

    def size(self, now: float) -> FleetSize:
        fleet = self._fleet
        self._forget(now)
        pools = [self._size_of(name, nodes, now) for name, nodes in sorted(fleet.pools().items())]
        return FleetSize(
            max(sum(pool.wanted for pool in pools), 1),
            tuple(f"pool {p.name}: {why}" if p.name else why for p in pools for why in p.reasons),
            next((pool.spare_node for pool in pools if pool.spare_node), ""),
            tuple(pools) if any(pool.name for pool in pools) else (),
        )

    def _named(self, models: Collection[str]) -> str:
        names = privacy.names_for(self._fleet, ANYONE, sorted(models))
        return ", ".join(names[:_MODELS_NAMED]) + " and others" * (len(names) > _MODELS_NAMED)

    def _size_of(self, pool: str, members: list[Node], now: float) -> PoolSize:
        nodes = [node for node in members if node.phase is Phase.SERVING]
        extra, reasons = 0, []
        if short := {model: each for model, each in self._within_quotas() if each.pool == pool}:
            extra += _nodes_for(short.values())
            copies = sum(each.copies for each in short.values())
            reasons.append(f"no place for {humanize.count(copies, 'copy')} of {self._named(short)}")
        reloads = [(model, r.share) for (model, _), r in self._reloads.items() if r.pool == pool]
        if len(reloads) >= THRASHING:
            shares = dict(reloads)
            # At any moment about half of the models that take turns are loaded.
            extra += math.ceil(sum(shares.values()) / 2)
            reasons.append(f"callers wait for {self._named(shares)}, evicted while still in use")
        calm = not extra and now > self._thrashed_at.get(pool, -math.inf) + WINDOW_S
        if calm and self._fleet.are_at_rest(members) and (spare := self._spare(nodes, now)):
            why = f"the others have room for {spare}'s copies"
            return PoolSize(pool, len(nodes) - 1, (why,), spare)
        return PoolSize(pool, max(len(nodes) + extra, 1), tuple(reasons))

    def _within_quotas(self) -> Iterator[tuple[str, Unplaced]]:
        """Yields the unplaced copies that their owners' quotas would allow together. An owner's
        first always counts, as it may be one that evicts another of the owner's."""
        left: dict[str, Memory] = {}
        for model, each in self._unplaced.items():
            limit = quota_of(self._fleet.owner(each.owner)) if each.charge != NO_MEMORY else None
            if limit is None:
                yield model, each
                continue
            reserved = self._fleet.reserved_by(each.owner)
            copies = int(each.owner not in left)
            room = left.get(each.owner) or limit - reserved - each.charge
            while copies < each.copies and each.charge.fits(room):
                copies, room = copies + 1, room - each.charge
            left[each.owner] = room
            if copies:
                yield model, replace(each, copies=copies)

    def _note_reload(self, plan: Plan, evicted_at: float, now: float) -> None:
        status = plan.writes.get(plan.model)
        if status and self._fleet.demand(plan.model).waiting:
            order = status.assignments[-1]
            node = self._fleet.nodes.get(order.node)
            if node and evicted_at >= max(now - WINDOW_S, self._grown_at.get(node.pool, 0)):
                self._reloads[plan.model, now] = _Reload(node.pool, _share(order.footprint, node))
                self._thrashed_at[node.pool] = now

    def _forget(self, now: float) -> None:
        """What a pool suffered when it was smaller says nothing of it now."""
        serving = Counter(n.pool for n in self._fleet.nodes.values() if n.phase is Phase.SERVING)
        if grown := serving - self._serving:
            self._grown_at |= dict.fromkeys(grown, now)
            kept = (entry for entry in self._reloads.items() if entry[1].pool not in grown)
            self._reloads = OrderedDict(kept)
        self._serving = serving
        while self._evicted_at and next(iter(self._evicted_at.values())) < now - WINDOW_S:
            self._evicted_at.popitem(last=False)
        while self._reloads and next(iter(self._reloads))[1] < now - WINDOW_S:
            self._reloads.popitem(last=False)

    def _spare(self, nodes: list[Node], now: float) -> str:
        fleet = self._fleet
        if len(nodes) < 2:
            return ""

        @cache
        def needed(node: Node) -> list[tuple[str, Assignment]]:
            orders = fleet.ledger(node.id).orders.items()
            return [(model, o) for (model, _), o in orders if self._is_needed(model, o, now)]

        def taken(node: Node) -> Memory:
            return sum((order.footprint for _, order in needed(node)), NO_MEMORY)

        def is_last(node: Node) -> bool:
            return fleet.has_zones and bool(node.zone) and in_zone[node.zone] == 1

        in_zone = Counter(node.zone for node in nodes)
        nodes = sorted(nodes, key=lambda n: (_share(fleet.ledger(n.id).kept, n), n.id))
        leaver = min(nodes[:_NODES_SAMPLED], key=lambda n: (is_last(n), _share(taken(n), n)))
        rest = [node for node in nodes if node is not leaver][:_NODES_SAMPLED]
        room = {node.id: node.capacity - taken(node) for node in rest}
        for model, order in sorted(needed(leaver), key=lambda n: -_share(n[1].footprint, leaver)):
            for node in rest:
                need = _moved(order, room[node.id])
                if need.fits(room[node.id]) and self._may_go(model, order, node):
                    room[node.id] -= need
                    break
            else:
                return ""
        return leaver.id

    def _is_needed(self, model: str, order: Assignment, now: float) -> bool:
        """Whether a drain would move the copy. An idle on-demand copy is dropped instead."""
        spec = self._fleet.specs.get(model)
        if spec is None or order.intent is Intent.UNLOAD:
            return False
        since = now - self._policy.idle_after_s
        used = (u.busy or u.last_used_at > since for u in self._fleet.usage(model))
        return spec.min_copies > 0 or any(used)

    def _may_go(self, model: str, order: Assignment, node: Node) -> bool:
        ledger = self._fleet.ledger(node.id)
        status = self._fleet.statuses[model]
        labelled = self._fleet.may_run(
            status.spec_of(self._fleet.specs[model], order.revision), node
        )
        if revision := status.revision(order.revision):
            hint = formats.hinted(revision)
            holder = self._fleet.nodes[order.node]
            if formats.lacking(status, revision, node) or hint in {*holder.formats} - {
                *node.formats
            }:
                return False
        if not zones.may_move(self._fleet, status, order, node.zone):
            return False
        has_one = (model, order.revision) in ledger.orders
        return labelled and not has_one and not ledger.clashes_with(order)


def _share(need: Memory, node: Node) -> float:
    """Returns the larger of the fractions that `need` takes of the host and of all GPUs."""
    on_gpus = sum(need.gpu_bytes) / max(sum(node.whole.gpu_bytes), 1)
    return max(need.host_bytes / max(node.whole.host_bytes, 1), on_gpus)


def _nodes_for(short: Collection[Unplaced]) -> int:
    """Counts the nodes for these copies. A node takes whole copies, and one of each model."""
    shares = (each.copies / max(1 // max(each.share, 1e-6), 1) for each in short)
    return max(math.ceil(round(sum(shares), 6)), *(each.copies for each in short))


def _moved(order: Assignment, room: Memory) -> Memory:
    """Returns a copy's footprint on another node, on the emptiest GPUs if there is a choice."""
    sizes = sorted(filter(None, order.footprint.gpu_bytes), reverse=True)
    if not order.gpus or len(sizes) > len(room.gpu_bytes):
        return order.footprint
    gpus = range(len(room.gpu_bytes))
    chosen = dict(zip(sorted(gpus, key=lambda gpu: -room.gpu_bytes[gpu]), sizes, strict=False))
    return Memory(order.footprint.host_bytes, tuple(chosen.get(gpu, 0) for gpu in gpus))
