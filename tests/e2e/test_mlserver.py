"""Real MLServers beside a Triton: what the mesh does for every model, it does there too."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from mesh.spec import Recipe, RetryPolicy, RolloutLimits, Spec
from tests.support import classical
from tests.support.classical import WorkerModel
from tests.support.harness import MIB, samples
from tests.support.package_index import PackageIndex
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import wait_until

ONE, FOUR = ("workers=one",), ("workers=four",)
ONCE = RetryPolicy(attempts=1)
TRAINING = """
import pickle, sys, types, cloudpickle, joblib, numpy
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
import sklearn
X, y = load_iris(return_X_y=True)
model = LogisticRegression(max_iter=500).fit(X, y)
joblib.dump(model, "iris.joblib")

def doubled(rows):
    return rows * 2
joblib.dump(make_pipeline(FunctionTransformer(doubled), model), "notebook.joblib")

class Versioned:
    def predict(self, rows):
        return numpy.array([VERSION])
for VERSION in (1, 2):
    open(f"version-{VERSION}.pkl", "wb").write(cloudpickle.dumps(Versioned()))

sys.modules["catboost"] = types.ModuleType("catboost")
sys.modules["catboost"].Model = type("Model", (), {"__module__": "catboost"})
joblib.dump(sys.modules["catboost"].Model(), "foreign.joblib")

# As another version would have saved it: with a module that has gone, and without an attribute.
version = sklearn.__version__.encode()
def aged(estimator):
    return pickle.dumps(estimator, protocol=2).replace(version, b"0" + version[1:])
open("old.pkl", "wb").write(aged(model).replace(b"._logistic", b".logistic"))
del model.intercept_
open("older.pkl", "wb").write(aged(model))
"""


def prepare(folder):
    with classical.started(folder / "one") as one, classical.started(folder / "four", 4) as four:
        yield SimpleNamespace(files=classical.train(folder / "files", TRAINING), one=one, four=four)


@pytest.fixture(scope="module")
def files(prepared):
    return prepared.files


@pytest.fixture(scope="module")
def index():
    with PackageIndex().running() as index:
        yield index


@pytest.fixture(scope="module")
def mesh(prepared, launch_shared, index):
    """Its first node has Triton, and all callers enter there."""
    mesh = launch_shared(1, "--memory=1Gi", "--hung-after=1s", "--lease-ttl=30s")
    mesh.one = mesh.prepare_beside(prepared.one, f"--label={ONE[0]}")
    mesh.four = mesh.prepare_beside(prepared.four, f"--label={FOUR[0]}")
    mesh.one.flags.append(f"--package-index={index.url}")
    mesh.start_nodes(mesh.one, mesh.four)
    return mesh


@pytest.fixture(autouse=True)
def _models_deleted(mesh):
    yield
    for name in mesh.admin("specs"):
        mesh.admin("delete", name)
    wait_until(lambda: not any(node.copies or not node.triton_up for node in mesh.node_reports()))


def saved(files, name, file, **fields):
    return Spec(name, Recipe(str(files / file)), **fields)


def predicted(connection, model):
    rows = triton.InferInput("rows", [2, 4], "FP64")
    rows.set_data_from_numpy(np.array([[5.1, 3.5, 1.4, 0.2], [6.9, 3.1, 5.4, 2.1]]))
    result = connection.infer(model, [rows], client_timeout=60)
    assert result.get_response().model_name == model
    return result.as_numpy("predict").ravel().tolist()


def classify(connection, model, *_):
    assert predicted(connection, model) == [0, 2]
    return model


def classified(mesh, model):
    with traffic.client(mesh.nodes[0].address) as connection:
        return classify(connection, model)


def test_each_model_goes_to_a_server_that_has_its_format(mesh, files):
    mesh.deploy(saved(files, "iris", "iris.joblib", min_copies=2), mesh.controlled("echo").spec())
    mesh.await_copies("iris", "ready", "ready")
    assert set(mesh.holders("iris")) == {mesh.one, mesh.four}
    assert mesh.holders("echo") == [mesh.nodes[0]]
    assert classified(mesh, "iris") and mesh.ask("echo", via=mesh.one)

    report = mesh.node_report(mesh.one)
    assert (report.server, report.unmeasured, report.withheld_bytes) == ("MLServer", False, 0)
    assert report.formats == ("lightgbm", "model-settings", "sklearn", "xgboost")
    assert 0 < report.reserved_bytes < 3 * MIB
    with mesh.one.admin() as admin:
        checks = {check.name: check for check in admin.doctor()}
    assert [check for check in checks.values() if not check.ok] == []
    assert "scikit-learn" in checks["backends"].finding
    assert checks["MLServer"].finding == "1.7.1 with 1 worker"
    counted = (samples(node, "model_infer_request_success_total") for node in mesh.nodes)
    assert sum(s.value for each in counted for s in each if s.labels["model"] == "iris") == 1


def test_with_four_workers_a_model_must_fit_five_times(mesh, tmp_path):
    model = WorkerModel(tmp_path, "large")
    mesh.apply(model.spec(memory_bytes=220 * MIB, node_labels=FOUR))
    reason = mesh.await_state("large", "blocked").reason
    assert "needs 5 instances × 220 MiB = 1.1 GiB of memory" in reason and "has 1.0 GiB" in reason
    assert "MLServer's parallel workers" in reason
    assert not model.has_entered("load")

    mesh.deploy(model.spec(memory_bytes=200 * MIB, node_labels=FOUR))
    assert mesh.node_report(mesh.four).reserved_bytes == 1000 * MIB


def test_a_failed_load_names_the_library_or_the_version(mesh, files):
    names = {"foreign": "foreign.joblib", "notebook": "notebook.joblib", "old": "old.pkl"}
    mesh.apply(*(saved(files, name, file, retry=ONCE) for name, file in names.items()))
    causes = {name: mesh.await_state(name, "failed").reason for name in names}
    assert "MLServer lacks the package catboost" in causes["foreign"]
    assert "the notebook or script that saved it" in causes["notebook"]
    assert "saved with scikit-learn 0.9.1, and this node has 1.9.1" in causes["old"]
    assert "Traceback" in mesh.cli("logs", "foreign").stdout

    mesh.deploy(saved(files, "older", "older.pkl"))
    with pytest.raises(InferenceServerException, match=r"intercept_.*with scikit-learn 0\.9"):
        classified(mesh, "older")


def test_models_in_one_process_keep_their_packages_apart(mesh, index, tmp_path):
    code = "import importlib.metadata, numpy\nWHO = importlib.metadata.version('shade')"
    for version in ("1.0", "2.0"):
        index.add("shade", version, {"shade/__init__.py": code}, needs=["numpy"])
    asked = {"light": "shade<2", "dark": "shade", "bare": "", "picky": "shade\nscikit-learn<1"}
    for name, requirements in asked.items():
        model = WorkerModel(tmp_path, name)
        for module in ("greeting.py", "late/words.py"):
            (model.source / module).write_text("from shade import WHO")
        (model.source / "requirements.txt").write_text(requirements)
        mesh.apply(model.spec(node_labels=ONE, retry=ONCE))
        mesh.await_state(name, "ready" if name in ("light", "dark") else "failed")
    assert (mesh.ask("light"), mesh.ask("dark")) == ("1.0", "2.0")
    assert "lacks the package shade" in mesh.status("bare").reason
    assert "one process, which has scikit-learn 1.9.1" in mesh.status("picky").reason


def test_revisions_with_modules_of_one_name_each_keep_their_own(mesh, tmp_path):
    old, new = WorkerModel(tmp_path, "twin", "old"), WorkerModel(tmp_path, "twin", "new")
    mesh.deploy(old.spec(node_labels=ONE))
    with mesh.traffic("twin", mesh.nodes[0]) as calls:
        mesh.apply(new.spec(node_labels=ONE, canary_percent=50))
        wait_until(lambda: min(calls.answers["old"], calls.answers["new"]) > 10 or calls.failures)
        mesh.apply(new.spec(node_labels=ONE))
        mesh.await_copies("twin", "ready")
        calls.await_more()
    assert (calls.failures, set(calls.answers)) == ([], {"old", "new"})
    assert mesh.ask("twin") == "new"
    assert "new has loaded as twin" in mesh.cli("logs", "twin").stdout


def test_two_versions_of_a_notebooks_class_each_keep_their_methods(mesh, files):
    mesh.deploy(saved(files, "first", "version-1.pkl", node_labels=ONE))
    mesh.deploy(saved(files, "second", "version-2.pkl", node_labels=ONE))
    with traffic.client(mesh.nodes[0].address) as connection:
        answers = [predicted(connection, model) for model in ("first", "second")]
    assert answers == [[1], [2]]


@pytest.mark.parametrize("canary_percent", [50, 0], ids=["as a canary", "after its takeover"])
def test_a_revision_that_fails_is_rolled_back(mesh, tmp_path, canary_percent):
    name = f"judged-{canary_percent}"
    good, bad = WorkerModel(tmp_path, name, "good"), WorkerModel(tmp_path, name, "bad")
    (bad.source / "late" / "words.py").write_text("raise KeyError('a bug')")
    mesh.deploy(good.spec())
    limits = RolloutLimits(error_percent=10, min_requests=5)
    with mesh.traffic(name, mesh.nodes[0]):
        mesh.apply(bad.spec(canary_percent=canary_percent, limits=limits))
        mesh.await_status(name, lambda report: report.failure and report.failure.rolled_back)
    mesh.await_copies(name, "ready")
    assert mesh.ask(name) == "good"


def test_a_slow_load_or_a_hung_request_holds_up_no_other_model(mesh, files, tmp_path):
    slow = WorkerModel(tmp_path, "slow")
    mesh.deploy(saved(files, "iris", "iris.joblib", node_labels=ONE))
    with slow.told("load"):
        mesh.apply(slow.spec(node_labels=ONE))
        wait_until(lambda: slow.has_entered("load"))
        assert classified(mesh, "iris")
        mesh.deploy(saved(files, "cold", "iris.joblib", node_labels=ONE, min_copies=0))
        assert classified(mesh, "cold")
        mesh.deploy(WorkerModel(tmp_path, "quick").spec(node_labels=ONE))
        assert mesh.ask("quick") == "quick"
    mesh.await_state("slow", "ready")
    assert mesh.ask("slow")

    with slow.told("predict"):
        for _ in range(5):
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                mesh.ask("slow", timeout_s=0.3)
            assert classified(mesh, "iris")
        mesh.await_status("slow", lambda report: any(c.state == "hung" for c in report.copies))


def test_idle_models_make_room_for_one_that_is_called(mesh, files):
    specs = [saved(files, name, "iris.joblib", node_labels=ONE, min_copies=0) for name in "abc"]
    mesh.deploy(*(replace(spec, memory_bytes=250 * MIB) for spec in specs))
    assert [classified(mesh, name) for name in "abca"] == list("abca")
    mesh.await_state("b", "idle")
    folders = mesh.one.server.models / ".triton-mesh" / "models"
    wait_until(lambda: sorted(folder.name[0] for folder in folders.iterdir()) == ["a", "c"])


def test_a_restarted_sidecar_adopts_what_is_loaded(mesh, tmp_path):
    model = WorkerModel(tmp_path, "kept")
    mesh.deploy(model.spec(node_labels=FOUR))
    (model.controls / "entered-load").unlink()
    mesh.four.sidecar.kill()
    mesh.four.start_sidecar()
    mesh.four.await_ready()
    assert mesh.ask("kept") and not model.has_entered("load")
    assert mesh.node_report(mesh.four).withheld_bytes == 0


@pytest.mark.parametrize("node", ["one", "four"])
def test_a_killed_worker_fails_no_request(mesh, files, node):
    holder = getattr(mesh, node)
    mesh.deploy(saved(files, "iris", "iris.joblib", node_labels=(f"workers={node}",)))
    reserved_bytes, victim = (
        mesh.node_report(holder).reserved_bytes,
        classical.workers_of(holder)[0],
    )
    with mesh.traffic("iris", mesh.nodes[0], ask=classify, callers=2) as calls:
        calls.await_more()
        victim.kill()
        wait_until(lambda: not victim.is_running())
        calls.await_more(20)
    assert calls.failures == []
    report = mesh.node_report(holder)
    assert report.triton_up and report.reserved_bytes < reserved_bytes + 20 * MIB


def test_a_load_that_kills_its_worker_is_blamed_and_not_repeated_by_the_next(mesh, files, tmp_path):
    killer = WorkerModel(tmp_path, "killer")
    with killer.told("crash-in-load"):
        mesh.apply(killer.spec(node_labels=ONE, retry=ONCE))
        assert "MLServer died during the load" in mesh.await_state("killer", "failed").reason
        mesh.deploy(saved(files, "iris", "iris.joblib", node_labels=ONE))
        assert classified(mesh, "iris")


def test_a_killed_server_and_then_a_drain_fail_no_request(mesh, files):
    mesh.deploy(saved(files, "iris", "iris.joblib", node_labels=ONE))
    mesh.deploy(saved(files, "iris", "iris.joblib"))
    assert mesh.holders("iris") == [mesh.one]
    with mesh.traffic("iris", mesh.nodes[0], ask=classify, callers=2) as calls:
        calls.await_more()
        mesh.one.server.kill()
        wait_until(lambda: not mesh.node_report(mesh.one).triton_up)
        assert "MLServer is down" in mesh.cli("nodes").stdout
        calls.await_more()
        mesh.one.server.start()
        mesh.one.await_ready()

        assert mesh.holders("iris") == [mesh.four]
        assert mesh.four.stop() == 0
        calls.await_more()
    assert calls.failures == []
    assert mesh.holders("iris") == [mesh.one]
