from collections import Counter
from dataclasses import replace

from mesh.state import Device, Fault, Group, Part, Problem, Role
from tests.unit.mesh.stage import GiB, MiB, Stage, files

NOT_MOUNTED = Problem(Fault.UNREADABLE, "no such folder")


def with_tokenizer(digest):
    return (*files(), Part("tokenizer", Role.HELPER, digest))


def test_a_model_that_needs_a_gpu_goes_only_where_there_is_one():
    mesh = Stage("cpu")
    mesh.apply("m", parts=files(Group(Device.GPU)), gpu_memory_bytes=GiB)
    assert mesh.state("m").startswith("blocked: revision r1 needs a node with 1 GPU")

    mesh.join("gpu", gpus=(GiB,))
    assert mesh.loads == [("m", "gpu")]


def test_each_gpu_is_a_capacity_of_its_own():
    mesh = Stage()
    mesh.join("a", memory=8 * GiB, gpus=(4 * GiB, 4 * GiB))
    for model, gpu in (("first", 0), ("second", 0), ("third", 1)):
        mesh.apply(model, parts=files(Group(Device.GPU, 1, (gpu,))), gpu_memory_bytes=3 * GiB)

    assert mesh.loads == [("first", "a"), ("third", "a")]
    assert "1 instance × 3.0 GiB = 3.0 GiB of GPU 0's memory" in mesh.state("second")


def test_a_change_of_labels_moves_the_copy_without_a_gap():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.apply("m", node_labels=("gpu=a100",))
    assert mesh.state("m").startswith("blocked: no free node has the labels gpu=a100")

    mesh.join("b", labels=("gpu=a100",))
    assert mesh.answers("m") == ["r1 on a"]
    mesh.finish("m")
    assert mesh.said() == [
        "m: load r1 on b: a lacks the labels asked for",
        "m: unload r1 from a: a lacks the labels asked for",
    ]


def test_fifty_cold_models_called_together_load_once_each_and_spread_out():
    mesh = Stage(*"abcde", memory=8 * GiB)
    models = [f"m{index}" for index in range(50)]
    for model in models:
        mesh.apply(model, min_copies=0)
    assert mesh.loads == []

    for model in models:
        for entry in "abc":
            mesh.wait_for(model, entry)
    for model in models:
        mesh.finish(model)

    assert sorted(model for model, _ in mesh.loads) == sorted(models)
    assert set(Counter(node for _, node in mesh.loads).values()) == {10}


def test_a_model_that_kilobytes_on_disk_belie_sizes_its_next_copies_as_measured():
    mesh = Stage("a", memory=4 * GiB)
    mesh.apply("m", parts=files(size_bytes=2048), memory_bytes=0)
    mesh.finish("m", corrected=files(size_bytes=2048, measured_bytes=3 * GiB))
    assert mesh.fleet.ledger("a").kept.host_bytes == 3 * GiB

    mesh.join("small", memory=GiB)
    mesh.apply("m", copies=2)
    assert "needs 1 instance × 3.0 GiB" in mesh.state("m")


def test_a_size_corrected_past_capacity_stops_admissions_and_moves_a_copy_away():
    mesh = Stage("a")
    mesh.serve("old")
    mesh.elapse(1)
    mesh.apply("big")
    mesh.finish("big", corrected=files(measured_bytes=900 * MiB))
    mesh.apply("tiny", memory_bytes=MiB)
    assert mesh.state("tiny").startswith("blocked")
    assert mesh.ready("big") == mesh.ready("old") == ["a"]

    mesh.join("b")
    mesh.finish("big")
    assert (mesh.ready("big"), mesh.ready("old")) == (["b"], ["a"])


def test_a_volume_mounted_on_one_node_puts_the_copy_there():
    mesh = Stage(*"abcd")
    mesh.unreadable = {("/mnt/m", node): NOT_MOUNTED for node in "abc"}
    mesh.apply("m", "/mnt/m")

    assert mesh.loads == [("m", "d")]
    assert mesh.status("m").failure is None


def test_a_node_without_the_volume_is_not_tried_for_ever_but_is_once_it_restarts():
    mesh = Stage("a")
    mesh.serve("m", copies=2)
    mesh.join("b")
    for _ in range(20):
        if mesh.loading("m"):
            mesh.fail("m", NOT_MOUNTED.cause, Fault.UNREADABLE)
        mesh.elapse(600)
    assert mesh.loads.count(("m", "b")) == mesh.fleet.specs["m"].retry.attempts
    assert mesh.state("m").startswith("blocked: 1 of 2 copies are ready; no other node can read m")

    mesh.put(replace(mesh.fleet.nodes["b"], boot="2"))
    assert mesh.loading("m") == ["b"]


def test_models_share_a_node_only_if_their_helpers_of_one_name_are_the_same():
    mesh = Stage("a", memory=8 * GiB)
    mesh.serve("first", parts=with_tokenizer("x"))
    mesh.serve("alike", parts=with_tokenizer("x"))
    mesh.serve("other", parts=with_tokenizer("y"))

    assert mesh.ready("alike") == ["a"]
    assert "no other helper named tokenizer" in mesh.state("other")


def test_one_corrupt_model_explains_itself_and_holds_up_no_other():
    mesh = Stage("a")
    mesh.apply("corrupt")
    mesh.apply("sound")
    mesh.fail("corrupt", "config.pbtxt, line 3: no such field")
    mesh.finish("sound")

    assert mesh.state("sound") == "ready"
    assert mesh.state("corrupt").startswith("retrying: config.pbtxt, line 3: no such field")
