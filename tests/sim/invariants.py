"""What holds at every step. The rules are restated here, not borrowed from `mesh`.

1. No planned change fails a request, makes one wait, or takes away a model's last serving copy.
2. No load starts that would take a node's reservations past its capacity.
3. Only a ready copy gets traffic, and readiness says what a request would meet.
4. Automatic tries of a failing load stop at `retry.attempts`. No load is tried on a node that is
   known to lack its backend, from the node's own list or from a load that has failed there.
6. No wording alone withdraws a copy, or runs a request again.
8. While a copy can hand on its files, only a new spec changes the revision that a model runs.

The fifth and the tenth are in `convergence`, and the seventh in `isolation`.
"""

from collections import Counter
from contextlib import contextmanager

from mesh import files, killers
from mesh.plan.draft import Act
from mesh.spec import Strategy
from mesh.state import NO_MEMORY, CopyState, Fault, Intent
from tests.sim import owners, trials, zones
from tests.sim.host import LINGER_S
from tests.sim.isolation import is_shadow
from tests.sim.leaks import has_outgrown_its_node
from tests.sim.offers import Met
from tests.sim.traffic import Outcome
from tests.sim.triton import NO_BACKEND
from tests.sim.violation import Violation

_FAULTS = {Met.UNLOADED, Met.STOPPING, Met.FULL, Met.BROKEN_CONNECTION}


def serving(fleet, model, with_shadows=False):
    """The copies that a model's callers can count on, according to `fleet`."""
    status = fleet.status(model)
    if status is None:
        return []
    found = []
    for copy in fleet.copies(model):
        if copy.state is CopyState.READY and (with_shadows or not is_shadow(status, copy.revision)):
            order = status.assignment(copy.node, copy.revision)
            if order.intent is not Intent.UNLOAD if order else status.revision(copy.revision):
                found.append(copy)
    return found


class Watch:
    def __init__(self, world):
        self.world = world
        # The revision of the store since which a model has served with no fault in the way.
        self._steady_since = {}
        self._tries = {}  # For each model, failed loads by revision; inspections under "".
        self._last_try_at = {}
        self._no_backend = {}  # For each model, the loads that have failed for want of one.

    def shake(self):
        """A fault: nothing is promised of a model until it is seen to serve again."""
        self._steady_since.clear()

    def excuse(self, model):
        self._steady_since.pop(model, None)

    def steady_since(self, model):
        return self._steady_since.get(model)

    def forget_history(self):
        """etcd has been replaced or repaired, and counts start again from what it now holds."""
        self.shake()
        self._tries.clear()
        self._no_backend.clear()

    def step(self):
        world = self.world
        for model in world.store.fleet.specs:
            if model in self._steady_since:
                if not world.really_ready(model):
                    raise Violation(1, f"{model} has lost its last copy, and no fault took it")
            elif self._is_steady(model):
                self._steady_since[model] = world.store.revision

    def load_starts(self, host, copy, revision):
        unaccounted = host.driver.machine.memory.account.unaccounted.at_most(host.capacity)
        there = [*host.driver.reserving.values(), unaccounted]
        total, capacity = sum(there, copy.reserved), host.capacity
        used = [None, *(gpu for gpu, size in enumerate(copy.reserved.gpu_bytes) if size)]
        if copy.reserved == NO_MEMORY or any(total.on(each) > capacity.on(each) for each in used):
            raise Violation(2, f"{host.id} loads {copy.model}, making {total} of {capacity}")
        self._check_gpus(host, copy, revision)
        self.world.isolation.takes_slot(host, copy)

    def admitted(self, host, local, call):
        if local.copy.state is not CopyState.READY and not call.is_later_step:
            raise Violation(3, f"{host.id} admits a request to {local.copy}")

    def unload_starts(self, host, local):
        working = [v for v in host.front.visits if v.requests is local.requests and v.answers]
        if working and not local.copy.hung:
            raise Violation(1, f"{host.id} unloads {local.slot} under its requests")
        holds_state = any(each.open and each.at == (host, local) for each in self.world.sequences)
        if holds_state and not (local.copy.hung or local.copy.problem):
            raise Violation(1, f"{host.id} unloads {local.slot} under an open sequence")

    def released(self, host, local):
        """The node is about to give the copy's memory to others."""
        again = any(other.slot == local.slot for other in host.driver.reserving)
        if local.slot in host.triton.index and not (again or host.driver.triton_lost):
            raise Violation(2, f"{host.id} frees the memory of {local.slot}, which Triton holds")

    def _check_gpus(self, host, copy, revision):
        """What it reserves is where its rewritten config will put it."""
        asked, (main, *helpers) = revision.recipe.gpus, revision.parts
        used = tuple(gpu for gpu, size in enumerate(copy.reserved.gpu_bytes) if size)
        if helpers or asked is None:
            return
        if asked and main.engine and main.engine.width > 1:
            right = used == main.engine.gpus
        else:
            right = used == copy.gpus and len(used) == asked
        if not right:
            raise Violation(2, f"{host.id} loads {copy}, which has asked for {asked} GPUs")
        self.world.seen["copy on a GPU other than the first"] += any(copy.gpus)

    def chosen(self, host, model, holder):
        fleet, where = host.view.fleet, (holder.node, holder.revision)
        known = (*fleet.copies(model), *fleet.lapsed_copies(model))
        states = [copy.state for copy in known if (copy.node, copy.revision) == where]
        if states != [CopyState.READY]:
            raise Violation(3, f"{host.id} sends {model} to {holder}, which is {states}")
        if is_shadow(fleet.status(model), holder.revision):
            raise Violation(3, f"{host.id} sends a caller of {model} to its shadow")

    def withdrawal(self, host, slot, text, lost):
        if not lost:
            raise Violation(6, f"{host.id} withdraws {slot} for the words {text!r}")
        self.shake()

    def request(self, host, call, route, outcome, met):
        """`met` is what the call has met since it began, or last waited."""
        model, unreachable = call.model, Met.UNREACHABLE in met
        if call.runs > 1 + min(call.met.count(Met.BROKEN_CONNECTION), 1):
            raise Violation(6, f"a request for {model} runs {call.runs} times, after {call.met}")
        if route is None or (outcome is not Outcome.ANSWERED and _FAULTS.intersection(met)):
            return
        if call.is_later_step:
            if outcome is not Outcome.ANSWERED and call.sequence.is_owed_a_step(host):
                raise Violation(1, f"a step of {call.step} at {host.id} {outcome}, after {met}")
            return
        if outcome is Outcome.ANSWERED and not route.ready:
            raise Violation(3, f"{host.id} says that {model} is not ready, and answers for it")
        if outcome is not Outcome.ANSWERED and self._owes_answer(host, model, unreachable):
            raise Violation(1, f"a request for {model} at {host.id} {outcome}")
        if route.ready and not self._knows_of_a_copy(host, model):
            if outcome is Outcome.REFUSED or host.view.fleet.specs[model].min_copies:
                raise Violation(3, f"{host.id} says that {model} is ready, yet a request {outcome}")

    @contextmanager
    def commit(self, plan, seen):
        """Around a commit. `seen` is the planner's view."""
        fleet = self.world.store.fleet
        before = {model: (fleet.status(model), serving(fleet, model)) for model in plan.writes}
        self.world.owners.commit(seen, plan)
        yield
        for model, (old, served) in before.items():
            new = fleet.status(model)
            if old and new:
                self._count_tries(seen, old, new)
                self._check_formats(seen, old, new)
                self._check_sizes(seen, plan, old, new)
                self._check_revision(seen, old, new)
                self.world.isolation.commit(seen, old, new)
                self.world.leaks.commit(seen, plan, old, new)
                trials.commit(self.world, seen, old, new)
                zones.commit(self.world, seen, plan, old, new)
            else:
                self._tries.pop(model, None)
            left = serving(fleet, model)
            if new and any(copy not in left for copy in served):
                if self._may_have_a_gap(plan, seen, model, served):
                    self.excuse(model)
                elif not left:
                    raise Violation(1, f"the planner orders away the last copy of {model}")

    def _check_revision(self, seen, old, new):
        if old.proven and old.generation == new.generation and _target(old) != _target(new):
            orders = {(a.node, a.revision) for a in old.assignments if a.ready_at}
            for copy in serving(seen, old.model):
                if copy.revision == _target(old) and (copy.node, copy.revision) in orders:
                    raise Violation(
                        8, f"{old.model} gets other files, though {copy.node} has its own"
                    )

    def _check_formats(self, seen, old, new):
        failed = self._no_backend.setdefault(new.model, set())
        for order in _pending(old):
            copy, node = (
                seen.copy(new.model, order.node, order.revision),
                seen.nodes.get(order.node),
            )
            if copy and copy.ticket == order.ticket and _lacks_backend(copy):
                failed.add((node.boot, order.revision))
        if old.generation != new.generation:
            failed.clear()
        failed -= {each for each in failed if not new.revision(each[1])}
        for order in _pending(new):
            if order.ticket > old.last_ticket and (revision := new.revision(order.revision)):
                has = seen.nodes[order.node].formats
                unlisted = has and {part.needs_format for part in revision.parts} - {"", *has}
                if unlisted or (order.boot, order.revision) in failed:
                    raise Violation(4, f"{new.model} is sent to {order.node}, without its backend")

    def _check_sizes(self, seen, plan, old, new):
        """A copy is assigned with the most that any of its revision is known to take."""
        for order in _pending(new) if new.model == plan.model else ():
            known = [c.corrected for c in seen.copies(new.model) if c.revision == order.revision]
            known += [r.parts for r in (old.revision(order.revision),) if r]
            size_bytes = max((parts[0].measured_bytes for parts in known if parts), default=0)
            if order.ticket > old.last_ticket and size_bytes and old.revision(order.revision):
                self.world.seen["copy sized by a measurement"] += 1
                if order.footprint.host_bytes < size_bytes:
                    raise Violation(2, f"{order} is less than the {size_bytes} measured")

    def _is_steady(self, model):
        world = self.world
        copies = serving(world.store.fleet, model)
        if not copies:
            return False
        real, status = world.really_ready(model), world.store.fleet.status(model)
        orders = [status.assignment(copy.node, copy.revision) for copy in copies]
        acknowledged = any(o and o.ticket == c.ticket for o, c in zip(orders, copies, strict=True))
        return acknowledged and all(copy in real for copy in copies)

    def _owes_answer(self, host, model, unreachable):
        since, view, log = self._steady_since.get(model), host.view, self.world.store.log
        if since is None or not view.follows(self.world.store) or view.revision < since:
            return False
        # A node lingers for views that lag. One that is further behind finds it gone.
        behind_s = 0 if view.current else self.world.now - log[view.revision][0]
        return not (unreachable and behind_s >= LINGER_S)

    def _knows_of_a_copy(self, host, model):
        fleet = host.view.fleet
        known = (*fleet.copies(model), *fleet.lapsed_copies(model))
        return any(copy.state is CopyState.READY for copy in known)

    def _may_have_a_gap(self, plan, seen, model, served):
        world = self.world
        spec, status = seen.specs[model], plan.writes[model]
        if outgrown := [copy for copy in served if has_outgrown_its_node(seen, copy)]:
            served = [copy for copy in served if not (copy in outgrown or copy.hung)]
        if all(c.overdue or killers.is_blamed(status, c.revision) for c in served):
            return True  # The model's own fault takes it.
        if model == plan.model and not serving(world.store.fleet, model):
            if world.owners.has_outgrown_its_quota(seen, spec):
                return True
        stand_in = status.stand_in or seen.status(model).stand_in
        if spec.strategy is Strategy.REPLACE and (status.target or stand_in):
            if all(c.revision != _target(status) or c.revision == stand_in for c in served):
                return True
        if any(d.act is Act.EVICT and d.model == model for d in plan.decisions):
            own, claimant = (owners.priority(seen, each) for each in (spec, seen.specs[plan.model]))
            if own < claimant or (own == claimant and not spec.min_copies):
                return True
        if spec.min_copies:
            return False
        if world.owners.may_unload_idle(seen, spec):
            return True
        idle_since = world.now - world.policy.idle_after_s
        return all(not u.busy and u.last_used_at <= idle_since for u in seen.usage(model))

    def _count_tries(self, seen, old, new):
        model = new.model
        tries, policy = self._tries.setdefault(model, Counter()), seen.specs[model].retry
        if not self._note_loads(seen, old, new, tries):
            self._note_inspection(seen, old, new, tries)
        if old.generation != new.generation or _target(old) != _target(new):
            tries.clear()

        fresh = [a for a in _pending(new) if a.ticket > old.last_ticket]
        for order in fresh:
            copy = seen.copy(model, order.node, order.revision)
            if copy in serving(seen, model, with_shadows=True):
                continue  # Adopted.
            if tries[order.revision] >= policy.attempts:
                raise Violation(4, f"{model} is loaded again after {dict(tries)} failures")
        if new.inspection and not old.inspection and tries[""] >= policy.attempts:
            due_at = self._last_try_at[model] + policy.max_backoff_s
            earned = any(usage.last_used_at >= due_at for usage in seen.usage(model))
            if policy.attempts == 1 or not earned:
                raise Violation(4, f"{model} is inspected again after {dict(tries)} failures")

    def _note_loads(self, seen, old, new, tries):
        """Count the outcomes that the planner had before it. Returns whether the target had any."""
        still = {order.ticket for order in _pending(new)}
        ended = [order for order in _pending(old) if order.ticket not in still]
        copies = [(a, seen.copy(new.model, a.node, a.revision)) for a in ended]
        for order, copy in copies:
            if copy and copy.ticket == order.ticket:
                if copy.state is CopyState.READY:
                    tries[order.revision] = tries[""] = 0
                elif copy.problem and copy.problem.fault is Fault.ERROR:
                    tries[order.revision] += not _lacks_backend(copy)
        return any(order.revision == _target(old) for order in ended)

    def _note_inspection(self, seen, old, new, tries):
        model, asked = new.model, old.inspection
        if asked is None or new.inspection == asked:
            return
        for finding in seen.findings(model):
            if (finding.node, finding.ticket) == (asked.node, asked.ticket):
                self._last_try_at[model] = self.world.now
                if not finding.problem or files.pinned_since(seen, new):  # A copy has loaded since.
                    tries[""] = 0
                    continue
                tries[""] += finding.problem.fault is Fault.ERROR
                # The listing will have changed if it works again, which earns one download.
                if target := _target(old):
                    tries[target] = min(tries[target], seen.specs[model].retry.attempts - 1)


def _lacks_backend(copy):
    return copy.problem is not None and copy.problem.cause.startswith(NO_BACKEND)


def _pending(status):
    return [a for a in status.assignments if a.intent is not Intent.UNLOAD and not a.ready_at]


def _target(status):
    return status.target and status.target.id
