"""The queues of a saturated copy, and its window, in front of made-up servers."""

from dataclasses import replace

import pytest

from mesh.footprint import Sizing
from mesh.node.fair_queue import FairQueue, Level, Overflow, QueuePolicy, Ticket
from mesh.node.window import Window
from mesh.spec import Recipe, Spec
from mesh.state import Device, Engine, Group, Part, Role
from tests.unit.mesh.queued_server import Callers, Server


def varying(mean_s):
    return lambda random: random.expovariate(1 / mean_s)


def rarely_quick(random):
    return 0.001 if random.random() < 0.05 else 0.1


def window_of(*parts):
    return Window.of(Sizing(Spec("m", Recipe("m")), parts, ()), keeps_order=True)


def part(instances=1, **fields):
    return Part("m", backend="python", groups=(Group(Device.CPU, instances),), **fields)


DECOUPLED = part(decoupled=True)
# What the mesh knows, what the server really does, and the requests.
SERVERS = {
    "plain": (part(), {"seats": 1}, {"work_s": 0.02}),
    "instances": (part(4), {"seats": 4}, {"work_s": varying(0.1)}),
    "batches": (part(batch=8), {"seats": 1, "batch": 8}, {"work_s": 0.1}),
    "own batches": (part(batch=8), {"seats": 1, "batch": 8}, {"work_s": 0.02, "rows": 8}),
    "hidden threads": (part(), {"seats": 24}, {"work_s": 0.2}),
    "hidden threads, any cost": (part(), {"seats": 24}, {"work_s": varying(0.2)}),
    "hidden threads, a few quick": (part(), {"seats": 12}, {"work_s": rarely_quick}),
    "hidden batches": (DECOUPLED, {"seats": 1, "batch": 8}, {"work_s": 0.1}),
    "decoupled, one at a time": (DECOUPLED, {"seats": 1}, {"work_s": 0.02}),
    "small cache": (DECOUPLED, {"seats": 8, "by_tokens": True}, {"work_s": 0.02, "tokens": 10}),
}


def server_for(name):
    known, real, asked = SERVERS[name]
    return Server(window_of(known), **real), real["seats"], Callers("flood", 200, **asked)


@pytest.mark.parametrize("name", SERVERS)
def test_a_flood_keeps_the_server_busy_and_delays_a_light_caller_little(name):
    server, seats, flood = server_for(name)
    few = replace(flood, name="few", at_once=2)
    alone_s = server_for(name)[0].run(few, for_s=20).p95_s("few")
    server.run(flood, replace(few, from_s=1), warm_s=5, for_s=20)
    assert server.use.total() >= 0.93 * seats * 20
    assert server.p95_s("few") <= 3 * alone_s


@pytest.mark.parametrize("name", SERVERS)
def test_two_floods_split_the_use_by_their_shares_whatever_their_requests_cost(name):
    server, _, flood = server_for(name)
    other = replace(flood, name="other", share=3, tokens=flood.tokens * 2, from_s=4)
    if server.batch == 1 and not (flood.tokens or callable(flood.work_s)):
        other.work_s = flood.work_s * 2
    server.run(flood, other, warm_s=6, for_s=20)
    assert server.use["other"] / server.use["flood"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(("first_s", "second_s"), [(0.002, 0.04), (0.04, 0.002)])
def test_cheap_requests_are_not_charged_for_the_costly_ones_beside_them(first_s, second_s):
    server = Server(window_of(part()), seats=1)
    three, one = Callers("three", 100, first_s, share=3), Callers("one", 100, second_s, from_s=0.5)
    server.run(three, one, warm_s=1, for_s=3.5)
    assert server.use["three"] / server.use["one"] == pytest.approx(3, rel=0.1)


def test_a_worker_that_answers_in_bunches_is_shared_rightly():
    server = Server(window_of(Part("m", backend="sklearn", needs_format="sklearn")), 1, batch=3)
    three, one = Callers("three", 100, 0.06, share=3), Callers("one", 100, 0.06, from_s=0.5)
    server.run(three, one, warm_s=2, for_s=4)
    assert server.use["three"] / server.use["one"] == pytest.approx(3, rel=0.1)


def test_replies_that_are_seen_late_do_not_spoil_the_shares():
    for seed in range(20):
        server = Server(window_of(part()), seats=1, seed=seed, late_s=0.005)
        three, one = Callers("three", 100, 0.02, share=3), Callers("one", 100, 0.04, from_s=0.5)
        server.run(three, one, warm_s=1, for_s=3.5)
        assert server.use["three"] / server.use["one"] == pytest.approx(3, rel=0.1)


def test_a_caller_pays_for_the_few_costly_requests_among_its_cheap_ones():
    server = Server(window_of(part()), seats=1)
    mixed = Callers("mixed", 100, lambda random: 0.2 if random.random() < 0.1 else 0.005)
    server.run(mixed, Callers("even", 100, 0.02), warm_s=2, for_s=20)
    assert server.use["mixed"] / server.use["even"] == pytest.approx(1, rel=0.1)


def test_the_time_of_costly_requests_does_not_open_the_window_to_a_flood_of_cheap_ones():
    server = Server(window_of(part(batch=8)), seats=1, batch=8)
    costly = Callers("costly", 20, 0.1, patience_s=0.05)
    server.run(costly, Callers("cheap", 200, 0.02, from_s=1), for_s=10)
    assert server.queue.window.size <= 32


@pytest.mark.parametrize("name", ["plain", "instances", "batches"])
@pytest.mark.parametrize("patience_s", [0.03, 0.5])
def test_a_flood_with_short_deadlines_does_not_pass_into_the_server(name, patience_s):
    server, _, flood = server_for(name)
    few = replace(flood, name="few", at_once=2)
    alone_s = server_for(name)[0].run(few, for_s=20).p95_s("few")
    server.run(replace(flood, patience_s=patience_s), replace(few, from_s=1), warm_s=3, for_s=4)
    assert server.p95_s("few") <= 5 * alone_s


def test_a_caller_pays_for_the_requests_that_it_gives_up_on():
    server = Server(window_of(part()), seats=1)
    impatient = Callers("impatient", 20, 0.1, patience_s=0.05)
    server.run(impatient, Callers("patient", 100, 0.02, from_s=1), warm_s=5, for_s=10)
    assert server.use["patient"] >= 4.5


def test_what_a_quiet_time_has_shown_does_not_spoil_the_shares_in_a_flood():
    server = Server(window_of(part()), seats=1)
    cheap, costly = Callers("cheap", 100, 0.01, share=3, from_s=3), Callers("costly", 2, 0.03)
    server.run(costly, cheap, warm_s=3.5, for_s=3)
    assert server.use["cheap"] / server.use["costly"] == pytest.approx(3, rel=0.1)


def test_a_flood_after_a_quiet_time_soon_leaves_an_engine_with_a_small_cache():
    server, _, flood = server_for("small cache")
    server.run(replace(flood, name="few", at_once=2), replace(flood, from_s=3), for_s=4)
    assert server.queue.window.size <= 12


def test_a_model_quicker_than_the_trip_to_it_stays_busy():
    server = Server(window_of(part()), seats=1)
    server.run(Callers("flood", 200, 0.0002), warm_s=0.5, for_s=1)
    assert server.use.total() >= 0.95


@pytest.mark.parametrize("tokens", [0, 10])
def test_an_engine_with_room_queues_nothing(tokens):
    engine = Part("m", backend="vllm", decoupled=True, engine=Engine(batch=64))
    server = Server(window_of(engine), seats=64, by_tokens=True)
    work_s = (lambda random: random.uniform(0.04, 0.06)) if tokens else varying(0.5)
    server.run(Callers("a", 60, work_s, tokens=tokens), for_s=15)
    assert server.most_waiting == 0


def test_the_first_window_has_a_batch_ready_behind_each_that_runs():
    steps = [replace(part(2, batch=4), role=Role.STEP), replace(part(), role=Role.STEP)]
    assert window_of(part(3, batch=8)).size == 48
    assert window_of(Part("m", backend="ensemble"), *steps).size == 17
    in_workers = Part("m", backend="sklearn", needs_format="sklearn")
    sizing = Sizing(Spec("m", Recipe("m")), (in_workers,), (), processes=4)
    assert Window.of(sizing, keeps_order=True).size == 8


class Rig:
    def __init__(self, by_tokens=False, keeps_order=True):
        self.queue, self.inside = FairQueue(Window(1, 2, 0, keeps_order), by_tokens), []

    def send(self, caller, count=1, most=0, now=0.0, **fields):
        for _ in range(count):
            ticket = Ticket(caller, **fields)
            if self.queue.arrive(ticket, caller, 1, most, now):
                self.inside.append(ticket)
        return ticket

    def advance(self, now):
        entered = list(iter(lambda: self.queue.next(now), None))
        self.inside += entered
        return [ticket.request for ticket in entered]

    def answer(self, now, place=0):
        self.queue.leave(self.inside.pop(place), True, now)
        return self.advance(now)


def test_a_caller_that_was_idle_has_saved_nothing_up():
    rig = Rig()
    rig.send("old", 100)
    for turn in range(1, 51):
        rig.answer(turn / 10)
    rig.send("new", 100, now=5)
    entered = [name for turn in range(51, 71) for name in rig.answer(turn / 10)]
    assert entered[0] == "new"
    assert 9 <= entered.count("new") <= 11


def test_tokens_are_charged_as_they_stream_and_a_prompt_at_half_their_price():
    rig = Rig(by_tokens=True)
    rig.send("reads", input_tokens=100)
    writes = rig.send("writes")
    rig.send("writes", 2)
    rig.send("reads", 2)
    rig.queue.replied(writes, 40, 0.1)
    assert rig.answer(0.2) == ["writes"]
    rig.queue.replied(writes, 20, 0.3)
    assert rig.answer(0.4, place=1)[0] == "reads"


def test_priorities_order_only_a_callers_own_requests_and_do_not_widen_the_window():
    rig = Rig(keeps_order=False)
    rig.send("a", 5, priority=2)
    urgent = rig.send("a", 3, priority=1)
    rig.send("b", priority=2)
    assert [rig.answer(turn / 10, place=1) for turn in range(1, 5)] == [["b"], *[["a"]] * 3]
    assert (rig.inside[-1], rig.queue.window.size) == (urgent, 2)


def test_requests_that_never_end_shut_nobody_out_and_keep_their_backlog_here():
    rig = Rig()
    rig.send("stuck", 100)
    assert sum(len(rig.advance(tick / 10)) for tick in range(1000)) == 6
    rig.send("other", 10, now=100)
    assert rig.advance(100) == ["other"]
    assert "other" in rig.answer(100.1, place=-1), "its answer has shown that the server has room"


def test_abandoned_requests_keep_their_room_until_a_later_answer_or_their_usual_time():
    rig = Rig()
    rig.send("a")
    rig.answer(0.4)  # Its requests are now expected to take about 0.1 s.
    rig.send("a", 8, now=1)
    rig.queue.abandon(rig.inside.pop(0), 1.01)
    assert rig.advance(1.01) == []
    assert rig.answer(1.02) == ["a", "a"]
    while rig.inside:
        rig.queue.abandon(rig.inside.pop(), 1.03)
    assert rig.advance(1.11) == []
    assert (due_at := rig.queue.due_at(1.11)) < 1.13
    assert rig.advance(due_at) == ["a"]
    assert (rig.advance(1.5), rig.queue.window.inside) == (["a"], 2)


def test_callers_that_give_up_quickly_still_reach_a_copy_that_hangs():
    rig, entered = Rig(), 0
    rig.send("stuck", 2)
    for tick in range(1, 21):
        ticket = rig.send("stuck", now=tick / 4)
        entered += len(rig.advance(tick / 4))
        rig.queue.leave(ticket, False, tick / 4 + 0.2)
    assert entered == 5, "their timeouts are what shows that it hangs"


def test_a_bounded_queue_refuses_only_the_caller_that_has_filled_it():
    rig = Rig()
    rig.send("flood", 7, most=6)
    with pytest.raises(Overflow) as refusal:
        rig.send("flood", most=6)
    assert (refusal.value.own, refusal.value.total) == (7, 7)
    rig.send("other", 4, most=6)
    with pytest.raises(Overflow):
        rig.send("other", most=6)


def test_no_request_is_sent_into_a_queue_of_tritons_that_is_full():
    rig = Rig()
    rig.queue.window = Window(8, 16, 0)
    rig.send("flood", 10, most=2)
    rig.send("other", most=2)
    assert (len(rig.inside), rig.advance(100)) == (10, [])
    assert rig.answer(101) == ["other"]


def test_a_request_that_takes_no_room_never_waits_and_one_that_leaves_never_enters():
    rig = Rig()
    last = rig.send("a", 3)
    assert rig.send("a", rows=0) in rig.inside
    rig.queue.leave(last, False, 0)
    assert (rig.answer(0.1), rig.queue.held) == ([], 2)


def test_a_requests_priority_and_timeout_are_read_as_triton_reads_them():
    policy = QueuePolicy(priorities=3, default_priority=2, levels={1: Level(timeout_s=1)})
    assert [policy.priority_for(asked) for asked in (0, 1, 3, 4)] == [2, 1, 3, 2]
    assert (policy.level(1).timeout_for(0.5), policy.level(2).timeout_for(0.5)) == (1, 0)
    assert [Level(0, 1, True).timeout_for(asked_s) for asked_s in (0, 0.5, 2)] == [1, 0.5, 1]
