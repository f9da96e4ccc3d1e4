"""What the fleet knows of each owner's models, and of the memory that they reserve."""

from dataclasses import replace

from mesh.fleet import Key, Kind, key_of
from mesh.ledgers import NOTHING
from mesh.state import Device, Group, Memory
from tests.unit.mesh.stage import GiB, MiB, Stage, files


def test_an_owners_reservations_are_summed_over_its_models_nodes_and_gpus():
    mesh = Stage()
    for node in "ab":
        mesh.join(node, 4 * GiB, gpus=(GiB, GiB))
    on_each_gpu = files(Group(Device.GPU, 1))
    mesh.serve("m", owner="ads", parts=files(Group(Device.CPU, 1)), copies=2)
    mesh.serve("n", owner="ads", parts=on_each_gpu, gpu_memory_bytes=100 * MiB)
    mesh.serve("plain")
    fleet = mesh.fleet

    sizes = [a.footprint for model in "mn" for a in mesh.status(model).assignments]
    assert fleet.reserved_by("ads").host_bytes == sum(size.host_bytes for size in sizes) > 0
    assert fleet.reserved_by("ads").on(0) == 200 * MiB
    assert (fleet.reserved_by("").host_bytes > 0, fleet.reserved_by("nobody")) == (True, NOTHING)
    assert (sorted(fleet.models_of("ads")), fleet.owners_with_models()) == (["m", "n"], ["", "ads"])


def test_reservations_follow_a_model_to_its_new_owner():
    mesh = Stage("a")
    mesh.serve("m", owner="ads")
    before = mesh.fleet.detached()

    mesh.apply("m", owner="search")

    assert mesh.fleet.reserved_by("search") == before.reserved_by("ads") == Memory(400 * MiB, (0,))
    assert mesh.fleet.reserved_by("ads") == NOTHING
    assert mesh.fleet.owners_with_models() == ["search"]


def test_a_deleted_model_counts_for_its_owner_until_its_copies_are_ordered_out():
    mesh = Stage("a")
    mesh.serve("m", owner="ads")
    fleet, spec = mesh.fleet.detached(), mesh.fleet.specs["m"]
    namesake = replace(spec, owner="search", recipe=replace(spec.recipe, uid="another"))

    fleet.apply([(Key(Kind.SPEC, "m"), None)], mesh.now)
    assert (fleet.reserved_by("ads"), list(fleet.models_of("ads"))) == (Memory(400 * MiB, (0,)), [])
    fleet.apply([(key_of(namesake), namesake)], mesh.now)
    assert (fleet.reserved_by("ads"), fleet.reserved_by("search")) == (
        Memory(400 * MiB, (0,)),
        NOTHING,
    )

    mesh.slow_unloads = True
    mesh.delete("m")
    assert (mesh.fleet.reserved_by("ads"), mesh.fleet.owners_with_models()) == (NOTHING, [])
