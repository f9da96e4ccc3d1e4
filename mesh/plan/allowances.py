"""Tells what a model has been given under its owner's quota from what it has taken by growing.

While the owner is within its quota, a model's allowance is all that it holds. While the owner is
over, an allowance only shrinks, so the model is overgrown by whatever it adds. A model that comes
under a quota, by a new record or a takeover, starts with what it holds then.
"""

from dataclasses import replace

from mesh.plan import overlaps
from mesh.plan.draft import Draft
from mesh.plan.quota import Account
from mesh.state import NO_MEMORY, Allowance, Memory


def record(draft: Draft) -> None:
    """Stores what the owner's ledger needs to know. Call it after any assignment."""
    overlaps.record(draft)
    if draft.quota:
        account = Account(draft)
        update(account, _forced_on(account))


def update(account: Account, added: Memory = NO_MEMORY) -> Allowance:
    draft, held, left = account.draft, account.own, account.left
    old = draft.status.allowance
    if old is None or old.owner != draft.spec.owner:
        old = Allowance(draft.spec.owner, held)
    kept = held.at_most(old.size if old.passed_at else old.size + added)
    size = Memory(
        (kept if left.host_bytes < 0 else held).host_bytes,
        (kept if left.on(0) < 0 else held).gpu_bytes,
    )
    is_timed = old.passed_at and not draft.in_the_future(old.passed_at)
    passed_at = 0.0 if size == held else old.passed_at if is_timed else draft.now
    if not size.fits(old.size):
        draft.reserve()
    if passed_at and draft.now < (due_at := passed_at + draft.policy.overgrown_for_s):
        draft.wake(due_at)
    if (new := Allowance(old.owner, size, passed_at)) != draft.status.allowance:
        draft.status = replace(draft.status, allowance=new)
    return new


def _forced_on(account: Account) -> Memory:
    """A drain may have to use a node on which the copy is larger. That is not growth."""
    stored = account.draft.fleet.statuses.get(account.draft.name)
    added = NO_MEMORY
    for pair in account.overlaps.pairs:
        if stored and pair.is_forced and pair.new and pair.new.ticket > stored.last_ticket:
            added += pair.new.footprint.pooled() - pair.shared
    return added
