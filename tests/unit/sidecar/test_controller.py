"""What the controller decides: about models, about statuses, and about the Deployment's size."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from mesh import autoscaling, ownership
from mesh.autoscaling import Observation, ReplicaBounds, Trend
from mesh.ownership import Author
from mesh.spec import Manager, Recipe, Spec, applied
from mesh.state import PoolSize
from sidecar.ports.admin.reports import model_report
from sidecar.protocols.pb.admin_pb2 import CopyReport, FailureReport, ModelReport
from sidecar.records import codec
from tests.support import kserve
from tests.unit.mesh.stage import GiB, Stage, files
from triton_mesh import ErrorCode, MeshError, ModelStatus
from triton_mesh.commands.controller import objects, status
from triton_mesh.commands.controller.decisions import Decision, decide
from triton_mesh.commands.controller.objects import ObjectKind, Terms
from triton_mesh.commands.controller.reconciler import Reconciler

ENDPOINTS = status.Endpoints("grpc://mesh:8033", "")
NOTHING = Decision(None, None, {})


def read(manifest, created="2026-01-01T00:00:00Z", **options):
    about = {"namespace": "ns", "uid": "u", "resourceVersion": "1", "creationTimestamp": created}
    manifest["metadata"] |= about
    return objects.read(ObjectKind(manifest["kind"]), manifest, **options)


def service(source="s3://b/m", **more):
    return read(kserve.inference_service("m", source, **more))


def stored(of):
    return applied(None, of.spec, "uid")


def test_annotations_give_the_fields_that_kserve_lacks():
    notes = {"memory": "1Gi", "copies.concurrency": "8", "helpers": "a, b", "priority": "-1"}
    spec = service(least=2, annotations={f"triton-mesh/{k}": v for k, v in notes.items()}).spec
    assert (spec.memory_bytes, spec.min_copies, spec.concurrency) == (2**30, 2, 8)
    assert (spec.recipe.helpers, spec.priority) == (("a", "b"), -1)


def test_an_inference_service_that_is_kserves_own_is_left_to_it():
    assert service(annotations={"serving.kserve.io/deploymentMode": "Serverless"}) is None


@pytest.mark.parametrize(("least", "copies"), [(None, 0), (2, 2)])
def test_on_demand_is_only_a_default(least, copies):
    manifest = kserve.inference_service("m", "s3://b/m", least)
    assert read(manifest, terms=Terms(on_demand=True)).spec.min_copies == copies


@pytest.mark.parametrize("source", ["/etc", "file:///etc", "../etc"])
def test_an_object_cannot_name_the_nodes_own_files(source):
    assert service(source).spec is None


@pytest.mark.parametrize("source", ["oci://r.example/iris:1", "models:/iris@champion"])
def test_an_object_may_name_a_registry_without_a_key(source):
    assert service(source).spec.recipe.source == source


def test_a_model_is_applied_only_while_it_differs():
    one, other = service(), service("s3://b/other")
    assert decide("ns", [one], None, ObjectKind).apply == one.spec
    assert decide("ns", [one], stored(one), ObjectKind) == NOTHING
    assert decide("ns", [other], stored(one), ObjectKind).apply == other.spec


def test_the_status_does_not_wait_for_a_format_that_an_earlier_sidecar_drops():
    manifest = kserve.inference_service("m", "s3://b/m")
    manifest["spec"]["predictor"]["model"]["modelFormat"]["name"] = "onnx"
    decision = decide("ns", [read(manifest)], stored(service()), ObjectKind)
    assert decision.apply.recipe.format == "onnx"
    assert not decision.holds_back_status
    assert decide(
        "ns", [read(manifest)], stored(service("s3://b/old")), ObjectKind
    ).holds_back_status
    assert decide("ns", [read(manifest)], None, ObjectKind).holds_back_status


def test_a_model_is_an_orphan_only_by_a_whole_list_of_its_own_kind_and_namespace():
    model = stored(service())
    assert decide("ns", [], model, ObjectKind).orphan_of is ObjectKind.INFERENCE_SERVICE
    assert decide("ns", [], model, [ObjectKind.PREDICTOR]) == NOTHING
    assert decide("other", [], model, ObjectKind) == NOTHING
    assert decide("ns", [], replace(model, manager=None), ObjectKind) == NOTHING
    assert decide("ns", [service("/flawed")], model, ObjectKind).orphan_of is None


def test_of_two_objects_with_one_name_the_older_keeps_it():
    older = read(kserve.predictor("m", "claim", "m"), created="2025-01-01T00:00:00Z")
    decision = decide("ns", [service(), older], None, ObjectKind)
    assert decision.apply == older.spec
    assert "managed by Predictor ns/m" in decision.problems[ObjectKind.INFERENCE_SERVICE]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"manager": Manager("InferenceService other/m")}, "InferenceService other/m"),
        ({"owner": "search"}, "a model of another owner"),
        ({"owner": "search", "manager": Manager("InferenceService ns/m")}, "another owner"),
    ],
)
def test_an_object_does_not_take_anothers_model(fields, problem):
    decision = decide("ns", [service()], Spec("m", Recipe("/m"), **fields), ObjectKind)
    assert decision.apply is None
    assert problem in decision.problems[ObjectKind.INFERENCE_SERVICE]


def test_a_models_owner_is_its_namespace_or_the_controllers_choice_but_never_the_objects():
    manifest = kserve.inference_service("m", "s3://b/m")
    assert [read(manifest, terms=Terms(owner=o)).spec.owner for o in ("", "ads")] == ["ns", "ads"]
    choosing = service(annotations={"triton-mesh/owner": "search"})
    assert choosing.spec is None and "unknown field" in choosing.flaws


@pytest.mark.parametrize("earlier", ["", "ns"])
def test_a_model_gets_its_owner_with_no_new_recipe(earlier):
    one = read(kserve.inference_service("m", "s3://b/m"), terms=Terms(owner="ads"))
    before = replace(stored(one), owner=earlier)
    after = applied(before, decide("ns", [one], before, ObjectKind).apply, "another")
    assert (after.owner, after.recipe) == ("ads", before.recipe)
    assert not ownership.prunes(Author(), "ads", after)
    assert not ownership.prunes(Author(owner="ads", force=True), "ads", after)


def test_an_object_takes_back_a_model_of_its_own_owner():
    released = replace(stored(service()), manager=None)
    assert decide("ns", [service()], released, ObjectKind).apply == service().spec


def test_an_owners_token_speaks_for_its_own_objects_and_adopts_only_its_namespaces_models():
    after = stored(service())
    author, earlier = Author(after.manager.name, owner="ns"), replace(after, owner="")
    for before in (None, after, earlier):
        assert not ownership.forbidden(author, before, after)
        assert not ownership.forbidden(author, before, None)
    thief = author._replace(owner="search")
    assert ownership.forbidden(thief, earlier, replace(after, owner="search"))
    assert ownership.forbidden(thief, earlier, None)
    assert ownership.forbidden(author, replace(after, owner="search"), after)
    assert ownership.forbidden(author, replace(earlier, manager=None), after)
    assert ownership.forbidden(author, None, replace(after, owner="search"))
    assert ownership.forbidden(author._replace(force=True), after, after)


async def test_objects_that_are_refused_together_back_off_and_show_why():
    async def store(_):
        raise MeshError(ErrorCode.PERMISSION_DENIED, "over a limit")

    async def write_status(of, problem):
        shown[of.name] = problem

    mesh, shown = SimpleNamespace(models={}, api=SimpleNamespace(store=store)), {}
    kube = SimpleNamespace(namespace="ns")
    reconciler = Reconciler(kube, mesh, ENDPOINTS, Terms(), CollectorRegistry())
    reconciler._write_status = write_status
    for name in "ab":
        reconciler.informers[0].objects[name] = read(kserve.inference_service(name, "s3://b/m"))
    for _ in range(3):
        await reconciler._change_models(["a", "b"])
    assert reconciler._failures == {"a": 3, "b": 3}
    assert shown == dict.fromkeys("ab", "over a limit")


def report(state, serving="", target="new", ready=(), failed=False):
    message = ModelReport(
        state=state,
        serving_revision=serving,
        target_revision=target,
        copies=[CopyReport(revision=revision, state="ready") for revision in ready],
        failure=FailureReport(cause="corrupt", attempts=1) if failed else None,
    )
    return codec.read(ModelStatus, message)


@pytest.mark.parametrize(
    ("least", "model", "said"),
    [
        (1, report("loading", target=""), (False, "UpToDate", "Pending", "")),
        (1, report("loading"), (False, "UpToDate", "Loading", "")),
        (1, report("ready", "new", ready=["new"]), (True, "UpToDate", "Loaded", "")),
        (0, report("idle", "new"), (True, "UpToDate", "Standby", "")),
        (1, report("retrying", failed=True), (False, "UpToDate", "FailedToLoad", "")),
        (1, report("updating", "old", ready=["old"]), (True, "InProgress", "Loaded", "Loading")),
        (
            1,
            report("failed", "old", ready=["old"], failed=True),
            (True, "BlockedByFailedLoad", "Loaded", "FailedToLoad"),
        ),
    ],
)
def test_a_state_in_modelmeshs_words(least, model, said):
    assert status.summarize((service(least=least).spec, model), "")[:4] == said


def test_only_a_format_that_no_node_serves_has_no_supporting_runtime():
    def said():
        model = mesh.fleet.specs["m"], codec.read(ModelStatus, model_report(mesh.fleet, "m"))
        summary = status.summarize(model, "")
        return summary.active, summary.failure and summary.failure.reason

    mesh = Stage()
    mesh.join("triton", formats=("python",))
    mesh.apply("m", parts=files(backend="sklearn", needs_format="sklearn"))
    assert said() == ("FailedToLoad", "NoSupportingRuntime")
    mesh.join("small", memory=GiB // 10, formats=("sklearn",), processes=2)
    assert said() == ("Loading", "RuntimeUnhealthy")
    mesh.join("large", formats=("sklearn",), processes=2)
    assert said() == ("Loading", None)

    mesh.lapse("small", "large")  # They may only be restarting.
    assert said() == ("Loading", None)
    assert model_report(mesh.fleet, "m").unserved_format == "sklearn"


@pytest.mark.parametrize("name", ["sklearn", "xgboost", "lightgbm", "mlflow"])
def test_an_object_may_name_modelmeshs_runtime_for_its_format(name):
    one, other = kserve.inference_service("m", "s3://b/m"), kserve.predictor("m", "claim", "m")
    one["spec"]["predictor"]["model"] |= {"modelFormat": {"name": name}, "runtime": "mlserver-1.x"}
    other["spec"] |= {"modelType": {"name": name}, "runtime": {"name": "mlserver-1.x"}}
    assert [read(each).spec.recipe.format for each in (one, other)] == [name] * 2


@pytest.mark.parametrize("of", [service(), read(kserve.predictor("m", "claim", "m"))])
def test_a_status_and_its_event_are_written_once(of):
    summary = status.summarize((of.spec, report("retrying", failed=True)), "")
    assert status.notice_for(of, summary) == ("Warning", "ModelLoadFailed", "corrupt")
    after = replace(of, status=status.patch_for(of, summary, ENDPOINTS, now=1))
    assert status.patch_for(after, summary, ENDPOINTS, now=2) is None
    assert status.notice_for(after, summary) is None


BOUNDS = ReplicaBounds(least=2, most=5, up_after_s=10, down_after_s=600)


def sizes(seen, *times):
    trend, found = Trend(), []
    for now in times:
        step = autoscaling.step(BOUNDS, seen, trend, now)
        trend = step.trend
        found.append(step.replicas)
    return found


def test_it_scales_up_soon_and_within_bounds():
    assert sizes(Observation(2, "", "ab", PoolSize("", 9)), 0, 9, 10) == [2, 2, 5]


def test_pods_that_are_still_starting_are_not_asked_for_again():
    assert sizes(Observation(4, "", "ab", PoolSize("", 4)), 0, 1000) == [4, 4]


def test_it_scales_down_slowly_and_marks_the_pod_first():
    seen = Observation(3, "abc", "abc", PoolSize("", 2, spare_node="b"))
    assert sizes(seen, 0, 599, 600) == [3, 3, 2]
    assert autoscaling.step(BOUNDS, seen, Trend(), 0).first_to_go == "b"


@pytest.mark.parametrize(
    "seen",
    [
        Observation(3, "abcd", "abc", PoolSize("", 2, spare_node="b")),
        Observation(2, "ab", "ab", PoolSize("", 1, spare_node="b")),
        Observation(3, "abc", "abc", None),
        Observation(0, "", "", PoolSize("", 3)),
    ],
    ids=["in an update", "at the least", "with no planner", "turned off"],
)
def test_it_leaves_the_size_alone(seen):
    assert sizes(seen, 0, 1000) == [seen.replicas] * 2
