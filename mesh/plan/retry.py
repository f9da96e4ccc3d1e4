"""The budget for loads that fail."""

import math
from collections.abc import Iterable
from dataclasses import replace

from mesh import humanize
from mesh.spec import RetryPolicy
from mesh.state import Failure, Fault, Node, Problem, Unreadable, Usage

NODES_REMEMBERED = 8
_MOUNTS_CHANGE_S = 30.0
# The first death during a load may be a neighbour's doing, and a change of files an update.
_FORGIVEN_ONCE = (Fault.CRASHED, Fault.CHANGED)


def failed(
    before: Failure | None,
    problem: Problem,
    node: str,
    digest: str,
    policy: RetryPolicy,
    now: float,
    jitter: float,
) -> Failure:
    """Returns the `Failure` after one more failed try. `jitter` is drawn from [0, 1)."""
    before = before or Failure(0, "", "", now, now)
    others = tuple(n for n in before.nodes if n != node)
    nodes = others if problem.resumable else (*others, node)[-NODES_REMEMBERED:]
    after = replace(before, cause=problem.cause, node=node, at=now, digest=digest, nodes=nodes)
    after = replace(after, lasting=problem.lasting)
    if problem.fault in _FORGIVEN_ONCE and problem.fault not in before.forgiven:
        return replace(after, next_try_at=now, forgiven=(*before.forgiven, problem.fault))
    attempts = min(before.attempts + 1, policy.attempts)
    wait_s = backoff_s(attempts, policy) * (1 - jitter / 2)
    return replace(after, attempts=attempts, next_try_at=now + wait_s)


def unreadable_on(node: Node, before: tuple[Unreadable, ...], now: float) -> tuple[Unreadable, ...]:
    attempts = 1 + sum(entry.attempts for entry in before if entry.node == node.id)
    others = (entry for entry in before if entry.node != node.id)
    return (*others, Unreadable(node.id, now, node.boot, attempts))


def reads_again_at(entry: Unreadable, policy: RetryPolicy) -> float:
    """Returns when to retry a node that could not read the source. Each node has its own budget."""
    if entry.attempts >= policy.attempts:
        return math.inf
    return entry.at + max(backoff_s(entry.attempts, policy), _MOUNTS_CHANGE_S)


def spent(failure: Failure | None, policy: RetryPolicy) -> bool:
    return failure is not None and failure.attempts >= policy.attempts and failure.next_try_at > 0


def earned(failure: Failure, policy: RetryPolicy, usage: Iterable[Usage]) -> bool:
    """Whether a request has come late enough to earn a model one more try past its budget."""
    due_at = failure.at + policy.max_backoff_s
    may_earn = policy.attempts > 1 and not failure.rolled_back
    return may_earn and any(entry.last_used_at >= due_at for entry in usage)


def loads_allowed(failure: Failure | None, policy: RetryPolicy) -> int:
    """Returns how many loads may run at once without their failures overrunning the budget."""
    if failure is None:
        return policy.attempts
    return 1 if failure.next_try_at == 0 else 0


def describe(failure: Failure, policy: RetryPolicy) -> str:
    when = f"on {failure.node} at {humanize.moment(failure.at)}"
    tries = f"attempt {failure.attempts} of {policy.attempts}, " if failure.attempts else ""
    if spent(failure, policy):
        return f"{failure.cause} ({tries}{when}; no tries left)"
    next_try = (
        f"; next try at {humanize.moment(failure.next_try_at)}" if failure.next_try_at else ""
    )
    return f"{failure.cause} ({tries}{when}{next_try})"


def backoff_s(attempts: int, policy: RetryPolicy) -> float:
    return min(policy.backoff_s * 2.0 ** min(attempts - 1, 40), policy.max_backoff_s)
