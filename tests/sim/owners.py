"""Worlds in which models have owners, and what must hold in them. The rules are restated.

- At every step, an owner's reservations are within its quota, but for: the old copies of moves
  under way; growth, for two graces and until the planner has caught up; what stood before a
  lowering, a new record, a takeover or a repair of etcd; and what a forced replacement adds by
  being larger on its new node. The last two only ever shrink.
- No assignment, and no larger declared size, takes an owner past its quota. The exceptions are one
  replacement for each copy on a failing node, and one other replacement at a time.
- An owner that is over its quota already gets nothing but such replacements.
- Another owner's copy is evicted only for its room on a node.
- No copy is assigned to a node that its owner may not use.
- At rest, an owner that is over its quota has only the last copies of models with a `copies.min`,
  and each of those says so.
"""

import math
import random
from dataclasses import dataclass, field, replace

from mesh.owners import Owner
from mesh.plan.draft import Act
from mesh.state import CopyState, Intent, ModelState, Phase
from tests.sim import zones
from tests.sim.sources import UNIT
from tests.sim.violation import Violation

SEEDS = range(500, 625)  # Of every thousand.
OF_QUOTAS = "of quotas"
NAMES = ("ads", "web")
_SIZES = {
    "memory_bytes": lambda footprint: footprint.host_bytes,
    "gpu_memory_bytes": lambda footprint: sum(footprint.gpu_bytes),
}


def may_run(fleet, spec, labels):
    record = fleet.owners.get(spec.owner)
    if not {*spec.node_labels, *(record.node_labels if record else ())} <= set(labels):
        return False
    return not any(f"owner={name}" in labels for name in fleet.owners if name != spec.owner)


def priority(fleet, spec):
    record = fleet.owners.get(spec.owner)
    return record.max_priority if record and spec.priority > record.max_priority else spec.priority


@dataclass
class _Account:
    """The excuses that an owner has for passing one of its limits."""

    limit: float = math.inf
    stood: int = 0
    is_news: bool = True  # The planner may not have seen why `stood` was last set.
    growth: list = field(default_factory=list)  # Of (time, bytes).


class Owners:
    def __init__(self, world, seed):
        self.world, self._rng = world, random.Random(f"owners {seed}")
        self.exist = seed % 1000 in SEEDS or seed % 1000 in zones.WITH_QUOTAS
        self.applied = {}
        self._has_zones = seed % 4 == 0
        self._moving = {}  # For each model, `_on_the_move` when its status was last written.
        self._accounts = {}  # By owner and limit.
        self._owner_of = {}  # By the uid of a model.
        self._grown = set()  # Models.

    def forget_history(self):
        self._accounts.clear()

    def step(self):
        if not self.exist:
            return
        world, fleet, leader = self.world, self.world.store.fleet, self.world.store.leader
        before, self._owner_of = (
            self._owner_of,
            {s.recipe.uid: s.owner for s in fleet.specs.values()},
        )
        given_to = {
            owner for uid, owner in self._owner_of.items() if before.get(uid, owner) != owner
        }
        has_caught_up = leader and leader.idle and leader.host.running and leader.host.view.current
        has_caught_up = has_caught_up and leader.next_timer_at() > world.now
        accounts, self._accounts = self._accounts, {}
        for owner in fleet.owners:
            statuses = _statuses(fleet, owner)
            for name, size, limit in _limits(fleet, owner):
                self._accounts[owner, name] = account = accounts.get((owner, name)) or _Account()
                reserved = sum(size(a.footprint) for each in statuses for a in _live(each))
                if limit < account.limit or owner in given_to:
                    account.stood, account.is_news = reserved, True
                account.limit, account.stood = limit, min(account.stood, reserved)
                if has_caught_up:
                    since = world.now - 2 * world.policy.overgrown_for_s
                    account.growth = [each for each in account.growth if each[0] >= since]
                    account.is_news = False
                if (over_bytes := reserved - max(limit, account.stood)) > 0:
                    over_bytes -= sum(self._moving_bytes(fleet, each, size) for each in statuses)
                    world.seen["growth past a quota"] += over_bytes > 0
                    if over_bytes > sum(size_bytes for _, size_bytes in account.growth):
                        raise Violation(OF_QUOTAS, f"{owner} has {reserved} {name}: {account}")

    def _moving_bytes(self, fleet, status, size):
        """A copy that leaves by choice is excused only by a replacement of its own."""
        live = _live(status)
        coming = sum(not a.ready_at or bool(a.leak and a.leak.renew) for a in live)
        return max(
            sum(size(a.footprint) for a in forced)
            + sum(sorted((size(a.footprint) for a in chosen), reverse=True)[:coming])
            for forced, chosen in (
                _on_the_move(fleet, status),
                self._moving.get(status.model, ((), ())),
            )
        )

    def _note_growth(self, seen, plan, fresh, account, size):
        """A copy that is adopted, or that is kept after its release, counts as growth."""
        new, grown_bytes = plan.writes[plan.model], 0
        old = _live(seen.statuses.get(plan.model))
        had = {a.ticket: size(a.footprint) for a in old if a.intent is not Intent.RELEASED}
        forced = [size(a.footprint) for a in _on_the_move(seen, new)[0]]
        for order in _live(new):
            if order.intent is Intent.RELEASED:
                continue
            if order not in fresh:
                grown_bytes += max(size(order.footprint) - had.get(order.ticket, 0), 0)
            elif account and forced and (added_bytes := size(order.footprint) - min(forced)) > 0:
                account.stood = max(account.stood, account.limit) + added_bytes
        if grown_bytes:
            self._grown.add(plan.model)
        if grown_bytes and account:
            account.growth.append((self.world.now, grown_bytes))
            account.stood += grown_bytes * account.is_news

    def has_outgrown_its_quota(self, seen, spec):
        """Whether the model may lose its last copy for growing."""
        live = [a for each in _statuses(seen, spec.owner) for a in _live(each)]
        is_over = any(
            sum(size(a.footprint) for a in live) > limit
            for _, size, limit in _limits(seen, spec.owner)
        )
        self.world.seen["last copy cut for a quota"] += (
            is_cut := is_over and spec.name in self._grown
        )
        return is_cut

    def apply(self, record):
        self.applied[record.name] = record
        self.world.store.change_owner(record, self.world.now)

    def choose(self):
        return self._rng.choice(["ads", "ads", "ads", "web", ""]) if self.exist else ""

    def labelled(self, labels):
        """Some nodes are kept for one owner, and some of these worlds have a second zone."""
        if not self.exist:
            return labels
        labels = labels or ("zone=b",) * self._has_zones
        return ("owner=web",) * (self._rng.random() < 0.1) + labels

    def with_new_quota(self, name):
        gpu_units = self._rng.choice([None, None, 2, 4, 8])
        return replace(
            self.world.store.fleet.owners.get(name) or Owner(name, max_priority=1),
            memory_bytes=self._rng.choice([2, 3, 4, 4, 6, 8]) * UNIT,
            gpu_memory_bytes=gpu_units and gpu_units * UNIT,
        )

    def commit(self, seen, plan):
        """`seen` is the planner's view, which does not show the plan yet."""
        spec, new = seen.specs.get(plan.model), plan.writes.get(plan.model)
        if not (self.exist and spec):
            return
        old = seen.statuses.get(plan.model)
        fresh = [a for a in _live(new) if a.ticket > (old.last_ticket if old else 0)]
        fresh = [a for a in fresh if not _is_loaded(seen, plan.model, a)]  # Those are adopted.
        self._check_evictions(seen, plan, spec, fresh)
        for order in fresh:
            placed_by = new.spec_of(spec, order.revision)
            if not may_run(seen, placed_by, seen.nodes[order.node].labels):
                raise Violation(OF_QUOTAS, f"{spec.name} is sent to {order.node}")
        for name, size, limit in _limits(seen, spec.owner) if new else ():
            if any(size(order.footprint) for order in fresh) or _is_raised(seen, new, name, size):
                self._check_quota(seen, plan, fresh, size, limit)
            self._note_growth(seen, plan, fresh, self._accounts.get((spec.owner, name)), size)
        for model, status in plan.writes.items():
            self._moving[model] = _on_the_move(seen, status) if model in seen.specs else ((), ())

    def _check_quota(self, seen, plan, fresh, size, limit):
        seen_as, owner = self.world.seen, seen.specs[plan.model].owner
        statuses = _statuses(seen, owner, plan.writes)
        over_bytes = sum(size(a.footprint) for each in statuses for a in _live(each)) - limit
        if over_bytes <= 0:
            return
        forced_bytes, chosen_bytes = 0, 0
        for status in statuses:
            # A model's move counts until it is next planned, though its cause may have passed.
            moves = [_on_the_move(seen, status)]
            moves += [self._moving.get(status.model, ((), ()))] * (status.model != plan.model)
            forced_bytes += max(sum(size(a.footprint) for a in forced) for forced, _ in moves)
            sizes = (size(a.footprint) for _, chosen in moves for a in chosen)
            chosen_bytes = max([chosen_bytes, *sizes])
        forced, chosen = _on_the_move(seen, status := plan.writes[plan.model])
        unready = (a for a in _live(status) if not (a.ready_at or _is_loaded(seen, plan.model, a)))
        loading = [order for order in unready if order not in forced]
        if fresh and len(fresh) <= len(forced):
            if all(sum(a.revision == b.revision for b in loading) <= len(forced) for a in fresh):
                seen_as["drain past a quota"] += 1
                return
        if over_bytes <= forced_bytes + chosen_bytes:
            seen_as["replacement past a quota"] += bool(chosen)
            return
        others = (s for s in statuses if s is not status and self._moving.get(s.model, ((), ()))[1])
        is_alone = not any(_on_the_move(seen, each)[1] for each in others)
        if is_alone and len(fresh) == 1 and len(loading) <= 1 + len(forced):
            alike = (a for a in chosen if a not in loading)
            if any(size(fresh[0].footprint) <= size(a.footprint) for a in alike):
                return
        raise Violation(OF_QUOTAS, f"{plan.model} takes {owner} {over_bytes} past its {limit}")

    def _check_evictions(self, seen, plan, spec, fresh):
        evicted = {}
        for decision in plan.decisions:
            if decision.act is Act.EVICT:
                evicted.setdefault(decision.model, set()).add(decision.node)
        for model, nodes in evicted.items():
            is_needed = any(order.node in nodes for order in fresh)
            if seen.specs[model].owner != spec.owner and not is_needed:
                raise Violation(
                    OF_QUOTAS, f"{spec.name} evicts {model} from a node it does not use"
                )
            self.world.seen["eviction for a quota"] += not is_needed

    def may_unload_idle(self, seen, spec):
        """Whether an on-demand model may lose its last copy because its owner is over its quota."""
        since = self.world.now - self.world.policy.scale_down_after_s
        is_idle = all(not u.busy and u.last_used_at <= since for u in seen.usage(spec.name))
        return is_idle and any(True for _ in _limits(seen, spec.owner))

    def allows(self, spec, footprint):
        """Whether the quota surely has room, once the owner's idle models have been evicted."""
        fleet = self.world.store.fleet
        if cut := fleet.status(spec.name).cut:
            footprint += cut.grown

        def stays(other):
            is_idle = not other.min_copies and priority(fleet, other) <= priority(fleet, spec)
            return other is spec or not is_idle

        kept = [s for s in _statuses(fleet, spec.owner) if stays(fleet.specs[s.model])]
        footprints = [footprint, *(a.footprint for status in kept for a in _live(status))]
        return all(
            not size(footprint) or sum(map(size, footprints)) <= limit
            for _, size, limit in _limits(fleet, spec.owner)
        )

    def check(self):
        fleet = self.world.store.fleet
        for name in fleet.owners:
            statuses = _statuses(fleet, name)
            self.world.seen["model blocked by a quota"] += sum(
                s.state is ModelState.BLOCKED and "quota" in s.reason for s in statuses
            )
            for _, size, limit in _limits(fleet, name):
                if sum(size(a.footprint) for each in statuses for a in _live(each)) > limit:
                    self.world.seen["owner left over its quota"] += 1
                    for status in statuses:
                        _check_is_least(fleet.specs[status.model], status, size)


def _check_is_least(spec, status, size):
    live = _live(status)
    if sum(size(order.footprint) > 0 for order in live) > 1 or (
        not spec.min_copies and any(size(order.footprint) for order in live)
    ):
        raise Violation(OF_QUOTAS, f"{spec.owner} is over its quota, and keeps {status}")
    if live and f"{spec.owner} is over its" not in status.reason:
        raise Violation(OF_QUOTAS, f"{spec.name} does not say that its owner is over its quota")


def _limits(fleet, owner):
    for name, size in _SIZES.items() if owner in fleet.owners else ():
        if (limit := getattr(fleet.owners[owner], name)) is not None:
            yield name, size, limit


def _statuses(fleet, owner, writes=None):
    models = (model for model, spec in fleet.specs.items() if spec.owner == owner)
    return [s for model in models if (s := (writes or {}).get(model) or fleet.status(model))]


def _live(status):
    return [a for a in status.assignments if a.intent is not Intent.UNLOAD] if status else []


def _is_loaded(fleet, model, order):
    copy = fleet.copy(model, order.node, order.revision)
    return copy is not None and copy.state is CopyState.READY


def _is_raised(seen, new, name, size):
    """Whether a copy reserves more because its model declares more, and not as it has grown."""
    old = seen.statuses.get(new.model)
    declared = {each.revision: getattr(each, name) for each in old.granted} if old else {}
    for grant in new.granted:
        if declared.get(grant.revision, math.inf) < getattr(grant, name):
            for order in (a for a in _live(new) if a.revision == grant.revision):
                before = old.assignment(order.node, order.revision) or order
                copy = seen.copy(new.model, order.node, order.revision)
                had_bytes = max(size(before.footprint), size(copy.reserved) if copy else 0)
                if size(order.footprint) > had_bytes:
                    return True
    return False


def _on_the_move(fleet, status):
    """Returns the copies that a failing node makes leave, and those that leave for other reasons
    while a replacement loads."""
    spec, live = fleet.specs[status.model], _live(status)
    target = status.target and status.target.id
    is_trial = spec.canary_percent or spec.shadow_percent
    is_held = is_trial and status.serving and target not in (spec.promoted, status.stand_in)
    loading = {order.revision for order in live if not order.ready_at}
    forced, chosen = [], []
    for order in live:
        node = fleet.last_known(order.node)
        copy = fleet.copy(status.model, order.node, order.revision)
        if (node and node.phase is not Phase.SERVING) or (
            order.intent is Intent.MOVE
            and order.node in fleet.overfull_nodes
            and not order.is_outgrown
        ):
            forced.append(order)
        elif order.leak and order.leak.renew:
            chosen.append(order)
        elif loading:
            placed_by = status.spec_of(spec, order.revision)
            is_misplaced = node and not may_run(fleet, placed_by, node.labels)
            is_old = order.revision != target and target in loading and not is_held
            is_old = is_old or order.revision == status.stand_in
            moves = is_misplaced or order.intent is Intent.MOVE or (copy and copy.hung)
            if is_old or (
                moves and (order.revision in loading or not status.revision(order.revision))
            ):
                chosen.append(order)
    return forced, chosen
