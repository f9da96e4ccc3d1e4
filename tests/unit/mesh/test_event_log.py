"""What the event log keeps, and what it drops."""

from mesh.events import retention
from mesh.events.log import EventLog
from mesh.events.retention import KEPT, KEPT_BYTES, PAGE_BYTES, PAGE_EVENTS
from mesh.state import Event

NOW = 1_700_000_000.0


def store(log, events):
    """Writes and sweeps as the planner does."""
    for page in retention.paged(events):
        log.put(repr(page).encode(), page)
    for name in log.surplus(NOW):
        log.drop(name)


def loads(numbers, model="", reason="load"):
    return [Event(NOW - 1e5 + n, model or f"m{n}", "load", reason) for n in numbers]


def test_a_flood_of_one_act_is_bounded_and_pushes_out_no_other():
    log, rare = EventLog(), [Event(1, "", "drain", "a drains", "a"), Event(2, "m", "delete", "")]
    store(log, rare)
    for start in range(0, 20_000, 50):
        store(log, loads(range(start, start + 50)))
    assert log.select() == [*rare, *loads(range(20_000 - KEPT, 20_000))]


def test_a_limit_keeps_the_latest_also_among_events_of_one_moment():
    log = EventLog()
    store(log, together := [Event(NOW, f"m{number}", "create", "") for number in range(5)])
    store(log, loads(range(3)))
    assert log.select(limit=2) == together[-2:]


def test_long_reasons_are_bounded_in_bytes():
    log = EventLog()
    for start in range(0, 200, 20):
        store(log, map(retention.storable, loads(range(start, start + 20), reason="é" * 50_000)))
    assert KEPT_BYTES <= sum(map(retention.size_bytes, log.select())) < KEPT_BYTES + PAGE_BYTES


def test_a_noisy_model_loses_its_own_events_first_and_only_when_room_is_short():
    log, quiet = EventLog(), loads(range(100))
    store(log, quiet)
    for number in range(100, 700):
        store(log, loads([number], "noisy"))
        assert len(log.select("noisy")) == min(number - 99, KEPT - len(quiet))
    assert log.select()[:100] == quiet
    assert log.select()[-1] == loads([699], "noisy")[0]


def test_events_from_a_clock_that_was_ahead_do_not_block_the_log():
    log = EventLog()
    store(log, loads(range(10**6, 10**6 + KEPT)))
    log.overhear(present := loads(range(2 * PAGE_EVENTS)))
    log.settle(NOW)
    store(log, log.shared)
    assert log.select()[: len(present)] == present
    assert len(log.select()) < KEPT + PAGE_EVENTS


def test_a_decision_is_shown_at_once_and_written_once():
    log, decisions = EventLog(), loads(range(3))
    log.overhear(decisions)
    assert log.select() == decisions
    store(log, log.shared)
    log.overhear(decisions)  # Their status is written again, or a new planner lists it.
    assert (log.select(), list(log.shared)) == (decisions, [])


def test_a_restarted_node_does_not_bring_back_what_the_log_has_dropped():
    log = EventLog()
    store(log, kept := loads(range(20_000 - KEPT, 20_000)))
    log.overhear(loads(range(20_000)))
    assert len(list(log.shared)) <= 2 * KEPT
    log.settle(NOW)
    assert (log.select(), list(log.shared)) == (kept, [])


def test_only_what_a_restored_etcd_lacks_is_written_back():
    log, snapshot, later = EventLog(), loads(range(3)), loads(range(3, 5))
    store(log, snapshot)
    store(log, later)
    log.distrust()
    store(log, snapshot)
    assert (log.select(), set(log.shared)) == ([*snapshot, *later], set(later))


def test_no_event_keeps_the_credentials_of_a_url():
    log, text = EventLog(), "cannot read https://me:hunter2@host/m?x=hunter2: 403"
    log.overhear([Event(1, "m", "fail", text)])
    log.tell(Event(2, "", "needs-restart", text, "a"))
    assert [event.reason for event in log.select()] == ["cannot read https://host/m: 403"] * 2
