"""Models from a real OCI registry and a real MLflow server, whose tag and alias then move."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import tritonclient.grpc as triton

from mesh.spec import Recipe, RetryPolicy
from tests.support import classical
from tests.support.registries import PASSWORD, USER, Mlflow, raw_layers
from triton_mesh.commands.local.process import wait_until

# Version N of each model answers N to everything.
TRAINING = """
import joblib, mlflow.sklearn, numpy
from sklearn.dummy import DummyClassifier

for version in (1, 2):
    model = DummyClassifier().fit([[0.0]], [version])
    joblib.dump(model, f"{version}.joblib")
    mlflow.sklearn.log_model(
        model, name="model", registered_model_name="iris", pip_requirements=["scikit-learn"],
        serialization_format="cloudpickle",
        signature=mlflow.models.infer_signature(numpy.zeros((1, 1)), numpy.array([version])),
    )
"""
OBJECTS = """
name: from-oci
source: {source}
storage_key: registry
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: from-mlflow
spec:
  predictor:
    model:
      modelFormat:
        name: mlflow
      storageUri: models:/iris@champion
"""


def keys_in(folder, **keys):
    folder.mkdir()
    for name, key in keys.items():
        (folder / name).write_text(json.dumps(key))
    return f"--storage-config={folder}"


def predict(connection, model, _number, timeout_s):
    tensor = triton.InferInput("x", [1, 1], "FP64").set_data_from_numpy(np.zeros((1, 1)))
    result = connection.infer(model, [tensor], client_timeout=timeout_s)
    return f"{model} {result.as_numpy(result.get_response().outputs[0].name).item()}"


def succeeds(mesh, *command):
    done = mesh.cli(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def prepare(folder):
    with (
        Mlflow(folder / "mlflow").running() as mlflow,
        classical.started(folder / "mlserver", mlflow=True) as server,
    ):
        mlflow.await_ready()
        login = {"URI": mlflow.url, "USERNAME": USER, "PASSWORD": PASSWORD}
        login = {f"MLFLOW_TRACKING_{name}": value for name, value in login.items()}
        yield mlflow, server, classical.train(folder / "saved", TRAINING, mlflow=True, **login)


def test_a_scikit_learn_model_is_served_from_each_and_reload_follows_a_move(
    prepared, launch, registry, tmp_path
):
    mlflow, server, saved = prepared
    keys = keys_in(tmp_path / "keys", registry=registry.key(), default_mlflow=mlflow.key())
    mesh = launch(0, keys, "--memory=1Gi", "--lease-ttl=30s")
    mesh.prepare_beside(server).start()

    def move_to(version):
        mlflow.ask("registered-models/alias", name="iris", alias="champion", version=version)
        files = {"iris.joblib": (saved / f"{version}.joblib").read_bytes()}
        digest = registry.push("iris:live", raw_layers(files))["digest"]
        return {"from-oci": f"digest {digest}", "from-mlflow": f"version {version}"}

    first = move_to("1")
    (file := tmp_path / "models.yaml").write_text(
        OBJECTS.format(source=registry.source("iris:live"))
    )
    assert "warning" not in succeeds(mesh, "apply", "--dry-run", "-f", str(file))
    succeeds(mesh, "apply", "--wait", "-f", str(file))
    second = move_to("2")
    for model in first:
        with mesh.traffic(model, ask=predict, callers=2) as traffic:
            traffic.await_more()
            assert set(traffic.answers) == {f"{model} 1"}, traffic.failures[:1]
            assert f"pinned to {first[model]}" in succeeds(mesh, "describe", model)
            succeeds(mesh, "reload", model, "--wait")
            mesh.await_copies(model, "ready")
            traffic.await_more()
        assert traffic.failures == [] and traffic.answers[f"{model} 2"] >= 10
        assert f"pinned to {second[model]}" in succeeds(mesh, "describe", model)

    checks = [check for check in mesh.admin("doctor") if "from-" in check.finding]
    assert [check.ok for check in checks] == [True, True]
    exported = succeeds(mesh, "export")
    assert "models:/iris@champion" in exported and registry.source("iris:live") in exported
    assert PASSWORD not in exported + mesh.logs()


def test_a_revision_keeps_its_digest_where_no_node_has_its_files(take, registry, tmp_path):
    keys = tmp_path / "keys"
    mesh = take(0, keys_in(keys, registry=registry.key()), "--disk-cache=0")
    old, model = mesh.add("--lease-ttl=3s"), mesh.controlled("by-digest")

    def push(label):
        folder = model.write(label)
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
        registry.push("pinned:live", raw_layers(files))

    push("v1")
    spec = model.spec(retry=RetryPolicy(attempts=100, backoff_s=0.1, max_backoff_s=0.3))
    mesh.deploy(replace(spec, recipe=Recipe(registry.source("pinned:live"), "registry")))
    push("v2")

    # The first tries on the new node fail, and each later one begins with an inspection.
    (keys / "registry").write_text(json.dumps(registry.key() | {"password": "expired"}))
    new = mesh.add()
    old.kill()
    assert "401" in mesh.await_state("by-digest", "retrying").reason
    (keys / "registry").write_text(json.dumps(registry.key()))
    mesh.await_state("by-digest", "ready")
    assert mesh.ask("by-digest").endswith("v1")
    script = hashlib.sha256((model.source() / "1" / "script.json").read_bytes()).hexdigest()
    [cached] = new.server.models.rglob(script)

    succeeds(mesh, "reload", "by-digest", "--wait")
    assert mesh.ask("by-digest").endswith("v2")
    mesh.await_copies("by-digest", "ready")
    wait_until(lambda: not cached.exists())
    succeeds(mesh, "rollback", "by-digest", "--wait")
    assert mesh.ask("by-digest").endswith("v1")
