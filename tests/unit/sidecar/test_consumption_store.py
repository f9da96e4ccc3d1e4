"""Nodes write, fold and read at once, in any order, while calls to etcd fail in every way."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.consumption.outbox import Batch, Outbox
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb.etcd_pb2 import KeyValue
from sidecar.records import sheets
from sidecar.records.accountant import Accountant
from sidecar.records.codec import CorruptRecord
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.keys import Keys
from tests.support.memory_etcd import MemoryEtcd

DAYS = ("2026-02-28", "2026-03-01", "2026-03-02")
ONE = (1, 0, 0, 0, 0, 0)
FAULTS = ("refused", "reply lost", "late", "crash")


def finish(work):
    try:
        while True:
            work.send(None)
    except StopIteration as end:
        return end.value


async def read(store, periods, nodes=()):
    found = Counter()
    outboxes = [await node.unwritten() for node in nodes]
    await store.read(periods, outboxes, lambda line, each: found.update({line[1]: each[0]}))
    return found


class World:
    def __init__(self):
        self.etcd = MemoryEtcd()
        self.store = ConsumptionStore(self.etcd, Keys("test"))
        self.outboxes = [Outbox(), Outbox()]
        view, settle = SimpleNamespace(), partial(asyncio.sleep, 0)
        self.nodes = [Accountant(view, None, self.store, each, settle) for each in self.outboxes]
        self.counted = {day: Counter() for day in DAYS}
        self.starts = [*(node.write for node in self.nodes), *[self.store.fold] * 2, self.check]
        self.running = {}

    def count(self, node, day, model):
        self.outboxes[node].add(day, ("ads", model, "lab", False), ONE)
        self.counted[day][model] += 1

    def advance(self, which, steps, fault):
        """Takes some steps of one piece of work. The last of them meets the fault."""
        work = self.running.pop(which, None) or self.starts[which]()
        with suppress(StopIteration, EtcdError):
            for left in reversed(range(steps)):
                self.etcd.fault = "" if left or fault == "crash" else fault
                work.send(None)
            if fault == "crash":
                work.close()
            else:
                self.running[which] = work
        self.etcd.fault = ""

    def deliver(self):
        if self.etcd.late:
            self.etcd.late.pop(0)()

    async def check(self):
        least = sum(self.counted.values(), Counter())
        found = await read(self.store, [DAYS[0], "2026-03"], self.nodes)
        assert least <= found <= sum(self.counted.values(), Counter())


@settings(deadline=None)
@given(st.randoms(use_true_random=True))
def test_every_request_is_counted_exactly_once(chance):
    """Each piece of work has a pace of its own, so that one can outlast many of the others."""
    world = World()
    paces = [chance.choice((1, 3, 10)) for _ in world.starts]
    days, models = DAYS[: chance.randint(1, 3)], "abc"[: chance.randint(1, 3)]
    for _ in range(80):
        if chance.random() < 0.5:
            world.count(chance.randrange(2), chance.choice(days), chance.choice(models))
        [which] = chance.choices(range(len(paces)), paces)
        world.advance(which, chance.randint(1, paces[which]), chance.choice(("",) * 8 + FAULTS))
        if chance.random() < 0.05:
            world.deliver()
            finish(world.check())
    for work in (*world.running.values(), *(node.write() for node in world.nodes)):
        finish(work)
    finish(world.store.fold())
    while world.etcd.late:
        world.deliver()
    for day in DAYS:
        assert finish(read(world.store, [day])) == world.counted[day]
    assert finish(read(world.store, ["2026-03"])) == world.counted[DAYS[1]] + world.counted[DAYS[2]]
    assert not [key for key in world.etcd.history[-1] if b"/batch/" in key]


def write(world, run, day, number=1):
    finish(world.store.write(run, Batch(number, day, {("ads", "m", "lab", False): ONE})))


def test_a_fold_that_straddles_a_wipe_hides_no_later_batch():
    world = World()
    for number in range(1, 9):
        write(world, "run", DAYS[0], number)
    world.advance(2, 4, "")
    world.etcd.history = [{}, {}]
    finish(world.running[2])
    write(world, "run", DAYS[0], 9)
    assert finish(read(world.store, DAYS)) == {"m": 1}


def test_old_days_and_the_cursors_of_their_runs_go_and_their_months_stay():
    world, days = World(), [str(date(2026, 1, 1) + timedelta(number)) for number in range(64)]
    for day in days:
        write(world, f"run-{day}", day)
    finish(world.store.fold())
    finish(world.store.sweep())
    assert finish(read(world.store, days)) == {"m": 62}
    assert finish(read(world.store, ["2026-01"])) == {"m": 31}
    assert sum(b"/cursor/" in key for key in world.etcd.history[-1]) == 62


@pytest.mark.parametrize("value", [b"\xff", b"\x08\x02", b"\x08\x01\x12\x01x"])
def test_a_total_that_cannot_be_read_is_named_and_left_alone(value):
    world = World()
    write(world, "run", DAYS[0])
    finish(world.store.fold())
    [key] = (key for key in world.etcd.history[-1] if f"total/{DAYS[0]}".encode() in key)
    world.etcd.apply({key: value})
    write(world, "run", DAYS[0], 2)
    for work in (world.store.fold(), read(world.store, DAYS)):
        with pytest.raises(CorruptRecord, match=key.decode()):
            finish(work)
    assert world.etcd.history[-1][key].value == value


def test_a_stored_sheet_of_format_1_opens():
    written = "0801122c785ee362e0624e4c291662cc052229e69cc42430a1c4c4c0a8c5"
    written += "c3c0c8c0c4c0ccc0c2cac0c600008f4e05581807"
    stored = KeyValue(value=bytes.fromhex(written), mod_revision=9)
    assert sheets.decoded(stored) == {
        ("", "m", "lab", False): (0, 0, 0, 0, 5, 6),
        ("ads", "m", "lab", True): (1, 2, 3, 4, 0, 0),
    }
    assert sheets.mark_of(stored) == 7
