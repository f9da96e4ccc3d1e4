"""Translates ModelMesh's InferenceService or Predictor into the fields of a model file."""

import re
from pathlib import Path

from mesh.ownership import NAMESPACE_LABEL
from mesh.sources import azure_account
from mesh.spec import Spec
from sidecar.modelfile import owner
from sidecar.modelfile.mistakes import Field, Flaw, closest, shown, suggestion
from sidecar.modelfile.model import interpret
from sidecar.modelfile.rules import FORMATS
from sidecar.modelfile.schema import SECTIONS, Model
from sidecar.modelfile.tree import Table, Value

ANNOTATION = "triton-mesh/"  # The name of a model file's field follows this prefix.
RETRY = f"{ANNOTATION}retry"

_KINDS = ("InferenceService", "Predictor")
_PREDICTOR: Field = ("spec", "predictor")
_SECRET_KEY: Field = ("metadata", "annotations", "serving.kserve.io/secretKey")
_SCHEMA_PATH: Field = ("metadata", "annotations", "serving.kserve.io/schemaPath")
_FRAMEWORKS = (
    *("model", "triton", "onnx", "tensorflow", "pytorch", "sklearn", "xgboost", "lightgbm"),
    *("pmml", "paddle", "huggingface"),
)
_SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}
_AZURE_ACCOUNT = re.compile(r"\Ahttps://[a-z0-9]+\.blob\.core\.windows\.net/")
_STORAGE_FIELDS = ("key", "path", "parameters", "schemaPath")
_ANNOTATED = {
    *(Model.model_fields.keys() - SECTIONS.keys() - {"name", "source", "owner"}),
    *(f"{name}.{field}" for name, section in SECTIONS.items() for field in section.model_fields),
} - {f"admitted.{field}" for field in SECTIONS["admitted"].model_fields}
_LISTS = ("helpers", "node_labels", "labels")


def is_resource(table: Table) -> bool:
    return "apiVersion" in table or ("kind" in table and "source" not in table)


def is_list(table: Table) -> bool:
    return table.get("kind") in ("List", "InferenceServiceList", "PredictorList")


class Translation:
    """The `fields` of a model file that a resource stands for, and where in it each came from."""

    def __init__(self, resource: Table) -> None:
        self._resource = resource
        self.fields: dict[str, object] = {}
        self._origins: dict[Field, Field] = {}
        self._flaws: list[Flaw] = []  # They name the resource's own fields.
        self._translate()

    def origin(self, of: Field) -> Field:
        """Returns the field of the resource that a field of the model came from."""
        return self._origins.get(of) or self._origins.get(of[:1], of)

    def interpreted(self, folder: Path) -> tuple[Spec, list[Flaw]]:
        spec, found = interpret(self.fields, folder)
        # A field that the translation has left out has a flaw of its own already.
        more = [Flaw(self.origin(field), why) for field, why in found if field[0] in self.fields]
        return spec, self._flaws + more

    def _translate(self) -> None:
        kind = self._text(("kind",))
        if kind not in _KINDS:
            near = closest(kind, (*_KINDS, owner.KIND))
            what = f"{shown(kind)} is not a model" if kind else "is missing"
            way_out = (
                f"Did you mean {near}?" if near else "Apply only InferenceServices and Owners."
            )
            self._refuse(("kind",), f"{what}. {way_out}")
            return
        if not self._take("name", ("metadata", "name")):
            self._refuse(("metadata", "name"), "is missing. Add the name that clients call.")
        if kind == "Predictor":
            self._predictor()
        else:
            self._inference_service()
        self._annotations()
        if namespace := self._text(("metadata", "namespace")):
            labels = self.fields.setdefault("labels", [])
            assert isinstance(labels, list)
            labels.append(f"{NAMESPACE_LABEL}={namespace}")

    def _inference_service(self) -> None:
        for part in ("transformer", "explainer"):
            if self._at(("spec", part)):
                self._refuse(("spec", part), "the mesh runs only the predictor. Remove this part.")
        self._misspellings(_PREDICTOR, ("minReplicas", "maxReplicas", "canaryTrafficPercent"))
        self._model()
        self._replicas()
        self._canary()
        self._logger()

    def _annotations(self) -> None:
        """Reads the mesh's annotations, which add fields that KServe lacks and override its own."""
        for key in self._table(("metadata", "annotations")):
            if key == RETRY or not key.startswith(ANNOTATION):
                continue
            at, name = ("metadata", "annotations", key), key.removeprefix(ANNOTATION)
            if name not in _ANNOTATED:
                self._refuse(at, f"unknown field. {suggestion(name, sorted(_ANNOTATED))}")
                continue
            text, (top, _, inner) = self._text(at), name.partition(".")
            self._origins[tuple(name.split("."))] = at
            value: object = text
            if name in _LISTS:
                value = [each.strip() for each in text.split(",") if each.strip()]
            elif inner:
                section = self.fields.get(top)
                value = (section if isinstance(section, dict) else {}) | {inner: text}
            self.fields[top] = value

    def _predictor(self) -> None:
        """Reads a Predictor, whose paths stand beside `storage` or inside it."""
        spec, storage = ("spec",), ("spec", "storage")
        self._format((*spec, "modelType", "name"))
        s3, claim = (*storage, "s3"), (*storage, "persistentVolumeClaim")
        if self._at(claim):
            root = f"pvc://{self._text((*claim, 'name')) or self._text((*claim, 'claimName'))}/"
        elif self._at(s3):
            self._take("storage_key", (*s3, "secretKey"))
            root = f"s3://{bucket}/" if (bucket := self._text((*s3, "bucket"))) else ""
        else:
            self._take("storage_key", (*storage, "key"))
            root = self._bucket_url((*storage, "parameters"), "")
        if not root:
            self.fields.setdefault("storage_key", "default")
        for ours, theirs in (("source", "path"), ("schema_path", "schemaPath")):
            if self._take(ours, (*storage, theirs)) or self._take(ours, (*spec, theirs)):
                self.fields[ours] = root + str(self.fields[ours]).lstrip("/")
        if "source" not in self.fields:
            self._refuse((*spec, "path"), "is missing. Add where the model is in its storage.")

    def _model(self) -> None:
        given = [name for name in _FRAMEWORKS if self._at((*_PREDICTOR, name)) is not None]
        if len(given) > 1:
            self._refuse((*_PREDICTOR, given[1]), f"{given[0]} is given too. Keep one.")
        elif not given:
            self._refuse(
                _PREDICTOR,
                "names no model, and containers cannot be run. "
                "Add model.storageUri, or model.storage with a key and a path.",
            )
        else:
            self._format((*_PREDICTOR, given[0], "modelFormat", "name"), given[0])
            self._storage((*_PREDICTOR, given[0]))

    def _format(self, at: Field, default: str = "") -> None:
        """Any other name, such as `triton` or `huggingface`, leaves the choice to the files."""
        name = self._at(at) or default
        if isinstance(name, str) and name.lower() in FORMATS:
            self.fields["format"], self._origins["format",] = name, at

    def _storage(self, model: Field) -> None:
        uri_at, path_at = (*model, "storageUri"), (*model, "storage", "path")
        uri, path = self._text(uri_at), self._text(path_at)
        misspelt = self._misspellings(model, ("storage", "storageUri"))
        for key in self._table((*model, "storage")):
            if key not in _STORAGE_FIELDS:
                hint = suggestion(key, _STORAGE_FIELDS)
                self._refuse((*model, "storage", key), f"unknown field. {hint}")
        if not self._take("storage_key", (*model, "storage", "key")):
            self._take("storage_key", _SECRET_KEY)
        if "storage_key" in self.fields:
            uri = _AZURE_ACCOUNT.sub("az://", uri)  # The key names the account.
        bucket_url = self._bucket_url((*model, "storage", "parameters"), uri)

        self._origins["source",] = uri_at if uri else path_at
        if uri and path:
            self._refuse(path_at, "storageUri is given too. Keep one.")
        elif uri:
            self.fields["source"] = uri
        elif path:
            self.fields["source"] = bucket_url + path.lstrip("/")
            if not bucket_url:
                self.fields.setdefault("storage_key", "default")  # As ModelMesh does.
        elif not misspelt:
            self._refuse(model, "has no source. Add storageUri or storage.path.")
        at = (*model, "storage", "schemaPath")
        if self._take("schema_path", at) or self._take("schema_path", _SCHEMA_PATH):
            bucket = r"\w+://[^/]*/[^/]*/" if azure_account(uri) else r"\w+://[^/]*/"
            root = top[0] if (top := re.match(bucket, uri)) else bucket_url
            schema = str(self.fields["schema_path"])
            self.fields["schema_path"] = root + schema.lstrip("/") if root else schema
        if str(self.fields.get("source")).startswith("pvc://"):
            self.fields.pop("storage_key", None)

    def _bucket_url(self, parameters: Field, uri: str) -> str:
        """Returns the bucket that overrides the storage key's own, as the start of a URL."""
        store = self._text((*parameters, "type"))
        if store == "pvc" or (not store and self._text((*parameters, "name"))):
            return f"pvc://{self._text((*parameters, 'name'))}/"
        url = ""
        for key in self._table(parameters):
            at = (*parameters, key)
            if key in ("bucket", "container") and (bucket := self._text(at)):
                scheme = _SCHEMES.get(store, "s3" if key == "bucket" else "az")
                url = f"{scheme}://{bucket}/"
                if uri and uri.partition("://")[2].partition("/")[0] != bucket:
                    self._refuse(at, "storageUri names another bucket. Keep one.")
            elif key not in ("type", "bucket", "container"):
                self._refuse(
                    at, "only the bucket can be set here. Move this to the storage key's file."
                )
        return url

    def _replicas(self) -> None:
        copies = {}
        for ours, theirs in (("min", "minReplicas"), ("max", "maxReplicas")):
            self._origins["copies", ours] = (*_PREDICTOR, theirs)
            count = self._text((*_PREDICTOR, theirs))
            if count and (ours, count) != ("max", "0"):  # To KServe too, that is no limit.
                copies[ours] = count
        self.fields["copies"] = copies

    def _canary(self) -> None:
        at = self._origins["rollout", "canary"] = (*_PREDICTOR, "canaryTrafficPercent")
        percent = self._text(at)
        if percent == "0":
            self._refuse(at, "a revision cannot be held at 0%. Use 1, or triton-mesh rollback.")
        elif percent not in ("", "100"):
            self.fields["rollout"] = {"canary": percent}

    def _logger(self) -> None:
        """The mesh logs requests with their replies, which is more than another mode allows."""
        at = (*_PREDICTOR, "logger")
        if isinstance(self._at(at), Table) and self._at((*at, "mode")) in (None, "all"):
            self.fields["log_payloads"] = "100%"

    def _misspellings(self, at: Field, known: tuple[str, ...]) -> bool:
        """Refuses keys that resemble a `known` one. Other keys are ignored as pod settings."""
        near = {key: closest(key, known, 0.85) for key in self._table(at) if key not in known}
        for key, match in near.items():
            if match:
                self._refuse((*at, key), f"unknown field. Did you mean {match}?")
        return any(near.values())

    def _take(self, ours: str, theirs: Field) -> bool:
        if text := self._text(theirs):
            self.fields[ours] = text
            self._origins[ours,] = theirs
        return bool(text)

    def _at(self, at: Field) -> Value:
        value: Value = self._resource
        for key in at:
            value = value.get(str(key)) if isinstance(value, Table) else None
        return value

    def _text(self, at: Field) -> str:
        value = self._at(at)
        if value is not None and not isinstance(value, str):
            self._refuse(at, "takes a single value. Write it after the colon.")
        return value if isinstance(value, str) else ""

    def _table(self, at: Field) -> Table:
        value = self._at(at)
        if value is not None and not isinstance(value, Table):
            self._refuse(at, "takes fields. Indent them under it.")
        return value if isinstance(value, Table) else Table(0)

    def _refuse(self, at: Field, message: str) -> None:
        if all(flaw.field != at for flaw in self._flaws):
            self._flaws.append(Flaw(at, message))
