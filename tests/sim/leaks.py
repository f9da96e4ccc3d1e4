"""Models that grow with each request, which one world in four has. The rules are restated.

- A copy is named only if its own memory has grown since it loaded.
- A renewal takes a load slot, and room that its node has.
- A revision has no more replacements than `retry.attempts`, and one for each `retry.max_backoff`.
- Some of them are caches, which stop. One that its node can hold is not renewed, nor fails.
- Once the faults stop, no node is 5% too full for a growing copy, and no renewal is left open.
"""

import random
from collections import defaultdict
from dataclasses import replace

from mesh.footprint import Sizing
from mesh.plan.draft import Act
from mesh.state import NO_MEMORY, CopyState, Intent, Phase
from tests.sim.host import MAX_LOADS
from tests.sim.sources import UNIT
from tests.sim.violation import Violation


def has_outgrown_its_node(fleet, copy):
    known, node = fleet.copy(copy.model, copy.node, copy.revision), fleet.nodes.get(copy.node)
    if not (node and known and known.is_growing) or known.growth.jumped:
        return False
    left_bytes, whole_bytes = (
        node.capacity.host_bytes - _others_bytes(fleet, copy),
        node.whole.host_bytes,
    )
    if max(known.reserved.host_bytes, known.growth.reserved_bytes) <= left_bytes + whole_bytes / 20:
        return False
    revision = fleet.status(copy.model).revision(copy.revision)
    if known.growth.added_bytes >= whole_bytes / 4 or revision is None:
        return True
    # With less added, it is the victim of its neighbours if a fresh copy would not fit either.
    return Sizing.of(fleet.specs[copy.model], revision, node).memory().host_bytes <= left_bytes


def _others_bytes(fleet, copy):
    orders = fleet.ledger(copy.node).orders.items()
    others = (o for slot, o in orders if slot != (copy.model, copy.revision))
    return sum(o.footprint.host_bytes for o in others if o.intent is not Intent.UNLOAD)


class Leaks:
    def __init__(self, world, seed):
        self.world, self._rng = world, random.Random(f"leaks {seed}")
        self._share = 0.6 if seed % 4 == 2 else 0.0
        self._replaced_at = defaultdict(list)

    def with_leak(self, files):
        if self._rng.random() >= self._share:
            return files
        leak_bytes = UNIT // self._rng.choice([2, 4, 8])
        files = replace(files, leak_bytes=leak_bytes, real_bytes=files.real_bytes or UNIT // 2)
        return replace(files, cache_bytes=self._rng.choice([0, 0, 0, 0, 2]) * UNIT)

    def max_memory_bytes(self):
        return self._rng.choice([0, 3, 3]) * UNIT if self._share else 0

    def refill_s(self):
        return self._rng.choice([8, 100]) if self._share else 8

    def tick(self):
        world = self.world
        hosts = world.running() if self._share and not world.healed else ()
        for name, spec in list(world.store.fleet.specs.items()) if hosts else ():
            if world.sources.files[spec.recipe.source].leak_bytes and self._rng.random() < 0.7:
                self._rng.choice(hosts).front.request(name)

    def forget_history(self):
        self._replaced_at.clear()

    def named(self, host, copy):
        model = host.triton.index.get((copy.model, copy.revision))
        self.world.seen["cache that is named"] += bool(model and model.files.cache_bytes)
        if model and model.size == model.fresh and not model.beside_bytes:
            if model.files.has_processes or not model.files.leak_bytes:
                raise Violation(7, f"{copy.model} is named on {host.id}, and has not grown")

    def renewal_starts(self, host, local):
        self.world.seen["leak that is renewed"] += 1
        total = sum(host.driver.reserving.values(), NO_MEMORY)
        needed_bytes = local.copy.growth.size_bytes + local.copy.growth.fresh_bytes
        if total.host_bytes > host.capacity.host_bytes:
            raise Violation(2, f"{host.id} renews {local.slot}, making {total} of {host.capacity}")
        if local.copy.reserved.host_bytes < needed_bytes:
            raise Violation(2, f"{host.id} renews {local.copy}, with no room for both")
        loads = [c for c in host.held.values() if c.state is CopyState.LOADING or _renews(c)]
        if len(loads) > MAX_LOADS:
            raise Violation(7, f"{host.id} renews {local.slot} without a load slot")

    def commit(self, seen, plan, old, new):
        world, policy = self.world, seen.specs[new.model].retry
        for order in new.assignments:
            before = old.assignment(order.node, order.revision)
            was_paid = before and before.is_outgrown and before.leak.since == _since(order)
            if order.is_outgrown and not was_paid:
                world.seen["leak that is moved"] += order.intent is Intent.MOVE
                if order.leak.renew and not seen.specs[new.model].max_memory_bytes:
                    self._check_cache(seen, old, order, "is renewed")
                times = self._replaced_at[new.uid, new.generation, order.revision]
                times.append(world.now)
                for earlier, at in enumerate(times):
                    earned = (world.now - at + 2) / policy.max_backoff_s  # Commits lag plans.
                    if len(times) - earlier > policy.attempts + earned:
                        raise Violation(4, f"{new.model} is replaced at {times}")
        for decision in plan.decisions:
            if decision.act is Act.FAIL and "has grown" in decision.reason:
                world.seen["leak that has spent its budget"] += 1
                for order in old.assignments:
                    gone = new.assignment(order.node, order.revision)
                    if order.node == decision.node and gone and gone.intent is Intent.UNLOAD:
                        self._check_cache(seen, old, order, "fails")

    def _check_cache(self, seen, status, order, fate):
        copy = seen.copy(status.model, order.node, order.revision)
        model = self.world.hosts[order.node].triton.index.get((status.model, order.revision))
        if not (copy and copy.is_growing and model and model.files.cache_bytes):
            return
        # The event `grow` can take a copy past the size of its cache.
        revision = status.revision(order.revision)
        reached_bytes = revision.reached_bytes if revision else 0
        full_bytes = (model.fresh.host_bytes + model.files.cache_bytes) * 17 / 16
        full_bytes = max(full_bytes, copy.growth.reserved_bytes, reached_bytes)
        if _others_bytes(seen, copy) + full_bytes <= seen.nodes[order.node].capacity.host_bytes:
            raise Violation(7, f"{status.model} {fate}, though {order.node} can hold its cache")

    def check(self, host):
        fleet = self.world.store.fleet
        growing = [copy for copy in host.held.values() if copy.is_growing]
        most_bytes = max((c.growth.added_bytes for c in host.held.values() if c.growth), default=0)
        least_bytes = min(most_bytes, host.record.whole.host_bytes / 4)
        growing = [copy for copy in growing if copy.growth.added_bytes >= least_bytes]
        if host.record.phase is Phase.SERVING and any(
            has_outgrown_its_node(fleet, copy) for copy in growing
        ):
            raise Violation(7, f"{host.id} is left overfull, with {growing}")
        for copy in filter(_renews, host.held.values()):
            raise Violation(5, f"{host.id} never ends the renewal of {copy}")


def _renews(copy):
    return copy.growth is not None and copy.growth.renewing


def _since(order):
    return order.leak and order.leak.since
