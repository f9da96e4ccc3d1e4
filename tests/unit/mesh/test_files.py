"""Who fetches from whom, and what keeps a revision the same when its source is not."""

from dataclasses import replace

from mesh import files
from mesh.spec import Recipe, RetryPolicy, revised
from mesh.state import CopyState, Inspection, revision_id
from tests.unit.mesh.stage import Stage
from tests.unit.mesh.stage import files as parts


def test_of_copies_that_start_together_all_wait_for_the_first_or_for_one_that_has_begun():
    mesh = Stage("a", "b", "c")
    mesh.apply("m", copies=3)
    first, second, third = (order.node for order in mesh.status("m").assignments)
    for node in "abc":
        mesh.report("m", node, state=CopyState.STAGING)

    def waiting():
        copies = mesh.fleet.copies("m")
        return {copy.node for copy in copies if files.waits_for_peer(mesh.fleet, copy, 0)}

    assert waiting() == {second, third}
    mesh.report("m", third, downloading=True)
    assert waiting() >= {first, second}
    mesh.report("m", third, downloading=False, has_files=True)
    assert [node.id for node in files.holders(mesh.fleet, "m", mesh.status("m").target)] == [third]


def test_a_holder_is_asked_again_only_once_it_has_reported_the_files():
    mesh = Stage("a", "b")
    mesh.apply("m", copies=2)
    first, second = (order.node for order in mesh.status("m").assignments)
    for node in "ab":
        mesh.report("m", node, state=CopyState.STAGING)
    revision = files.kept_on(mesh.status("m").target, first)
    search = files.PeerSearch(mesh.fleet, mesh.fleet.copy("m", second, revision.id), revision, 60)
    assert (search.next_peer().id, search.next_peer()) == (first, None)
    assert search.goes_on(60) and not search.goes_on(61)
    mesh.report("m", first, downloading=True)
    assert search.goes_on(2000) and not search.goes_on(2000, view_is_current=False)
    mesh.report("m", first, downloading=False, has_files=True)
    assert (search.next_peer().id, search.next_peer()) == (first, None)
    assert not search.goes_on(0)


def test_a_failed_copy_does_not_roll_out_files_that_were_edited_in_place():
    mesh = Stage("a", "b")
    mesh.serve("m")
    mesh.report("m", mesh.ready("m")[0], has_files=True)
    revision = mesh.status("m").target.id
    mesh.upload("m")
    mesh.apply("m", copies=2)
    mesh.fail("m")
    mesh.elapse(10)
    mesh.finish("m")
    assert (mesh.status("m").target.id, mesh.ready("m")) == (revision, ["a", "b"])


def test_an_inspection_that_answers_after_a_copy_is_ready_rolls_nothing_out():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.report("m", "a", has_files=True)
    status = mesh.status("m")
    mesh.upload("m")
    mesh.put(replace(status, inspection=Inspection("a", 99, status.target.recipe, "")))
    assert (mesh.status("m").target.id, mesh.status("m").inspection) == (status.target.id, None)


def test_the_same_schema_at_another_path_is_a_new_revision():
    ids = {revision_id(Recipe("m", schema=path), "digest") for path in ("", "a.json", "b.json")}
    assert len(ids) == 3


def test_a_copy_goes_back_to_the_node_that_has_kept_its_files():
    mesh = Stage(*"abcdef")
    mesh.apply("m")
    (node,) = mesh.loading("m")
    mesh.report("m", node, has_files=True)
    mesh.finish("m")
    for _ in range(3):
        mesh.apply("m", unloaded=True)
        mesh.apply("m", unloaded=False)
        assert mesh.loading("m") == [node]


def test_a_broken_download_is_tried_again_where_it_can_go_on_unless_it_gained_nothing():
    mesh = Stage(*"abcdef")
    mesh.apply("m")
    (node,) = mesh.loading("m")
    for resumable in (True, True, True, False):
        assert mesh.loading("m") == [node]
        mesh.fail("m", resumable=resumable)
        mesh.elapse(600)
    assert mesh.loading("m") not in ([], [node])


def test_files_are_awaited_from_the_first_try_until_one_works_or_none_is_left():
    mesh = Stage("a", "b")

    def awaited(model):
        slots = ((model, files.UNFINISHED), (model, mesh.status(model).target.id), (model, "other"))
        return [files.awaits(mesh.fleet, slot) for slot in slots]

    for model, end in (("works", mesh.finish), ("fails", mesh.fail)):
        mesh.apply(model, retry=RetryPolicy(attempts=2))
        assert awaited(model) == [True, True, False]
        mesh.fail(model)
        assert awaited(model) == [True, True, False]
        mesh.elapse(600)
        assert awaited(model) == [True, True, False]
        end(model)
        assert awaited(model) == [False, False, False]
    assert not files.awaits(mesh.fleet, ("deleted", files.UNFINISHED))


def test_a_pin_is_kept_once_its_revision_has_served_or_a_rollback_has_named_it():
    mesh = Stage("a", "b")

    def kept():
        return files.commit_to_keep(mesh.fleet, "m", mesh.status("m").target.digest)

    mesh.apply("m", parts=parts(commit="1"))
    assert kept() == ""
    mesh.finish("m")
    first = mesh.status("m").target
    assert kept() == "1" and files.commit_to_keep(mesh.fleet, "m", "other files") == ""
    mesh.serve("m", source="v2", parts=parts(commit="2"))
    assert kept() == "2"
    mesh.put(replace(revised(mesh.fleet.specs["m"]), recipe=first.recipe, rollback_to=first.id))
    assert not mesh.status("m").proven and kept() == "1"
