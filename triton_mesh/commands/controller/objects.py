"""What the controller keeps of an InferenceService or a Predictor."""

from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from mesh.sources import located
from mesh.spec import Manager, Spec
from sidecar.modelfile import kserve
from sidecar.modelfile.mistakes import dotted
from sidecar.modelfile.tree import Table, from_json

Json = dict[str, Any]

GROUP = "serving.kserve.io"
_MODE = f"{GROUP}/deploymentMode"


class ObjectKind(StrEnum):
    INFERENCE_SERVICE = "InferenceService"
    PREDICTOR = "Predictor"

    @property
    def version(self) -> str:
        return "v1alpha1" if self is ObjectKind.PREDICTOR else "v1beta1"


class Terms(NamedTuple):
    """What the controller adds to every object."""

    on_demand: bool = False  # It applies to an object that gives no minReplicas.
    owner: str = ""  # If empty, the owner is named as the namespace.


_USUAL = Terms()


@dataclass(frozen=True, slots=True)
class ModelObject:
    kind: ObjectKind
    namespace: str
    name: str
    uid: str
    resource_version: str
    generation: int
    created: str
    spec: Spec | None  # None if it has flaws.
    flaws: str
    status: Json

    @property
    def title(self) -> str:
        return title_of(self.kind, self.namespace, self.name)


def title_of(kind: ObjectKind, namespace: str, name: str) -> str:
    return f"{kind} {namespace}/{name}"


def read(kind: ObjectKind, resource: Json, terms: Terms = _USUAL) -> ModelObject | None:
    """Returns None for an InferenceService that KServe itself serves."""
    metadata = resource["metadata"]
    annotations = metadata.get("annotations") or {}
    if kind is ObjectKind.INFERENCE_SERVICE and annotations.get(_MODE) != "ModelMesh":
        return None
    names = kind, metadata["namespace"], metadata["name"]
    about = {
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "annotations": annotations,
    }
    table = from_json({"kind": kind, "metadata": about, "spec": resource.get("spec")})
    assert isinstance(table, Table)
    translation = kserve.Translation(table)
    copies = translation.fields.setdefault("copies", {})
    if terms.on_demand and isinstance(copies, dict):
        copies.setdefault("min", "0")
    spec, found = translation.interpreted(Path("/"))
    flaws = [f"{dotted(field)}: {message}" for field, message in found] or _local_paths(spec)
    manager = Manager(title_of(*names), annotations.get(kserve.RETRY, "")[:256])
    owner = terms.owner or metadata["namespace"]
    return ModelObject(
        *names,
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        generation=metadata.get("generation", 0),
        created=metadata["creationTimestamp"],
        spec=None if flaws else replace(spec, manager=manager, owner=owner),
        flaws="\n".join(flaws),
        status=resource.get("status") or {},
    )


def _local_paths(spec: Spec) -> list[str]:
    """Refuses paths, so that the right to write an object gives no access to the nodes' files."""
    recipe = spec.recipe
    return [
        f"{path[:200]} is a path on the nodes. Use a bucket, a URL or pvc://."
        for path in filter(None, (recipe.source, recipe.schema))
        if located(path, recipe.storage_key).scheme == "file"
    ]
