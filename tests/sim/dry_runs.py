"""Asks a simulated fleet's planner for a dry run of a drain, and then drains that node.

python -m tests.sim.dry_runs 3000    that many fleets

A rare fleet disagrees, as work that is under way can free room just before or after the drain asks
for it.
"""

import math
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random
from statistics import median
from typing import NamedTuple

from mesh.dry_run import drains
from mesh.dry_run.forecast import DrainForecast, Fate
from mesh.dry_run.rehearsal import Setting
from mesh.fleet import Key, Kind
from mesh.plan.draft import Policy
from mesh.spec import Recipe, Spec, applied
from mesh.state import Intent, ModelState, Phase
from tests.sim.sources import UNIT, Files
from tests.sim.world import STEP_S, Core, Crowd, World
from tests.support.dry_runs import finished

_PATIENCE_S = 3.0


class Trial(NamedTuple):
    forecast: DrainForecast
    stranded: tuple[str, ...]
    duration_s: float
    traits: set[str]
    world: World

    @property
    def agrees(self):
        return self.forecast.ok != bool(self.stranded)

    @property
    def without_room(self):
        return tuple(sorted({c.model for c in self.forecast.copies if c.fate is Fate.NO_ROOM}))


def trial(seed):
    rng = Random(f"fleet {seed}")  # The world's own is drawn from at every step.
    world = _fleet(seed, rng)
    _let_records_travel(world)
    fleet = world.store.leader.host.view.fleet
    host = max(world.running(), key=lambda host: len(host.held) * rng.random())
    world.say("***", f"drain: {host.id}")
    setting = Setting(world.now, world.policy, host.record.pace)
    forecast, began_at = finished(drains.drain(fleet, host.id, setting)), world.now
    traits, orders = _traits(fleet, host), fleet.ledger(host.id).orders.items()
    held = [model for (model, _), order in orders if order.intent is not Intent.UNLOAD]

    host.begin_drain(exiting=False)
    _let_records_travel(world)
    while host.departure.drain.phase is not Phase.DRAINED:
        world.step(STEP_S if world.now < max(world.last_commit_at, began_at) + 5 else 4 * STEP_S)
    duration_s, stranded = world.now - began_at, host.departure.drain.stranded
    # A copy that was still loading holds no drain up, even if its model finds no other place.
    stranded = tuple(sorted({*stranded, *filter(partial(_is_homeless, world), held)}))
    return Trial(forecast, stranded, duration_s, traits, world)


def _let_records_travel(world):
    """A record reaches the planner in a few steps, which in a real mesh are milliseconds."""
    for _ in range(2):
        world.step(0.01)


def _is_homeless(world, model):
    status = world.store.fleet.statuses[model]
    return status.wanted and all(order.intent is Intent.UNLOAD for order in status.assignments)


def _fleet(seed, rng):
    """No fault happens, and no model fails or outgrows its size: a dry run cannot know of those."""
    world = World(seed, Core())
    world.healed, world.sources.rng = True, rng
    world.policy = replace(world.policy, idle_after_s=Policy().idle_after_s)
    for _ in range(rng.randint(2, 4)):
        world.add_host()
    for host in world.hosts.values():
        host.lists_backends = True
    room = sum(host.capacity.host_bytes for host in world.hosts.values()) * rng.uniform(0.2, 1.1)
    specs = []
    while room > 0 and len(specs) < 11:
        specs.append(spec := _spec(world, rng, f"m{len(specs)}"))
        room -= spec.memory_bytes * max(spec.min_copies, 1)
        _apply(world, spec)
    _quieten(world)
    for spec in specs:
        if not spec.min_copies and world.store.fleet.status(spec.name).state is ModelState.IDLE:
            front = rng.choice(world.running()).front
            front.node.max_wait_s = _PATIENCE_S
            front.request(spec.name)
    _quieten(world)
    while not all(host.front.idle for host in world.running()):  # Some callers find no room.
        world.step(2 * STEP_S)
    _quieten(world)
    world.step(rng.choice([STEP_S, 10 * STEP_S, world.policy.idle_after_s]))
    for spec in specs:
        if rng.random() < 0.1 and world.really_ready(spec.name):
            world.crowds[spec.name] = Crowd(callers=3, until=math.inf)
    if rng.random() < 0.4:
        for spec in rng.sample(specs, min(len(specs), 2)):
            share = rng.choice([{}, {}, {"canary_percent": 50}, {"shadow_percent": 50}])
            recipe = replace(spec.recipe, source=_upload(world, f"{spec.name}/2"))
            _apply(world, replace(spec, recipe=recipe, **share))
    for _ in range(rng.randint(3, 6)):
        world.step()
    return world


def _quieten(world):
    """Runs until no load is under way, or is about to be."""
    world.step()
    ledgers = partial(map, world.store.fleet.ledger, world.hosts)
    while world.now <= world.last_commit_at + 1 or any(each.loading for each in ledgers()):
        world.step(2 * STEP_S)


def _spec(world, rng, name):
    copies = rng.choice([0, 0, 1, 1, 1, 1, 2])
    return Spec(
        name,
        Recipe(_upload(world, f"{name}/1"), gpus=rng.choice([None] * 8 + [0, 1])),
        memory_bytes=rng.choice([1, 1, 2, 2, 3, 4]) * UNIT // 2,
        gpu_memory_bytes=rng.choice([1, 2]) * UNIT,
        min_copies=copies,
        max_copies=max(copies, 1),
        node_labels=("zone=a",) * (rng.random() < 0.15),
        priority=rng.choice([0, 0, 0, 0, 1, -1]),
    )


def _upload(world, path):
    world.sources.upload(path)
    files = world.sources.files[path]
    parts = tuple(replace(part, needs_format=part.backend) for part in files.parts)
    world.sources.files[path] = Files(files.digest, parts, files.load_s)
    return path


def _apply(world, asked):
    spec = applied(world.store.fleet.specs.get(asked.name), asked, uid=asked.name)
    world.store.change(spec.name, [(Key(Kind.SPEC, spec.name), spec)], world.now)


def _traits(fleet, host):
    """Names what the copies on the drained node are like."""
    traits = set()
    for (model, _), order in fleet.ledger(host.id).orders.items():
        spec, status = fleet.specs[model], fleet.statuses[model]
        parts = (status.target or status.serving).parts
        formats = ({p.needs_format for p in parts} - {"", *n.formats} for n in fleet.nodes.values())
        facts = {
            "labels": spec.node_labels,
            "GPUs": any(order.footprint.gpu_bytes),
            "a scarce format": any(formats),
            "a priority": spec.priority,
            "on demand": not spec.min_copies,
            "a rollout": status.serving,
        }
        traits |= {name for name, holds in facts.items() if holds}
    return traits


def main():
    seen, errors_s = Counter(), []
    for seed in range(int(sys.argv[1])):
        each = trial(seed)
        seen["leave a model without room" if each.stranded else "drain"] += 1
        seen["have the verdict that was foreseen"] += each.agrees
        seen["leave the very models that were named"] += each.without_room == each.stranded
        if not each.agrees:
            print(f"seed {seed}: foresaw {each.without_room}, and the drain left {each.stranded}")
        elif each.forecast.ok:
            errors_s.append(abs(each.forecast.duration_s - each.duration_s))
    print("\n".join(f"{count:6} {what}" for what, count in sorted(seen.items())))
    print(f"The time that was foreseen is off by {median(errors_s):.1f} s in the median.")


if __name__ == "__main__":
    main()
