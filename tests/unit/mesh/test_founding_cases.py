"""Five ways in which model servers have let their users down, and what the planner does instead."""

from mesh import spec as specs
from mesh.spec import RetryPolicy
from mesh.state import Device, Fault, Group, Phase, Problem
from tests.unit.mesh.stage import GiB, Stage, files


def test_a_draining_node_answers_until_its_replacement_does():
    mesh = Stage("a")
    mesh.serve("bert")
    mesh.join("b")

    mesh.drain("a")
    assert mesh.said() == ["bert: load r1 on b: a is draining"]
    mesh.elapse(25)
    assert (mesh.phase("a"), mesh.answers("bert")) == (Phase.HANDING_OFF, ["r1 on a"])

    mesh.finish("bert")
    assert mesh.said() == ["bert: release r1 on a: the copies that stay are ready"]
    assert (mesh.phase("a"), mesh.answers("bert")) == (Phase.LINGERING, ["r1 on b", "r1 on a"])

    mesh.elapse(5)
    assert mesh.said() == ["bert: unload r1 from a: a is draining"]
    assert (mesh.phase("a"), mesh.answers("bert")) == (Phase.DRAINED, ["r1 on b"])


def test_instances_are_counted_and_reserved_before_the_load():
    mesh = Stage("a", memory=GiB)

    mesh.apply("thrice", parts=files(Group(Device.CPU, 3)))
    assert mesh.state("thrice") == (
        "blocked: revision r1 needs 3 instances × 400 MiB = 1.2 GiB of memory, and the largest "
        "node has 1.0 GiB. Add a larger node, or lower memory or instance_group.count."
    )

    mesh.apply("first", parts=files(Group(Device.CPU, 2)))
    mesh.apply("second", parts=files(Group(Device.CPU, 2)))
    assert mesh.said() == ["first: load r1 on a: copy 1 of 1"]
    assert mesh.state("second").startswith(
        "blocked: revision r1 needs 2 instances × 400 MiB = 800 MiB of memory, and no node has "
    )

    mesh.join("b")
    assert mesh.said() == ["second: load r1 on b: copy 1 of 1"]
    assert mesh.loads == [("first", "a"), ("second", "b")]


def test_a_failed_load_recovers_alone_within_its_budget():
    mesh = Stage("a")
    mesh.unreadable["s3://models/bert"] = Problem(Fault.ERROR, "no bucket named models")

    mesh.apply("bert", "s3://models/bert", retry=RetryPolicy(attempts=3))
    mesh.elapse(2)
    assert mesh.said() == [
        "bert: no bucket named models "
        "(attempt 1 of 3, on a at 2023-11-14T22:13:20Z; next try at 2023-11-14T22:13:22Z)",
        "bert: no bucket named models "
        "(attempt 2 of 3, on a at 2023-11-14T22:13:22Z; next try at 2023-11-14T22:13:26Z)",
    ]
    assert mesh.route("bert").refusal.startswith("bert is retrying: no bucket named models")

    mesh.unreadable.clear()
    mesh.elapse(4)
    assert mesh.said() == ["bert: load r1 on a: trying again after the failure on a"]

    mesh.fail("bert", "the weights are corrupt")
    mesh.elapse(86_400)
    assert mesh.said() == [
        "bert: the weights are corrupt "
        "(attempt 3 of 3, on a at 2023-11-14T22:13:26Z; no tries left)"
    ]
    assert mesh.state("bert").endswith("Fix it, then run: triton-mesh retry bert")

    mesh.put(specs.retried(mesh.fleet.specs["bert"]))
    mesh.finish("bert")
    assert mesh.state("bert") == "ready"


def test_updates_in_a_row_on_two_gpus_end_on_the_latest_spec():
    mesh = Stage()
    for node_id in "ab":
        mesh.join(node_id, gpus=(16 * GiB,))
    mesh.serve("llm", copies=1, gpu_memory_bytes=12 * GiB)
    assert mesh.answers("llm") == ["r1 on a"]

    mesh.apply("llm", "v2", copies=2)
    assert mesh.said() == ["llm: roll out r2", "llm: load r2 on b: copy 1 of 2"]
    assert mesh.answers("llm") == ["r1 on a"]

    mesh.apply("llm", "v3", copies=1)
    assert mesh.said() == [
        "llm: unload r2 from b: a newer spec has superseded it",
        "llm: roll out r3",
        "llm: load r3 on b: copy 1 of 1",
    ]
    assert mesh.answers("llm") == ["r1 on a"]

    mesh.finish("llm")
    assert mesh.said() == [
        "llm: r3 takes all traffic from r1",
        "llm: unload r1 from a: its revision has been replaced",
    ]
    assert (mesh.state("llm"), mesh.answers("llm")) == ("ready", ["r3 on b"])


def test_readiness_and_answers_agree_through_a_version_change():
    mesh = Stage("a")

    def seen():
        return mesh.route("bert").ready, mesh.answers("bert")

    mesh.apply("bert")
    assert seen() == (False, [])
    mesh.finish("bert")
    assert seen() == (True, ["r1 on a"])

    mesh.apply("bert", "broken", retry=RetryPolicy(attempts=1))
    assert seen() == (True, ["r1 on a"])
    mesh.fail("bert")
    assert mesh.state("bert").startswith("failed")
    assert seen() == (True, ["r1 on a"])

    mesh.apply("bert", "fixed")
    assert seen() == (True, ["r1 on a"])
    mesh.finish("bert")
    assert seen() == (True, ["r3 on a"])
    assert mesh.said()[-4:] == [
        "bert: roll out r3",
        "bert: load r3 on a: copy 1 of 1",
        "bert: r3 takes all traffic from r1",
        "bert: unload r1 from a: its revision has been replaced",
    ]
