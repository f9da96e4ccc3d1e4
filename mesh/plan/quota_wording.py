"""Puts an owner's quota into words and numbers. None of them names another model.

A status says what is left after every possible eviction. Unlike what is reserved at the moment,
that stays the same while the owner's on-demand models come and go.
"""

from collections.abc import Iterator

from mesh import humanize
from mesh.footprint import Basis, Sizing
from mesh.plan.draft import Draft
from mesh.plan.filters import Obstacle, Unfit
from mesh.plan.quota import Account, Claim
from mesh.state import Memory, Revision

_FIELDS = {None: "memory", 0: "gpu_memory"}  # By the index of a pooled size.


def blockage(draft: Draft, revision: Revision, unfit: Unfit) -> tuple[str, str]:
    """Returns why the quota allows no copy on that node, and the way out."""
    assert draft.quota and unfit.node
    claim, sizing = Claim(draft, revision), draft.sizing(revision, unfit.node, unfit.node.capacity)
    need = sizing.memory().pooled() + claim.grown
    if unfit.obstacle is not Obstacle.QUOTA:
        what = "its turn" if unfit.obstacle is Obstacle.REPLACING else "a copy that can be evicted"
        limit = _limit(draft, _short_of(need, claim.account.unreserved))
        return (
            f"waiting for {what}, as {draft.spec.owner} is at its {limit}",
            "Raise that, or wait.",
        )
    fits_alone = need.fits(draft.quota)
    left = claim.at_best(sizing.memory()) if fits_alone else draft.quota
    device = _short_of(need, left)
    needs = _needs(sizing, device)
    if grown_bytes := claim.grown.on(device):
        needs += f", and the {humanize.size(grown_bytes)} that its last copy grew by"
    ways = [f"Raise the owner's {_FIELDS[device]}"]
    if fits_alone:
        cause = f"revision {revision.id} needs {needs}, and {_left(draft, device, left)}"
        if claim.old:
            cause += " and the copy that this one replaces"
        ways += ["unload another of its models", "set copies.min: 0 on some"]
    else:
        limit = _limit(draft, device)
        cause = f"revision {revision.id} needs {needs}, and {draft.spec.owner} has a {limit}"
    return cause, ", or ".join(ways) + "." + _advice(draft, revision, sizing, device)


def ungranted(draft: Draft, revision: Revision, added: Memory, left: Memory) -> str:
    device = _short_of(added, left)
    field = _FIELDS[device]
    return (
        f"the new {field} would have the copies of revision {revision.id} reserve "
        f"{humanize.size(added.on(device))} more, and {_left(draft, device, left)}. They serve "
        f"with the size that they had. Raise the owner's {field}, or lower the model's."
    )


def over(draft: Draft) -> str:
    """Says that the owner is over its quota, or returns ""."""
    if not (draft.quota and (account := Account(draft)).is_over):
        return ""
    device = None if account.left.host_bytes < 0 else 0
    return f"{draft.spec.owner} is over its {_limit(draft, device)}"


def overgrown(draft: Draft) -> str:
    """Warns that the model is about to lose copies for its growth, or returns ""."""
    if not ((allowance := draft.status.allowance) and allowance.passed_at):
        return ""
    own = Account(draft).own
    device = None if own.host_bytes > allowance.size.host_bytes else 0
    return (
        f"it holds {humanize.size(own.on(device))} and was granted "
        f"{humanize.size(allowance.size.on(device))}, so it unloads unless the quota gets room"
    )


def notes(draft: Draft) -> Iterator[str]:
    """Says how much of each limit is reserved at the moment, for `explain`."""
    record = draft.fleet.owner(draft.spec.owner)
    limits = record.memory_bytes, record.gpu_memory_bytes
    reserved = draft.fleet.reserved_by(record.name)
    for device, limit in zip(_FIELDS, limits, strict=True):
        if draft.quota and limit is not None:
            size = reserved.on(device)
            yield f"{record.name} has reserved {humanize.size(size)} of its {_limit(draft, device)}"
    if draft.priority < draft.spec.priority:
        yield f"its priority counts as {draft.priority}, which is the max_priority of {record.name}"


def _limit(draft: Draft, device: int | None) -> str:
    assert draft.quota
    return f"{_FIELDS[device]} quota of {humanize.size(draft.quota.on(device))}"


def _left(draft: Draft, device: int | None, left: Memory) -> str:
    size = humanize.size(max(left.on(device), 0))
    limit = _limit(draft, device)
    return f"{draft.spec.owner} has {size} left of its {limit} after evicting its idle models"


def _short_of(need: Memory, left: Memory) -> int | None:
    """Returns the limit that is in the way, which is the one with the least to spare."""
    host_bytes, gpu_bytes = (left.on(device) - need.on(device) for device in _FIELDS)
    return 0 if need.on(0) and gpu_bytes < host_bytes else None


def _needs(sizing: Sizing, device: int | None) -> str:
    used = [gpu for gpu, size in enumerate(sizing.memory().gpu_bytes) if size]
    if device is None:
        return sizing.arithmetic()
    if len(used) == 1:
        return sizing.arithmetic(used[0], "one GPU")
    return f"{humanize.size(sum(sizing.memory().gpu_bytes))} on {len(used)} GPUs together"


def _advice(draft: Draft, revision: Revision, sizing: Sizing, device: int | None) -> str:
    basis = sizing.basis() if device is None else sizing.gpu_basis()
    advice = ""
    if basis is Basis.GUESSED:
        advice = (
            f" That size is an estimate: if the model takes less, declare its {_FIELDS[device]}."
        )
    elif basis is Basis.MEASURED:
        advice = " A reload forgets what was measured."
    if old := next((a for a in draft.staying() if a.revision != revision.id), None):
        advice += f" Revision {old.revision} keeps serving."
        if draft.may_be_held and (draft.spec.canary_percent or draft.spec.shadow_percent):
            advice += " A canary or a shadow needs room beside it."
    return advice
