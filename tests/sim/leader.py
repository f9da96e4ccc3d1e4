"""The planner's loop. It learns that it has been deposed only when a commit is fenced."""

from mesh.fleet import Key, Kind
from mesh.plan import moves
from mesh.plan.work_queue import WorkQueue

PLANS_PER_TICK = 12


class Leader:
    def __init__(self, world, host):
        self.world, self.host = world, host
        self.work_queue = None
        self.idle = False
        self.rebalance_at = world.now + world.policy.rebalance_every_s
        self._awaited = world.store.revision  # Its election, and then each commit.
        self._notices_at = None
        host.say("is the planner")

    def notice(self, touched):
        self.idle = False
        if self.work_queue:
            self.work_queue.notice(touched)

    def next_timer_at(self):
        return min(self.work_queue.next_timer_at(), self.rebalance_at)

    def tick(self):
        world, view = self.world, self.host.view
        if world.store.leader is not self:
            self._notices_at = self._notices_at or world.now + 3
            if world.now >= self._notices_at:
                self.host.leader = None
                return
        self.idle = False
        for _ in range(PLANS_PER_TICK):
            if view.revision < self._awaited or self.host.leader is not self:
                return
            self.work_queue = self.work_queue or WorkQueue(view.fleet)
            if world.now >= self.rebalance_at:
                self._rebalance()
            elif model := self.work_queue.pop(world.now):
                jitter = world.rng.random()
                plan = world.core.plan(view.fleet, model, world.now, world.policy, jitter)
                self.work_queue.planned(
                    plan
                )  # First, so that room freed during the write wakes it.
                if not self._commit(plan):
                    self.work_queue.add([model])
            else:
                self.idle = world.store.leader is self
                return

    def _rebalance(self):
        world, fleet = self.world, self.host.view.fleet
        self.rebalance_at = world.now + world.policy.rebalance_every_s
        self.work_queue.notice(fleet.forget_lapsed(world.now))
        plan = moves.rebalance(fleet, world.now, world.policy)
        if plan and self._commit(plan):
            world.seen["rebalance"] += 1

    def _commit(self, plan):
        if not plan.writes:
            return True
        world, store, host = self.world, self.world.store, self.host
        if store.leader is not self:
            world.seen["fenced commit"] += 1
            host.leader = None
            return False
        if accepted := store.unchanged(plan, host.view):
            for decision in plan.decisions:
                world.seen[decision.act] += 1
                host.say(f"plans {decision.model}: {decision.reason}")
            with world.watch.commit(plan, host.view.fleet):
                changes = [(Key(Kind.STATUS, model), new) for model, new in plan.writes.items()]
                store.write(changes, world.now)
            world.last_commit_at = world.now
        else:
            world.seen["conflict"] += 1
        self._awaited = store.revision
        if world.now >= host.stalled_until:
            host.catch_up()
        return accepted
