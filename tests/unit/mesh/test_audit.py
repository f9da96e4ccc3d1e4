"""What an audit record says, who reads it, and what a flood does to the log."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from mesh.events import audit, audit_log, retention
from mesh.events.audit import DROPPED, MERGED, Actor, AuditedCall, AuditRecord, as_seen, cleaned
from mesh.events.audit_log import ACCOUNT_BYTES, TOTAL_BYTES, AuditLog, Waiting
from mesh.events.changes import event_of
from mesh.fleet import Fleet, key_of
from mesh.owners import ADMIN, ANYONE, Caller, Owner
from mesh.spec import Recipe, Spec

ROOT = Actor("admin", address="10.0.0.1")
ADS, SECRET = (Actor("owner", name, address="10.0.0.2") for name in ("ads", "secret"))
STRANGER = Actor("wrong", address="10.0.0.3")
_names = count()


def spec(name, owner=""):
    return Spec(name, Recipe(f"/{name}"), owner=owner)


@pytest.fixture
def fleet():
    fleet = Fleet()
    records = (Owner("secret", private=True), spec("hidden", "secret"), spec("ours", "ads"))
    fleet.apply([(key_of(record), record) for record in records], 0)
    return fleet


def changed(fleet, call, specs):
    events = [event_of(name, fleet.specs.get(name), after, 1.0) for name, after in specs.items()]
    return audit.of_changes(call, events, fleet, specs)


def refused(fleet, actor, model):
    call = AuditedCall(actor, "delete", [model])
    [record] = audit.of_call(call, fleet, 1.0, f"there is no model named {model}", "NOT_FOUND")
    return record


@pytest.mark.parametrize(
    "text",
    [
        "s3://me:hunter2@bucket/m",
        "https://host/m?sig=hunter2",
        "a\x1b[2J\nb\u202e\ud800",
        "my hunter2-token here",
        "x" * 300 + " https://me:hunter2" + "y" * 300 + "@host",
        "https://me:hunter2" + "y" * 10**6 + "@host",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_callers_text_becomes_one_short_line_without_secrets(text):
    line = cleaned(text, "hunter2-token")
    assert line.isprintable() and len(line) <= audit.NAME_LENGTH and "hunter2" not in line


def test_an_apply_is_told_model_by_model(fleet):
    call = AuditedCall(ROOT, "apply", objects={"new": "Predictor a/new"})
    specs = {"new": spec("new", "web"), "ours": None, "hidden": spec("hidden", "ads")}
    new, pruned, moved = changed(fleet, call, specs)
    assert (new.act, new.owner, new.detail) == ("create", "web", "created from /new")
    assert (new.actor.via, new.actor.claimed_object) == ("controller", "Predictor a/new")
    assert (pruned.act, pruned.owner, pruned.actor) == ("prune", "ads", ROOT)
    assert (moved.act, moved.owner, moved.former_owner) == ("change", "ads", "secret")


def test_the_changes_of_a_large_call_share_records_that_keep_names_and_owners_apart(fleet):
    call = AuditedCall(ROOT, "apply", changes=Counter(create=audit.DETAILED - 1))
    specs = {name: spec(name, name[0]) for name in ("a0", "a1", "b1", "a2", "b2")}
    assert [(r.model, r.models, r.count, r.owner) for r in changed(fleet, call, specs)] == [
        ("a0", (), 1, "a"),
        ("", ("a1", "a2"), 2, "a"),
        ("", ("b1", "b2"), 2, "b"),
    ]


def test_a_large_call_writes_no_more_events_of_an_act_than_the_log_keeps():
    created, deleted = event_of("a", None, spec("a"), 1.0), event_of("b", spec("b"), None, 1.0)
    written = Counter(create=retention.KEPT, delete=retention.KEPT - 1)
    assert retention.worth_writing([created, deleted], written) == [deleted, created]
    private = replace(created, private_to="secret")
    counts = retention.worth_writing([created] * 3 + [private] * 2, written)
    assert [(e.model, e.act, e.reason[:6], e.private_to) for e in counts] == [
        ("", "create", "3 more", ""),
        ("", "create", "2 more", "secret"),
    ]


def test_an_object_is_shown_only_to_the_owner_whose_model_it_has_changed(fleet):
    theirs = AuditedCall(ROOT, "apply", ["ours"], objects={"ours": "secret/ours"})
    [turned_down] = audit.of_call(theirs, fleet, 1.0, "it is ads's", "FAILED_PRECONDITION")
    [taken] = changed(fleet, theirs, {"ours": spec("ours", "secret")})
    for record in (turned_down, taken):
        seen = as_seen(record, fleet, Caller("ads"))
        assert seen.actor.via == "controller" and "secret" not in repr(seen)
    assert as_seen(taken, fleet, Caller("secret")).actor.claimed_object == "secret/ours"


def refused_at_once(fleet, actor, *models, padding=10):
    call = AuditedCall(actor, "apply", [*(f"new{number}" for number in range(padding)), *models])
    return audit.of_call(call, fleet, 1.0, "no", "PERMISSION_DENIED")


def test_each_owner_finds_its_own_models_in_the_refusal_of_many(fleet):
    web = Actor("owner", "web")
    [record] = refused_at_once(fleet, web, "ours", "hidden")
    assert len(record.models) == 12
    for owner, model in (("ads", "ours"), ("secret", "hidden")):
        expected = replace(record, owner=owner, models=(model,), owners=(), detail="")
        assert as_seen(record, fleet, Caller(owner)) == expected
    assert as_seen(record, fleet, Caller("other")) is None
    [of_missing] = refused_at_once(fleet, web, "yours", "nodden")
    assert as_seen(record, fleet, Caller("web")) == as_seen(of_missing, fleet, Caller("web"))


def test_padding_hides_no_model_of_a_refused_call_and_what_is_not_named_is_counted(fleet):
    record, rest = refused_at_once(fleet, SECRET, "ours", padding=1999)
    assert as_seen(record, fleet, Caller("ads")).models == ("ours",)
    assert (len(record.models), rest.act, rest.count) == (audit.NAMED, MERGED, 2000 - audit.NAMED)
    assert as_seen(rest, fleet, Caller("ads")) is None
    waiting = Waiting()
    assert sum(waiting.add(replace(record, detail=str(number))) for number in range(64)) == 2


@pytest.mark.parametrize(("actor", "owner"), [(ROOT, "ads"), (SECRET, ""), (STRANGER, "")])
def test_a_refused_new_model_is_of_the_owner_that_the_admin_asked_for(fleet, actor, owner):
    asked = {"new": "ads", "hidden": "ads"}
    call = AuditedCall(actor, "apply", list(asked), asked_owners=asked)
    records = audit.of_call(call, fleet, 1.0, "no", "FAILED_PRECONDITION")
    assert [record.owner for record in records] == [owner, "secret"]


def test_a_refused_owner_cannot_tell_a_private_model_from_a_missing_one(fleet):
    hidden, missing = (refused(fleet, ADS, name) for name in ("hidden", "nodden"))
    seen = [repr(as_seen(record, fleet, Caller("ads"))) for record in (hidden, missing)]
    assert seen[0].replace("hidden", "nodden") == seen[1]
    assert as_seen(hidden, fleet, Caller("secret")) == replace(hidden, detail="")
    assert as_seen(hidden, fleet, ADMIN) == hidden
    assert as_seen(hidden, fleet, Caller("web")) is as_seen(missing, fleet, ANYONE) is None


def test_no_record_names_a_private_owner_to_another(fleet):
    [taken] = changed(fleet, AuditedCall(ROOT, "apply"), {"ours": spec("ours", "secret")})
    [given] = changed(fleet, AuditedCall(ROOT, "apply"), {"hidden": spec("hidden", "ads")})
    for record in (taken, given, refused(fleet, SECRET, "ours")):
        seen = as_seen(record, fleet, Caller("ads"))
        assert seen and "secret" not in repr(seen)


def test_a_flood_of_refusals_waits_in_bounded_room_and_is_counted_and_logged(fleet):
    waiting, flood = Waiting(), [refused(fleet, STRANGER, f"m{n % 500}") for n in range(5000)]
    logged = [record for record in flood if waiting.add(record)]
    assert waiting.add(ours := refused(fleet, ADS, "hidden"))
    logged += waiting.seal(now=100.0)
    assert sorted(map(len, waiting.sealed.values())) == [1, audit_log.TOLD_APART + 1]
    assert ours in waiting and sum(record.count for record in waiting) == 5001
    assert sum(record.count for record in logged) == 5000 and len(logged) < 200


def test_an_account_is_written_only_so_often_and_one_page_at_a_time(fleet):
    log, record = AuditLog(), refused(fleet, STRANGER, "m")
    for now in (100.0, 200.0):  # etcd is away.
        log.waiting.add(replace(record, at=now))
        log.waiting.seal(now)
    [page] = log.waiting.sealed.values()
    log.put(b"first", page, 1)
    log.waiting.seal(201.0)
    [page] = log.waiting.sealed.values()
    assert [record.at for record in page] == [200.0]
    log.put(b"second", page, 1)
    log.waiting.add(record)
    log.waiting.seal(202.0)
    assert not log.waiting.sealed


def test_only_so_many_accounts_wait():
    waiting = Waiting()
    for number in range(2000):
        waiting.add(AuditRecord(1.0, "owner", ROOT, owner=f"o{number}", refused="UNAVAILABLE"))
    assert len(list(waiting)) == audit_log.WAITING_ACCOUNTS + 1
    assert sum(record.count for record in waiting) == 2000


def write(log, record, size_bytes=1024):
    number = next(_names)
    log.put(b"%d" % number, (replace(record, at=record.at or number + 1.0),), size_bytes)


def sweep(log):
    names = log.surplus()
    for start in range(0, len(names), 40):
        gone, counts = log.dropping(names[start : start + 40])
        assert len(gone) + len(counts) <= 128
        for name in gone:
            log.drop(name)
        for [record] in counts:
            write(log, record)
    return [record for page in log.pages() for record in page]


@pytest.mark.parametrize(
    "flood",
    [
        AuditRecord(0.0, "change", ADS, "ours", "ads"),
        AuditRecord(0.0, "change", ROOT, "theirs", "web"),
        AuditRecord(0.0, "delete", ADS, "hidden", "secret", refused="NOT_FOUND"),
        AuditRecord(0.0, "delete", STRANGER, "hidden", "secret", refused="PERMISSION_DENIED"),
    ],
)
def test_a_flood_pushes_out_only_its_own_records_and_those_are_counted(flood):
    log = AuditLog()
    others = [
        AuditRecord(0.5, "create", SECRET, "hidden", "secret"),
        AuditRecord(0.5, "owner", ROOT, "", "ads"),
        AuditRecord(0.5, "apply", SECRET, "hidden", "secret", refused="INVALID_ARGUMENT"),
    ]
    for record in others:
        write(log, record)
    for _ in range(10):
        for _ in range(500):
            write(log, flood)
        kept = sweep(log)
    assert set(others) <= set(kept) and len(kept) <= ACCOUNT_BYTES // 1024 + 4
    assert sum(record.count for record in kept) == 5003
    [dropped] = [record for record in kept if record.act == DROPPED]
    assert dropped.at < min(record.at for record in kept if replace(record, at=0) == flood)


def test_any_number_of_owners_stays_within_the_whole_budget_and_the_largest_loses_first():
    log = AuditLog()
    for _ in range(200):
        write(log, AuditRecord(10.0**9, "change", ADS, "ours", "ads"))
    for number in range(6000):
        write(log, AuditRecord(0.0, "create", ROOT, "m", f"tenant-{number}"))
    kept = sweep(log)
    owners = [record.owner for record in kept if record.act != DROPPED]
    assert len(kept) <= TOTAL_BYTES // 1024 and sum(record.count for record in kept) == 6200
    assert owners.count("ads") < 4 and "tenant-5999" in owners and "tenant-0" not in owners
    assert not log.surplus()


def test_what_etcd_has_lost_is_still_shown_until_it_is_written_back():
    log, page = AuditLog(), (AuditRecord(1.0, "create", ROOT, "m"),)
    log.put(b"a", page, 1)
    log.distrust()
    assert log.lost == {b"a": page} and page in log.pages()
    log.put(b"a", page, 1)
    assert not log.lost and log.pages().count(page) == 1
