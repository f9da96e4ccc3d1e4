"""Whose fault a failed request is, and which models and nodes the alerts name."""

from dataclasses import replace

import pytest

from mesh.fleet import Fleet, Key, Kind, key_of
from mesh.spec import Recipe, Spec
from mesh.state import Copy, CopyState, Failure, Memory, ModelState, Node, Phase, Revision, Status
from mesh.traffic.causes import Cause, awaits_a_usual_load, cause_of
from mesh.troubles import MISSING_FOR_S, MissingNodes, StuckModels, Trouble

OLD = Revision("old", Recipe("/old"), "", ())
FAILURE = Failure(1, "", "a", 0, 1)
FAILED = Status("m", "uid", state=ModelState.FAILED, failure=FAILURE)
ROLLED_BACK = replace(FAILED, serving=OLD, failure=replace(FAILURE, rolled_back=True))
BLOCKED = Status("m", "uid", state=ModelState.BLOCKED)


@pytest.mark.parametrize(
    ("code", "known", "is_waiting", "status", "cause"),
    [
        ("UNAVAILABLE", Cause.COPY, False, None, Cause.COPY),
        ("RESOURCE_EXHAUSTED", Cause.COPY, False, None, Cause.COPY),
        ("RESOURCE_EXHAUSTED", Cause.CALLER, True, None, Cause.CALLER),
        ("RESOURCE_EXHAUSTED", None, True, None, Cause.OVERLOAD),
        ("UNAVAILABLE", None, True, BLOCKED, Cause.PLATFORM),
        ("UNAVAILABLE", None, True, FAILED, Cause.MODEL),
        ("UNAVAILABLE", None, True, ROLLED_BACK, Cause.PLATFORM),
        ("DEADLINE_EXCEEDED", None, True, None, Cause.PLATFORM),
        ("DEADLINE_EXCEEDED", Cause.COPY, False, None, Cause.DEADLINE),
        ("DEADLINE_EXCEEDED", Cause.CALLER, True, None, Cause.CALLER),
        ("INTERNAL", None, False, None, Cause.PLATFORM),
        ("CANCELLED", None, False, None, Cause.CALLER),
        ("NOT_FOUND", None, True, None, Cause.CALLER),
    ],
)
def test_the_cause_of_a_failed_request(code, known, is_waiting, status, cause):
    assert cause_of(code, known, is_waiting, status, False) is cause


@pytest.mark.parametrize(
    ("min_copies", "state", "proven", "copy", "cause"),
    [
        (1, "loading", False, None, Cause.DEADLINE),  # It is new.
        (0, "idle", True, None, Cause.DEADLINE),
        (0, "loading", True, None, Cause.DEADLINE),  # It loads on demand.
        (1, "loading", True, None, Cause.PLATFORM),  # It has served, and must always have a copy.
        (0, "loading", True, "lapsed", Cause.PLATFORM),
        (0, "updating", True, "unreachable", Cause.PLATFORM),
        (1, "blocked", False, None, Cause.PLATFORM),
    ],
)
def test_a_deadline_that_passes_during_a_load(min_copies, state, proven, copy, cause):
    fleet, node = Fleet(), Node("a", "", Memory())
    status = Status("m", "uid", state=ModelState(state), target=OLD, proven=proven)
    records = [Spec("m", Recipe("/m", uid="uid"), min_copies=min_copies), status, node]
    records += [Copy("m", OLD.id, "a", CopyState.READY, served=True)] if copy else []
    fleet.apply([(key_of(record), record) for record in records], 0)
    if copy == "lapsed":
        fleet.apply([(key_of(record), None) for record in records[2:]], 0)
    is_usual = awaits_a_usual_load(fleet, "m")
    assert cause_of("DEADLINE_EXCEEDED", None, True, status, is_usual) is cause
    assert cause_of("UNAVAILABLE", None, True, status, is_usual) is Cause.PLATFORM


def test_a_model_is_named_for_its_present_trouble_until_it_is_deleted():
    stuck = StuckModels(fleet := Fleet())

    def after(key, record):
        fleet.apply([(key, record)], 0)
        stuck.note("m")
        return [trouble for trouble, models in stuck.by_trouble.items() if "m" in models]

    assert after(Key(Kind.SPEC, "m"), Spec("m", Recipe("/m", uid="uid"))) == []
    assert after(key_of(BLOCKED), BLOCKED) == [Trouble.BLOCKED]
    assert after(key_of(FAILED), FAILED) == [Trouble.FAILED]
    assert after(key_of(FAILED), ROLLED_BACK) == [Trouble.ROLLED_BACK]
    assert after(Key(Kind.SPEC, "m"), None) == []


class Nodes:
    def __init__(self, *names):
        self.fleet = Fleet()
        self.missing, self.now = MissingNodes(self.fleet, lease_ttl_s=10), 0
        for name in names:
            self.write(name)

    def write(self, name, **fields):
        node = Node(name, "", Memory(), **fields)
        self.fleet.apply([(key_of(node), node)], 0)
        self.missing.note(name, self.now)
        return self.missing.names(self.now)

    def lapse(self, name):
        self.fleet.apply([(key_of(self.fleet.nodes[name]), None)], self.now)
        self.missing.note(name, self.now)
        return self.missing.names(self.now)


@pytest.mark.parametrize("phase", [each for each in Phase if each is not Phase.SERVING])
def test_a_node_that_was_told_to_leave_is_not_missing(phase):
    nodes = Nodes("a")
    nodes.write("a", phase=phase)
    assert nodes.lapse("a") == []


def test_a_node_is_missing_until_it_returns_or_one_joins_its_pool():
    nodes = Nodes("a", "b", "c")
    nodes.write("b", phase=Phase.HANDING_OFF, restarting=True)
    nodes.lapse("a")
    assert nodes.lapse("b") == ["a", "b"]
    assert nodes.write("c", triton_up=False) == nodes.write("gpu", pool="gpu") == ["a", "b"]
    assert nodes.write("b") == ["a"]
    assert nodes.write("d") == []


@pytest.mark.parametrize(
    ("joined_at", "pool", "missing"),
    [(95, "", ["b"]), (50, "", ["a", "b"]), (95, "gpu", ["a", "b"])],
)
def test_a_node_that_joins_before_a_dead_ones_lease_ends_replaces_it(joined_at, pool, missing):
    nodes = Nodes("a", "b")
    nodes.now = joined_at
    nodes.write("new", pool=pool)
    nodes.now = 100
    nodes.lapse("a")
    assert nodes.lapse("b") == missing


def test_a_missing_node_is_forgotten_in_the_end():
    nodes = Nodes("a")
    nodes.lapse("a")
    assert nodes.missing.names(MISSING_FOR_S - 1) == ["a"]
    assert nodes.missing.names(MISSING_FOR_S) == []
