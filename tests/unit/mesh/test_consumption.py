from dataclasses import replace
from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh.consumption import periods, totals
from mesh.consumption.lines import OTHER, Reservations
from mesh.consumption.outbox import BATCH_LINES, Outbox, Outboxes, pause_after_s
from mesh.consumption.report import Report
from mesh.fleet import Fleet
from mesh.owners import ADMIN, ANYONE, Caller, Owner
from mesh.privacy import PRIVATE
from mesh.spec import Recipe, Spec
from mesh.state import Copy, CopyState, Memory

ONE = (1, 0, 10, 20, 0, 0, 0, 0)
TODAY = date(2026, 3, 9)


def call(caller, model="m", owner="lab", was_private=False):
    return caller, model, owner, was_private


def test_an_outage_adds_no_line_twice_and_leaves_a_batch_that_was_sent_alone():
    outbox = Outbox()
    outbox.add("day", call("ads"), ONE)
    sent = outbox.seal()
    for _ in range(3):
        for model in range(BATCH_LINES + 1):
            outbox.add("day", call("ads", str(model)), ONE)
        outbox.add("day", call("ads"), ONE)
        assert outbox.seal() is sent
    outbox.add("next day", call("ads"), ONE)
    sizes = [(batch.number, batch.day, len(batch.sheet)) for batch in outbox.batches]
    assert sizes == [(1, "day", 1), (2, "day", BATCH_LINES), (3, "day", 2), (4, "next day", 1)]
    assert sent.sheet == {call("ads"): ONE}
    assert outbox.batches[2].sheet[call("ads")] == (3, 0, 30, 60, 0, 0, 0, 0)


def test_only_a_node_past_its_share_of_the_fleets_lines_waits_longer():
    assert pause_after_s(20_000, nodes=3) == pause_after_s(625, nodes=200) == 5
    assert pause_after_s(20_000, nodes=200) == 160


@pytest.mark.parametrize(
    ("line", "amounts", "writes"),
    [
        (call(""), (0, 0, 0, 0, 1, 1, 0, 0), range(1800, 3600, 1800)),
        (call("ads"), ONE, range(0, 3600, 60)),
        (call("ads"), (1000, 0, 0, 0, 0, 0, 0, 0), range(0, 3600, 5)),
        (call("ads"), (1, 0, 0, 50_000, 0, 0, 50_000, 0), range(0, 3600, 5)),
    ],
)
def test_memory_and_a_few_calls_are_written_rarely(line, amounts, writes):
    outboxes, written_at = Outboxes(0), []
    for now in range(3600):
        outboxes.add("day", line, amounts)
        for kind in outboxes.due(now):
            outboxes.by_kind[kind].seal()
            outboxes.by_kind[kind].written()
            outboxes.wrote(kind, 1, 3, now)
            written_at.append(now)
    assert written_at == list(writes)


def test_memory_goes_to_the_owner_of_the_time_even_while_a_deleted_model_unloads():
    fleet, reservations = Fleet(), Reservations(0.9)
    copy = Copy("m", "r", "n", CopyState.READY, reserved=Memory(2048, (1024, 4096)))

    def accrued(now):
        return [(line[2], each[4:6]) for line, each in reservations.accrue(fleet, [copy], now)]

    fleet.specs["m"] = spec = Spec("m", Recipe("m"), owner="ads")
    assert accrued(0.95) == []
    assert accrued(3.2) == [("ads", (6, 15))]
    fleet.specs["m"] = replace(spec, owner="lab")
    assert accrued(4.0) == [("lab", (2, 5))]
    del fleet.specs["m"]
    assert accrued(5.0) == [("lab", (2, 5))]


def test_a_full_shard_keeps_each_owners_sums():
    total = {call("ads", str(model)): ONE for model in range(totals.SHARD_LINES)}
    for line in (call("ads", "0"), call("ads", "a"), call("ads", "b", "x"), call("", "c")):
        totals.add_to(total, line, ONE)
    assert total[call("ads", "0")][0] == 2
    added = {line: amounts[0] for line, amounts in list(total.items())[totals.SHARD_LINES :]}
    assert added == dict.fromkeys([call("ads", OTHER), call("ads", OTHER, "x"), call("", OTHER)], 1)
    for owner in range(2 * totals.SHARD_LINES):
        totals.add_to(total, call("ads", "new", str(owner)), ONE)
    assert len(total) == 2 * totals.SHARD_LINES + 1
    assert sum(amounts[0] for amounts in total.values()) == 3 * totals.SHARD_LINES + 4


def test_folds_go_on_while_half_of_the_nodes_take_no_turn():
    nodes = [f"{release}-{number}" for release in ("new", "old") for number in range(100)]
    turns = "".join(totals.whose_turn(nodes, 1.8e9 + 30 * turn)[0] for turn in range(2880))
    assert "o" * 20 not in turns


def test_whole_months_are_read_as_months_and_the_rest_as_days():
    assert periods.span(None, None, TODAY) == (date(2026, 3, 1), TODAY, ("2026-03",))
    assert periods.span(None, date(2025, 2, 28), TODAY).periods == ("2025-02",)
    found = periods.span(date(2026, 1, 31), date(2026, 3, 1), TODAY)
    assert found.periods == ("2026-01-31", "2026-02", "2026-03-01")
    everything = periods.span(date.min, date.max, TODAY)
    assert (everything.since, len(everything.periods)) == (date(2024, 4, 1), 24)


@given(st.integers(0, 61), st.integers(0, 61), st.dates(date(2020, 1, 1), date(2030, 1, 1)))
def test_a_span_has_each_of_its_days_once(one, other, today):
    since, until = sorted(today - timedelta(days) for days in (one, other))
    found = periods.span(since, until, today).periods
    for day in (today - timedelta(days) for days in range(100)):
        assert sum(str(day).startswith(period) for period in found) == (since <= day <= until)


@pytest.mark.parametrize(
    ("since", "until", "why"),
    [
        (date(2025, 12, 2), None, "Ask for the whole of 2025-12"),
        (date(2026, 3, 10), None, "has not begun"),
        (date(2026, 3, 2), date(2026, 3, 1), "after its end"),
        (None, date(2024, 3, 31), "kept for 24 months"),
    ],
)
def test_a_period_that_cannot_be_answered_exactly_is_refused(since, until, why):
    with pytest.raises(ValueError, match=why):
        periods.span(since, until, TODAY)


def test_the_latest_days_and_months_are_kept():
    days = [str(TODAY - timedelta(number)) for number in range(1000)]
    months = list(dict.fromkeys(map(periods.month_of, days)))
    assert periods.kept([*days, *months], TODAY) == {*days[:63], *months[:25]}
    assert periods.first_day_kept([*days, *months], TODAY) == days[62]
    assert periods.first_day_kept([*days[:62], *months], TODAY) == ""


@pytest.mark.parametrize("clock", [TODAY, date(2036, 1, 1), date(1970, 1, 1)])
def test_a_wrong_clock_erases_nothing_that_can_be_asked_for(clock):
    days = [str(TODAY - timedelta(number)) for number in range(periods.DAYS_KEPT)]
    months = periods.span(date.min, None, TODAY).periods
    stored = {*days, *months, "2036-01-01", "2036-01"}
    assert periods.kept(stored, clock) == stored


LINES = (
    call("ads"),
    call("ads", "secret", "bank"),  # From before the bank was private.
    call("bank"),
    call("gone", was_private=True),  # Its record has been deleted since.
    call("bank", "secret", "bank", True),
    call("(anyone)"),
    call("", "m"),
    call("", "secret", "bank"),
)


def shown(reader, **options):
    fleet = Fleet()
    fleet.owners["bank"] = Owner("bank", private=True)
    report = Report(fleet, reader, **options)
    for line in LINES:
        report.add(line, ONE)
    return {names: amounts[0] for names, amounts in (*report.calls.items(), *report.memory.items())}


def test_an_owner_sees_its_calls_and_its_models_and_no_private_name():
    assert len(shown(ADMIN)) == len(LINES)
    assert shown(Caller("ads")) == {("ads", "m", "lab"): 1, ("ads", PRIVATE, ""): 1}
    assert shown(Caller("lab")) == {
        ("ads", "m", "lab"): 1,
        (PRIVATE, "m", "lab"): 2,
        ("(anyone)", "m", "lab"): 1,
        ("lab", "m"): 1,
    }
    assert ("bank", "secret") in shown(Caller("bank"))
    assert shown(Caller("stranger")) == {}


def test_a_filter_confirms_no_private_name():
    assert shown(Caller("ads"), model="secret") == shown(Caller("lab"), owner="bank") == {}


def test_an_owner_is_charged_for_its_calls_and_its_models_memory():
    assert shown(ADMIN, owner="bank", by_owner=True) == {("bank", "", ""): 2, ("bank", ""): 1}


def test_callers_with_no_owner_have_names_of_their_own():
    names = (caller.name for caller in (ADMIN, ANYONE, Caller("caf\udce9")))
    assert list(names) == ["(admin)", "(anyone)", "caf?"]
