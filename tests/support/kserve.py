"""ModelMesh's objects."""

GROUP = "serving.kserve.io"


def inference_service(name, source, least=None, storage_key="", annotations=()):
    notes = {f"{GROUP}/deploymentMode": "ModelMesh", **dict(annotations)}
    notes |= {f"{GROUP}/secretKey": storage_key} if storage_key else {}
    predictor = {"model": {"modelFormat": {"name": "triton"}, "storageUri": source}}
    return {
        "apiVersion": f"{GROUP}/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": name, "annotations": notes},
        "spec": {"predictor": predictor | ({} if least is None else {"minReplicas": least})},
    }


def predictor(name, claim, path):
    storage = {"persistentVolumeClaim": {"name": claim}}
    return {
        "apiVersion": f"{GROUP}/v1alpha1",
        "kind": "Predictor",
        "metadata": {"name": name},
        "spec": {"modelType": {"name": "triton"}, "path": path, "storage": storage},
    }
