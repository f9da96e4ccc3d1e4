"""Brings an owner that is over its quota back towards it.

Copies go in this order, until the rest fit:

1. those that a ready copy has replaced, unless that is of a new revision which is too large;
2. those above their model's `copies.min`, and on-demand ones idle for `--scale-down-after`;
3. loads under way, canaries and shadows, and all but one of each model's copies, from the lowest
   priority up. No model pays here for another's overgrowth (`mesh.plan.allowances`);
4. after a grace, any copy of an overgrown model, from the lowest priority and the most overgrown
   on. Such a model first evicts what it could if it were loading.

A last copy within its allowance stays, so a lowered quota stops no model. Each of the owner's
models then says that the owner is over its quota.

A larger `memory` or `gpu_memory` in a spec would also raise what loaded copies reserve. It is
granted only once the quota has room for it, and until then they keep the sizes that they have.
"""

from dataclasses import replace

from mesh.plan import allowances, eviction, observe, overlaps, quota_wording, scaling, zones
from mesh.plan.draft import Draft, Plan
from mesh.plan.eviction import Entitlement, Tier, Victim
from mesh.plan.quota import Account
from mesh.state import NO_MEMORY, Assignment, Cut, Grant, Memory, Revision, pooled

_RECHECK_S = 5.0
_SPARE = (Tier.SURPLUS, Tier.BUSY_SURPLUS, Tier.ON_DEMAND)


def shed(draft: Draft) -> Plan | None:
    """Unloads this model's share of the excess. If other models' copies are to go first, it returns
    the plan that evicts them, which takes the place of the draft's."""
    if not draft.quota:
        if draft.status.granted or draft.status.cut or draft.status.allowance:
            draft.status = replace(draft.status, granted=(), cut=None, allowance=None)
        return None
    _forget_cut(draft)
    if victims := _grant_sizes(draft):
        return _evicting(draft, victims)
    allowances.update(account := Account(draft))
    if not account.is_over:
        return None
    _unload_while_over(draft, _replaced(draft), account.left, "it has been replaced")
    _unload_if_idle(draft)
    victims = _cut_to_one(draft) or _cut_overgrowth(draft)
    return _evicting(draft, victims) if victims else None


def _cut_to_one(draft: Draft) -> tuple[Victim, ...]:
    """Unloads copies that leave no gap, or returns those of other models that are to go first."""
    account = Account(draft)
    left = account.left + account.others_overgrowth
    own = [order for order in _expendable(draft) if order.footprint.pooled().eases(left)]
    if (surplus := len(account.overlaps.counted) - max(draft.spec.min_copies, 1)) > 0:
        own = own[:surplus]  # These outrank nobody. The next plan comes to the rest.
    if not (cut := _unload_while_over(trial := draft.trial(), own, left, "")):
        return ()
    found = Account(trial).candidates(Entitlement.REQUIRED, left, gently=True).victims
    if first := [v for v in found if v.due and v.assignment.footprint.pooled().eases(left)]:
        return eviction.fewest(first, [], left) or tuple(first)
    _note_cut(draft, _unload_while_over(draft, cut, left, quota_wording.over(draft)))
    return ()


def _cut_overgrowth(draft: Draft) -> tuple[Victim, ...]:
    """Unloads what the model holds beyond its allowance once the grace is over, or returns the
    copies of other models that make room for it."""
    allowance, grace_s = allowances.update(account := Account(draft)), draft.policy.overgrown_for_s
    if not allowance.passed_at or draft.now < allowance.passed_at + grace_s:
        return ()
    ahead = NO_MEMORY
    if draft.now < (latest_at := allowance.passed_at + 2 * grace_s):  # Their graces may end later.
        ahead = _held_by_those_ahead(draft, account.own - allowance.size)
        draft.wake(latest_at)
        draft.wait_for_room()

    def is_due(account: Account) -> bool:
        return (account.own - allowance.size).eases(account.left + ahead)

    if not is_due(account):
        return ()
    trial, short = draft.trial(), account.left + ahead
    trial.status = replace(trial.status, assignments=())
    found = Account(trial).candidates(Entitlement.REQUIRED, short).victims
    if victims := eviction.fewest([each for each in found if each.due], [], short):
        return victims
    why = f"it has outgrown what it was granted, and {quota_wording.over(draft)}"
    own_part = short.at_least(allowance.size - account.own)
    cut = _unload_while_over(draft, _expendable(draft), own_part, why)
    while is_due(account := Account(draft)):
        copies = (a for a in account.overlaps.counted if a.footprint.pooled().eases(short))
        cut.append(max(copies, key=lambda a: (_share(draft, a.footprint), not draft.ready(a))))
        draft.unload(cut[-1], why)
    _note_cut(draft, cut)
    draft.reserve()
    return ()


def _held_by_those_ahead(draft: Draft, overgrowth: Memory) -> Memory:
    fleet = draft.fleet
    ledger = fleet.owner_ledger(draft.spec.owner)

    def turn(model: str, size: Memory) -> tuple[int, float, str]:
        return fleet.priority_of(fleet.specs[model]), -_share(draft, size), model

    own = turn(draft.name, overgrowth)
    others = (each for each in ledger.overgrown.items() if each[0] != draft.name)
    return sum(
        (ledger.holdings[m].reserved for m, size in others if turn(m, size) < own), NO_MEMORY
    )


def _share(draft: Draft, size: Memory) -> float:
    assert draft.quota
    return size.pooled().share_of(draft.quota)


def record(draft: Draft) -> None:
    """Stores what the owner's ledger and later plans need to know. Call it after any assignment."""
    allowances.record(draft)
    if draft.quota:
        status = draft.status
        held = [a.revision for a in status.assignments]
        held += [status.serving.id] if status.serving else []
        known = {grant.revision: grant for grant in status.grants}
        granted = tuple(known.get(each) or _asked(draft, each) for each in sorted(set(held)))
        if granted != status.granted:
            draft.status = replace(status, granted=granted)


def _asked(draft: Draft, revision: str) -> Grant:
    spec = draft.status.asked_of(draft.spec, revision)
    return Grant(revision, spec.memory_bytes, spec.gpu_memory_bytes, draft.status.generation)


def _grant_sizes(draft: Draft) -> tuple[Victim, ...]:
    """Returns the copies that must be evicted first, if any. A revision that the spec has left
    behind is never made larger, as the new sizes are meant for its successor."""
    for grant in draft.status.grants:
        if (asked := _asked(draft, grant.revision)) == grant:
            continue
        granted = tuple(asked if each is grant else each for each in draft.status.granted)
        trial = draft.trial()
        trial.status = replace(trial.status, granted=granted)
        observe.resize(trial, grant.revision)
        added = (pooled(trial.live()) - pooled(draft.live())).at_least(NO_MEMORY)
        revision = draft.status.revision(grant.revision)
        if not (revision and revision.recipe == draft.spec.recipe):
            if not added.fits(NO_MEMORY) or not draft.live(grant.revision):
                continue
        elif (victims := _room_to_grow(draft, revision, added)) is None:
            continue
        elif victims:
            return victims
        draft.status = replace(draft.status, granted=granted)
        observe.resize(draft, grant.revision)
        draft.reserve()
    return ()


def _room_to_grow(draft: Draft, revision: Revision, added: Memory) -> tuple[Victim, ...] | None:
    account = Account(draft)
    left = account.left if account.by_choice <= 1 else account.unreserved
    short = added.left_of(left if added.host_bytes else Memory(0, left.gpu_bytes))
    if eviction.is_whole(short):
        return ()
    found = account.candidates(Entitlement.REQUIRED, short).victims
    found = [each for each in found if each.tier is not Tier.REQUIRED]
    if victims := eviction.fewest([v for v in found if v.due and v.tier in _SPARE], [], short):
        return victims
    if eviction.fewest(found, [], short):
        draft.wake(draft.now + _RECHECK_S)
    at_best = sum((each.assignment.footprint.pooled() for each in found), account.left)
    draft.ungranted = quota_wording.ungranted(draft, revision, added, at_best)
    draft.wait_for_room()
    return None


def _evicting(draft: Draft, victims: tuple[Victim, ...]) -> Plan:
    relief = Draft(draft.fleet, draft.spec, draft.now, draft.policy, draft.jitter)
    for victim in victims[: eviction.AT_ONCE]:
        eviction.carry_out(relief, victim)
        if victim.tier is Tier.REQUIRED and not (status := relief.others[victim.model]).cut:
            relief.others[victim.model] = replace(status, cut=Cut(status.generation))
    relief.reserve()
    relief.wake(draft.now)
    return relief.plan()


def _keeper(draft: Draft) -> Assignment | None:
    """Chooses the copy that stays whatever the quota: the one with the longest future."""
    ready = [a for a in draft.all_ready() if not (draft.is_shadow(a) or draft.draining(a))]
    if _is_too_large_to_take_over(draft, ready):
        ready = [a for a in ready if draft.status.target and a.revision != draft.status.target.id]
    revisions, current = {a.revision for a in ready}, draft.status.current

    def transience(order: Assignment) -> tuple[bool, bool, bool, bool, int]:
        return (
            bool(draft.why_leaving(order)),
            any(overlaps.supersedes(draft, each, order.revision) for each in revisions),
            draft.status.revision(order.revision) is None,
            current is None or order.revision != current.id,
            order.footprint.host_bytes,
        )

    return min(ready, key=transience, default=None)


def _is_too_large_to_take_over(draft: Draft, ready: list[Assignment]) -> bool:
    """Whether a new revision has turned out larger than the old one, and than the quota allows."""
    target = draft.status.target
    new = [a.footprint.pooled() for a in ready if target and a.revision == target.id]
    old = [a.footprint.pooled() for a in ready if target and a.revision != target.id]
    if draft.status.proven or not (new and old):
        return False
    return (new[0] - old[0]).eases(sum(old, Account(draft).left))


def _expendable(draft: Draft) -> list[Assignment]:
    """Lists the copies that can go without a gap, the least missed first."""
    keeper, pairs = _keeper(draft), overlaps.Overlaps(draft)
    free = [a for a in pairs.counted if not (a == keeper or pairs.is_paired(a))]
    free = [a for a in free if not draft.draining(a)]
    if keeper is None:
        free = [a for a in free if draft.is_shadow(a) or not (a.ready_at or draft.serves(a))]

    free.sort(key=lambda order: order.footprint.host_bytes)
    turns = zones.in_turns(draft, [keeper, *free] if keeper else free)

    def worth(order: Assignment) -> tuple[bool, bool, int, int]:
        is_alike = keeper is not None and order.revision == keeper.revision
        return draft.ready(order), is_alike, -turns[order.ticket][0], -order.footprint.host_bytes

    return sorted(free, key=worth)


def _replaced(draft: Draft) -> list[Assignment]:
    if not (keeper := _keeper(draft)) or draft.why_leaving(keeper):
        return []
    return [
        order
        for order in _expendable(draft)
        if draft.why_leaving(order) or overlaps.supersedes(draft, keeper.revision, order.revision)
    ]


def _unload_while_over(
    draft: Draft, copies: list[Assignment], left: Memory, why: str
) -> list[Assignment]:
    keeper, gone = _keeper(draft), []
    for order in copies:
        if order.footprint.pooled().eases(left):
            draft.unload(order, why)
            left += order.footprint.pooled()
            gone.append(order)
    if gone:
        draft.reserve()
        draft.rely_on(draft.name, [keeper] if keeper else [])
    return gone


def _unload_if_idle(draft: Draft) -> None:
    account, live = Account(draft), draft.live()
    if draft.spec.min_copies or not any(a.footprint.pooled().eases(account.left) for a in live):
        return
    if scaling.callers_wait(draft) or not all(a.ready_at for a in live):
        return
    used_at = max(scaling.last_used_at(draft), *(a.ready_at for a in live))
    if draft.now < (due_at := used_at + draft.policy.scale_down_after_s):
        draft.wake(due_at)
        return
    for order in live:
        draft.unload(order, f"it is idle, and {quota_wording.over(draft)}")
    draft.status = replace(draft.status, wanted=0, oversupplied_since=0.0)
    draft.reserve()


def _note_cut(draft: Draft, copies: list[Assignment]) -> None:
    """The next copy needs room for what these grew by, or it would be cut in its turn."""
    grown = draft.status.cut.grown if draft.status.cut else NO_MEMORY
    for order in copies:
        node, revision = draft.fleet.nodes.get(order.node), draft.status.revision(order.revision)
        if node and revision:
            fresh = draft.footprint(revision, node)
            grown = grown.at_least(order.footprint.pooled() - fresh.pooled())
    draft.status = replace(draft.status, cut=Cut(draft.spec.generation, grown))


def _forget_cut(draft: Draft) -> None:
    status = draft.status
    if status.cut:
        is_whole = status.target and len(draft.staying(status.target.id)) >= status.wanted > 0
        if is_whole or status.cut.generation != draft.spec.generation:
            draft.status = replace(status, cut=None)
