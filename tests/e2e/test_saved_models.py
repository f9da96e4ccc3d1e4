"""Models as their libraries save them, from a real bucket, against a plain MLServer."""

import json
import subprocess
from contextlib import ExitStack

import numpy as np
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import InferenceServerException

from tests.support import classical
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, free_port

BUCKET = "modelmesh-example-models"
# These are the samples in ModelMesh's quickstart, its example Predictor, and its pages on formats.
OBJECTS = """
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: example-sklearn-isvc
  annotations: {serving.kserve.io/deploymentMode: ModelMesh}
spec:
  predictor:
    model:
      modelFormat: {name: sklearn}
      storage: {key: localMinIO, path: sklearn/mnist-svm.joblib}
---
apiVersion: serving.kserve.io/v1alpha1
kind: Predictor
metadata: {name: example-sklearn-mnist-svm}
spec:
  modelType: {name: sklearn}
  path: sklearn/mnist-svm.joblib
  storage: {s3: {secretKey: localMinIO}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: xgboost-example
  annotations: {serving.kserve.io/deploymentMode: ModelMesh}
spec:
  predictor:
    model:
      modelFormat: {name: xgboost}
      storage:
        key: localMinIO
        path: xgboost/mushroom.json
        parameters: {bucket: modelmesh-example-models}
---
kind: InferenceService
metadata:
  name: lightgbm-example
  annotations: {serving.kserve.io/deploymentMode: ModelMesh}
spec:
  predictor:
    model:
      modelFormat: {name: lightgbm}
      storage:
        key: localMinIO
        path: lightgbm/mushroom.bst
        parameters: {bucket: modelmesh-example-models}
"""
TRAINING = """
import json, os, pickle, shutil, sys, joblib, lightgbm, mlflow.sklearn, xgboost
from pathlib import Path
from sklearn import datasets, pipeline, preprocessing, svm

def at(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)

X, y = datasets.load_digits(return_X_y=True)
X, y = X[:200], y[:200]
svc = svm.SVC(gamma=0.001).fit(X, y)
trees = xgboost.XGBClassifier(n_estimators=2, n_jobs=1).fit(X, y)
leaves = lightgbm.LGBMClassifier(n_estimators=2, n_jobs=1).fit(X, y).booster_
joblib.dump(svc, at("sklearn/mnist-svm.joblib"))
trees.save_model(at("xgboost/mushroom.json"))
leaves.save_model(at("lightgbm/mushroom.bst"))

os.chdir(at("zoo/any").parent)
joblib.dump(svc, "compressed.joblib", compress=3)
joblib.dump(svc, "bzipped.joblib.bz2")
at("pickled.pkl").write_bytes(pickle.dumps(svc))
joblib.dump(svc, at("versioned/2/svc.pickle"))
joblib.dump(trees, at("versioned/1/trees.pickle"))
trees.save_model("binary.ubj")
trees.save_model("named-bst.bst")
shutil.copy("binary.ubj", "misnamed.json")
leaves.save_model("text.txt")

at("with-module/model.py").write_text("def same(rows): return rows")
sys.path.insert(0, "with-module")
from model import same
piped = pipeline.make_pipeline(preprocessing.FunctionTransformer(same), svc)
joblib.dump(piped, "with-module/pipeline.joblib")
shutil.make_archive("../packed", "zip", "with-module")

options = {"pip_requirements": [], "serialization_format": "cloudpickle"}
signature = mlflow.models.infer_signature(X, y)
mlflow.sklearn.save_model(svc, "run/artifacts/model", signature=signature, **options)

trees.save_model(at("mounted/trees.json"))
settings = {"implementation": "mlserver_xgboost.XGBoostModel"}
settings["parameters"] = {"uri": "/mnt/models/trees.json"}
at("mounted/model-settings.json").write_text(json.dumps(settings))

joblib.dump(svc, at("folder/digits.joblib"))
at("folder/model.py").write_text("from mlserver_sklearn import SKLearnModel as Digits")
settings = {"name": "own-code", "implementation": "model.Digits"}
settings["parameters"] = {"uri": "digits.joblib"}
at("folder/model-settings.json").write_text(json.dumps(settings))
"""
# Each of a plain MLServer's models, with the mesh's models that must answer as it does.
ALIKE = {
    ("mlserver_sklearn.SKLearnModel", "sklearn/mnist-svm.joblib"): (
        *("example-sklearn-isvc", "example-sklearn-mnist-svm", "compressed", "bzipped"),
        *("pickled", "versioned", "with-module", "packed", "own-code"),
    ),
    ("mlserver_xgboost.XGBoostModel", "xgboost/mushroom.json"): (
        *("xgboost-example", "binary", "named-bst", "misnamed", "mounted"),
    ),
    ("mlserver_lightgbm.LightGBMModel", "lightgbm/mushroom.bst"): ("lightgbm-example", "text"),
    ("mlserver_mlflow.MLflowRuntime", "zoo/run/artifacts/model"): ("run",),
}


def outcome(connection, model, columns):
    rows = triton.InferInput("predict", [20, columns], "FP64")
    rows.set_data_from_numpy(np.random.default_rng(0).uniform(0, 16, (20, columns)))
    try:
        result = connection.infer(model, [rows], client_timeout=60)
    except InferenceServerException as error:
        return error.status()
    outputs = result.get_response().outputs
    return [(each.name, each.datatype, result.as_numpy(each.name).tolist()) for each in outputs]


def posted(url, body, option="--data"):
    command = ["curl", "--silent", "--fail", "--noproxy", "*", option, body, url]
    return json.loads(subprocess.check_output(command))["outputs"]


def prepare(folder):
    saved, models = (
        classical.train(folder / "saved", TRAINING, mlflow=True),
        folder / "plain-models",
    )
    for (implementation, path), (name, *_) in ALIKE.items():
        settings = {"implementation": implementation, "parameters": {"uri": str(saved / path)}}
        (models / name).mkdir(parents=True)
        (models / name / "model-settings.json").write_text(json.dumps(settings))
    with (
        classical.plain(folder, models, workers=0, mlflow=True) as plain,
        classical.started(folder / "own", workers=0, mlflow=True) as own,
    ):
        yield saved, plain, own


def test_modelmeshs_samples_and_every_other_way_of_saving_answer_as_in_mlserver(
    launch, s3, prepared, tmp_path
):
    (saved, plain, own), keys = prepared, tmp_path / "keys"
    keys.mkdir()
    (keys / "localMinIO").write_text(json.dumps(s3.storage_config(BUCKET)))

    with ExitStack() as stack:
        mesh, rest = launch(0, f"--storage-config={keys}", "--memory=8Gi"), f"{HOST}:{free_port()}"
        mesh.start_nodes(mesh.prepare(f"--rest-listen={rest}"), mesh.prepare_beside(own))
        s3.make_bucket(BUCKET)
        s3.upload(BUCKET, "", saved)

        packed = (
            f"---\n{{name: packed, source: 's3://{BUCKET}/packed.zip', storage_key: localMinIO}}"
        )
        applied = mesh.cli("apply", "-f", "-", "--warm", stdin=OBJECTS + packed)
        assert applied.returncode == 0, applied.stderr
        imported = mesh.cli("import", f"s3://{BUCKET}/zoo", "--storage-key=localMinIO", "--warm")
        assert imported.returncode == 0, imported.stderr

        direct = stack.enter_context(traffic.client(plain.address))
        entry = stack.enter_context(traffic.client(mesh.nodes[0].address))
        for names in ALIKE.values():
            answer, error = (outcome(direct, names[0], columns) for columns in (64, 3))
            assert (type(answer), type(error)) == (list, str)
            for name in names:
                assert (outcome(entry, name, 64), outcome(entry, name, 3)) == (answer, error), name

        # The quickstart's `curl -d` does not say that its body is JSON.
        blank = {"name": "predict", "shape": [1, 64], "datatype": "FP32", "data": [0.0] * 64}
        body, path = json.dumps({"inputs": [blank]}), "v2/models/example-sklearn-isvc/infer"
        outputs = posted(f"{rest}/{path}", body)
        assert outputs == posted(f"{HOST}:{plain.http_port}/{path}", body, "--json")

    exported = mesh.cli("export").stdout
    formats = {model["name"]: model.get("format") for model in yaml.safe_load_all(exported)}
    assert formats.keys() == {name for names in ALIKE.values() for name in names}
    assert (formats["lightgbm-example"], formats["text"]) == ("lightgbm", None)
    assert mesh.cli("apply", "-f", "-", stdin=exported).stdout.count("unchanged") == len(formats)
