"""Nodes write, fold and read at once, in any order, while calls to etcd fail in every way."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from mesh.consumption.outbox import Batch, Outboxes
from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.state import Memory, Node
from sidecar.base.concurrency import cancel_all
from sidecar.ports.admin.consumption import ConsumptionReader
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb.admin_pb2 import ConsumptionRequest
from sidecar.protocols.pb.etcd_pb2 import KeyValue
from sidecar.records import sheets
from sidecar.records.accountant import Accountant
from sidecar.records.codec import CorruptRecord
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.keys import Keys
from sidecar.records.view import View
from tests.support.memory_etcd import MemoryEtcd

DAYS = ("2026-02-28", "2026-03-01", "2026-03-02")
ONE = (1, 0, 0, 0, 0, 0, 0, 0)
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
        self.outboxes = [Outboxes(0), Outboxes(0)]
        view, settle = View(), partial(asyncio.sleep, 0)
        self.nodes = [Accountant(view, None, self.store, each, settle) for each in self.outboxes]
        self.counted = {day: Counter() for day in DAYS}
        self.starts = [*(node.write for node in self.nodes), *[self.store.fold] * 2, self.check]
        self.running = {}

    def count(self, node, day, model):
        self.outboxes[node].add(day, ("" if model == "b" else "ads", model, "lab", False), ONE)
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
    world.advance(2, 5, "")
    world.etcd.history = [{}, {}]
    finish(world.running[2])
    write(world, "run", DAYS[0], 9)
    assert finish(read(world.store, DAYS)) == {"m": 1}


def test_old_days_and_the_cursors_of_their_runs_go_and_their_months_stay():
    world, days = World(), [str(date(2026, 1, 1) + timedelta(number)) for number in range(64)]
    for day in days:
        write(world, f"run-{day}", day)
    finish(world.store.fold())
    finish(world.store.sweep(date(2026, 3, 6)))
    assert finish(read(world.store, days)) == {"m": 62}
    assert finish(read(world.store, ["2026-01"])) == {"m": 31}
    assert sum(b"/cursor/" in key for key in world.etcd.history[-1]) == 62


def test_a_fold_waits_for_enough_batches_and_writes_all_totals_at_once():
    world = World()
    sheet = {("", str(model), "lab", False): ONE for model in range(200)}
    for number, revisions in ((1, 0), (2, 2)):
        finish(world.store.write("run", Batch(number, DAYS[0], sheet)))
        before = len(world.etcd.history)
        finish(world.store.fold(least=2))
        assert len(world.etcd.history) - before == revisions
        assert finish(read(world.store, DAYS)).total() == 200 * number


def test_a_fold_of_many_totals_takes_several_transactions():
    world, sheet = World(), {("", str(model), "lab", False): ONE for model in range(200)}
    for number, day in enumerate(DAYS, 1):
        finish(world.store.write("run", Batch(number, day, sheet)))
    before = len(world.etcd.history)
    finish(world.store.fold())
    assert len(world.etcd.history) - before == 3
    for periods in (DAYS, ["2026-02", "2026-03"]):
        assert finish(read(world.store, periods)).total() == 600


@pytest.mark.parametrize("kind", ["total", "batch"])
@pytest.mark.parametrize("value", [b"\xff", b"\x08\x02", b"\x08\x01\x12\x01x"])
def test_a_key_that_cannot_be_read_is_kept_and_named_and_stops_no_fold(kind, value):
    world = World()
    write(world, "run", DAYS[0])
    if kind == "total":
        finish(world.store.fold())
    [key] = (key for key in world.etcd.history[-1] if f"{kind}/{DAYS[0]}".encode() in key)
    world.etcd.apply({key: value})
    write(world, "run", DAYS[0], 2)
    write(world, "run", DAYS[1], 3)
    for _ in range(2):
        with pytest.raises(CorruptRecord, match=f"{kind}/{DAYS[0]}"):
            finish(read(world.store, DAYS))
        assert finish(read(world.store, ["2026-03"])) == {"m": 1}
        finish(world.store.fold())
    [aside] = (each for each in world.etcd.history[-1].values() if b"/aside/" in each.key)
    assert aside.value == value
    world.etcd.apply({aside.key: None})
    assert not [key for key in world.etcd.history[-1] if b"/batch/" in key]
    assert finish(read(world.store, DAYS)) == {"m": 2}


async def test_one_callers_readings_hold_up_no_other_caller():
    async def ask_all(*_):
        return {}

    async def read_for_ever(*_):
        begun.append(True)
        await asyncio.Event().wait()

    begun, store = [], SimpleNamespace(read=read_for_ever)
    reader = ConsumptionReader(Fleet(), SimpleNamespace(ask_all=ask_all), store)
    callers = [*[Caller("ads")] * 9, Caller("lab")]
    tasks = [asyncio.create_task(reader.read(ConsumptionRequest(), each)) for each in callers]
    await asyncio.sleep(0)
    assert len(begun) == 2
    await cancel_all(tasks, None)


async def test_a_first_call_is_written_at_once_and_memory_at_a_drain():
    async def until(*_):
        await asyncio.sleep(0)
        return is_draining

    async def written():
        for _ in range(50):
            await asyncio.sleep(0)
        return await read(world.store, DAYS)

    world, view, outboxes, is_draining = World(), View(), Outboxes(time.monotonic()), False
    view.mesh_id = b"id"
    membership = SimpleNamespace(node=Node("n", "", Memory()), changed=SimpleNamespace(until=until))
    node = Accountant(view, membership, world.store, outboxes, partial(asyncio.sleep, 0))
    outboxes.add(DAYS[0], ("ads", "called", "lab", False), ONE)
    outboxes.add(DAYS[0], ("", "held", "lab", False), (0, 0, 0, 0, 1, 1, 0, 0))
    writing = asyncio.create_task(node.keep_writing())
    assert set(await written()) == {"called"}
    is_draining = True
    assert set(await written()) == {"called", "held"}
    await cancel_all([writing], None)


async def test_a_node_that_leaves_while_etcd_is_away_warns_only_of_requests():
    world = World()
    world.etcd.fault = "refused"
    world.outboxes[0].add(DAYS[0], ("", "m", "lab", False), (0, 0, 0, 0, 1, 1, 0, 0))
    world.count(1, DAYS[0], "m")
    with capture_logs() as logged:
        for node in world.nodes:
            await node.leave()
    assert [each["requests"] for each in logged] == [1]


def test_a_stored_sheet_of_format_1_opens():
    written = "0801122c785ee362e0624e4c291662cc052229e69cc42430a1c4c4c0a8c5"
    written += "c3c0c8c0c4c0ccc0c2cac0c600008f4e05581807"
    stored = KeyValue(value=bytes.fromhex(written), mod_revision=9)
    assert sheets.decoded(stored) == {
        ("", "m", "lab", False): (0, 0, 0, 0, 5, 6, 0, 0),
        ("ads", "m", "lab", True): (1, 2, 3, 4, 0, 0, 0, 0),
    }
    assert sheets.mark_of(stored) == 7
