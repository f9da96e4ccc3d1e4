"""What becomes an event: users' changes, a model's trouble, and the life of a node."""

from dataclasses import replace
from pathlib import Path

import pytest

from mesh import spec as specs
from mesh.events import changes, nodes, retention
from mesh.events.acts import NodeAct, UserAct
from mesh.events.log import EventLog
from mesh.fleet import Fleet
from mesh.freshness import Contact
from mesh.node.drain import Drain
from mesh.plan.draft import Act, Remark
from mesh.spec import Recipe, Spec
from mesh.state import Event, Memory, Node, Phase
from tests.unit.mesh.stage import GiB, Stage

SPEC = Spec("m", Recipe("s3://models/m"))
CANARY = replace(SPEC, canary_percent=10)
PROMOTED = specs.promoted(CANARY, "r2")
NODE = Node("a", "a:8033", Memory(GiB))


def applied(stored, **fields):
    return specs.applied(stored, replace(stored, **fields), uid="")


@pytest.mark.parametrize(
    ("before", "after", "act", "words"),
    [
        (None, SPEC, "create", "created from s3://models/m"),
        (SPEC, None, "delete", "deleted"),
        (SPEC, applied(SPEC, min_copies=2, priority=1), "change", "changed copies.min, priority"),
        (SPEC, applied(SPEC, recipe=Recipe("https://h/m?v=2")), "change", "source is https://h/m"),
        (SPEC, specs.retried(SPEC), "retry", "fresh budget of tries"),
        (SPEC, specs.reloaded(SPEC), "reload", "read its source again"),
        (CANARY, specs.rolled_back(CANARY, Recipe("/old"), "r1"), "rollback", "r1 from /old"),
        (CANARY, PROMOTED, "promote", "revision r2 to take all requests"),
        (PROMOTED, applied(PROMOTED, priority=1), "change", "changed priority"),
        (PROMOTED, applied(PROMOTED, canary_percent=0), "change", "changed rollout.canary"),
        (CANARY, applied(CANARY, canary_percent=0), "promote", "changed rollout.canary"),
        (CANARY, applied(CANARY, canary_percent=50), "change", "changed rollout.canary"),
    ],
)
def test_a_change_is_named_for_what_it_does(before, after, act, words):
    event = changes.event_of("m", before, after, 7.0)
    assert (event.at, event.model, event.act) == (7.0, "m", act)
    assert event.reason.endswith(words)


def test_the_manual_lists_every_act():
    page = (Path(__file__).parents[3] / "docs" / "troubleshooting.md").read_text()
    acts = {*UserAct, *NodeAct, *Act, *Remark} - {Act.INSPECT}  # An inspection is only logged.
    assert [act for act in acts if f"`{act}`" not in page] == []


def heard(mesh):
    log = EventLog()
    for plan in mesh.plans:
        for status in filter(None, plan.writes.values()):
            log.overhear(status.events)
    return log.select()


def test_a_block_is_told_once_and_so_is_its_end():
    mesh = Stage("a")
    mesh.apply("m", memory_bytes=2 * GiB)
    mesh.join("b")
    mesh.new_planner()
    mesh.elapse(20)
    mesh.join("large", 4 * GiB)
    mesh.elapse(10)
    mesh.finish("m")
    block, load, recover = heard(mesh)
    assert (block.act, load.act, load.node, recover.act) == ("block", "load", "large", "recover")
    assert "2.0 GiB" in block.reason
    assert recover.reason.startswith("ready after 30 s")


def test_failures_end_when_the_model_serves_and_not_when_it_is_tried_again():
    mesh = Stage("a")
    mesh.apply("m")
    mesh.elapse(1)
    mesh.fail("m")
    mesh.elapse(10)
    mesh.put(specs.retried(mesh.fleet.specs["m"]))
    mesh.elapse(1)
    assert [event.act for event in heard(mesh)] == ["load", "fail", "load"]
    mesh.finish("m")
    assert heard(mesh)[-1].act == "recover"


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        (Drain(), Drain(Phase.HANDING_OFF, 1), ["drain"]),
        (Drain(Phase.HANDING_OFF, 1), Drain(Phase.LINGERING, 1), []),
        (Drain(Phase.LINGERING, 1), Drain(), ["drain-cancel"]),
        (Drain(Phase.UNLOADING, 1), Drain(Phase.DRAINED, 1), ["drain-done"]),
        (Drain(), Drain(Phase.DRAINED, 1), ["drain", "drain-done"]),
        (Drain(Phase.HANDING_OFF, 1), Drain(Phase.DRAINED, 1, 0, ("m",)), ["drain-timeout"]),
        (Drain(Phase.UNLOADING, 1), Drain(Phase.DRAINED, 1, 0, (), ("m",)), ["drain-timeout"]),
        (Drain(Phase.DRAINED, 1, 0, ("m",)), Drain(Phase.DRAINED, 1), []),
    ],
)
def test_a_drain_tells_how_it_begins_and_ends(before, after, told):
    assert [event.act for event in nodes.of_drain(Fleet(), NODE, before, after, False, 9)] == told


def test_a_node_tells_of_its_server():
    down = replace(NODE, triton_up=False)
    assert [e.reason for e in nodes.of_record(Fleet(), NODE, down, 1)] == ["a has lost its Triton"]
    assert [e.reason for e in nodes.of_record(Fleet(), down, NODE, 1)] == ["a has its Triton again"]
    assert not list(nodes.of_record(Fleet(), NODE, replace(NODE, labels=("x=y",)), 1))


def test_an_outage_is_dated_from_the_last_contact_and_an_election_is_none():
    outages = nodes.Outages("a")
    contacts = [(1, "no leader"), (1, ""), (4, "no answer"), (9, "refused"), (10, ""), (0, "")]
    events = [
        e for age_s, error in contacts for e in outages.note(Contact(age_s, True, error), 100)
    ]
    assert [(e.at, e.reason) for e in events] == [
        (96, "a lost etcd (no answer)"),
        (100, "a reached etcd again after 4 s"),
    ]


def store(log, events):
    for page in retention.paged(events):
        log.put(repr(page).encode(), page)


def test_an_outage_that_a_thousand_nodes_saw_is_told_by_a_few():
    stored = []
    for number in range(1000):
        log = EventLog()
        store(log, stored)
        log.tell(Event(100 + number / 1000, "", "etcd-lost", "lost", f"n{number}"))
        log.own.discard(nodes.told_by_others(log))
        stored += log.own
    assert len(stored) == nodes.CROWD
    log.tell(Event(500, "", "etcd-lost", "cut off alone, later", "n7"))
    assert not nodes.told_by_others(log)


def test_a_lost_node_is_told_once_whoever_is_the_planner():
    mesh, log = Stage("a", "b", "left"), EventLog()
    first = nodes.Roll(mesh.fleet, log)
    mesh.put(replace(mesh.fleet.nodes["left"], phase=Phase.GONE))
    records = mesh.lapse("a", "left")[:1]
    store(log, first.call(mesh.now))
    assert not first.call(mesh.now)
    mesh.elapse(1)
    mesh.lapse("b")  # It was the planner.
    second = nodes.Roll(mesh.fleet, log)
    store(log, second.call(mesh.now))
    mesh.put(*records)
    mesh.join("b", boot="2")  # A new process tells of itself.
    store(log, second.call(mesh.now + 1))
    told = [(event.node, event.act) for event in log.select()]
    assert told == [("a", "node-lost"), ("b", "node-lost"), ("a", "node-back")]
    store(log, [nodes.joined(mesh.fleet.nodes["b"], mesh.now + 1)])
    assert not nodes.Roll(mesh.fleet, log).call(mesh.now + 2)


def test_a_thousand_nodes_that_are_lost_together_take_a_few_lines():
    names = [f"n{number}" for number in range(1000)]
    mesh, log = Stage(*names), EventLog()
    mesh.lapse(*names)
    store(log, nodes.Roll(mesh.fleet, log).call(mesh.now))
    assert len(log.select()) == nodes.CROWD + 1
    assert any(event.reason.startswith("997 more nodes were lost") for event in log.select())
    assert not nodes.Roll(mesh.fleet, log).call(mesh.now)
