"""MLServer's model folder.

triton_mesh_launcher/            the package `launcher`. MLServer has this folder on its path.
<name>/model-settings.json       tells MLServer to load the launcher; it is gone after that call
.triton-mesh/models/<name>/      a copy's own files

For every load, MLServer reads each `model-settings.json` outside the hidden folders. With all the
copies in sight, its two hundredth load would take fifty times as long as its second.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mesh import packages
from mesh.state import Part
from sidecar.base.model_dir import COPY_OR_STEP, OWN_FOLDER
from sidecar.runtimes.names import TREES
from sidecar.runtimes.staging import Staging
from sidecar.storage.cache.revisions import replace_file
from sidecar.storage.threads import Stop

MODELS = f"{OWN_FOLDER}/models"
LAUNCHER = "triton_mesh_launcher"
IMPLEMENTATIONS = {
    "sklearn": "mlserver_sklearn.SKLearnModel",
    "xgboost": "mlserver_xgboost.XGBoostModel",
    "lightgbm": "mlserver_lightgbm.LightGBMModel",
    "mlflow": "mlserver_mlflow.MLflowRuntime",
}
_SETTINGS = "model-settings.json"


class MLServerStaging(Staging):
    def run(self, stop: Stop) -> None:
        self.blobs.lay_out(self.manifest, self.part.name, self.tree, stop)
        self.lay_out_packages(stop)


class _Parameters(BaseModel):
    version: str | None = None


class _ServersShare(BaseModel):
    """The settings that MLServer's main process acts on. The rest are the model's alone."""

    max_batch_size: int = 0
    max_batch_time: float = 0.0
    parameters: _Parameters | None = None


def install_launcher(root: Path, scratch: Path) -> None:
    (root / LAUNCHER).mkdir(exist_ok=True)
    for file in Path(__file__).with_name("launcher").glob("*.py"):
        replace_file(root / LAUNCHER / file.name, file.read_bytes(), scratch)


def hide_leftovers(root: Path) -> None:
    """Removes the settings that a sidecar has left in sight as it was killed."""
    for folder in root.iterdir():
        if COPY_OR_STEP.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def settings_for(
    root: Path, name: str, model: str, part: Part, workers: Sequence[int]
) -> dict[str, Any]:
    """Blocks, and returns the settings that launch a staged copy. It may raise `ValueError`."""
    folder = root / MODELS / name
    own = folder / _SETTINGS
    share = _ServersShare.model_validate(json.loads(own.read_bytes()) if own.exists() else {})
    installed = f"{TREES}/{name}/{packages.folder_of(part.name)}" if packages.has_own(part) else ""
    has_code = part.backend not in IMPLEMENTATIONS or any(folder.rglob("*.py"))
    order = {
        "model": model,
        "folder": f"{MODELS}/{name}",
        "implementation": IMPLEMENTATIONS.get(part.backend, ""),
        "has_code": has_code or bool(installed),
        "packages": installed,
        "workers": workers,
    }
    parameters = (share.parameters or _Parameters()).model_dump() | {"extra": order}
    return share.model_dump() | {"implementation": f"{LAUNCHER}.Model", "parameters": parameters}


@contextmanager
def in_sight(root: Path, scratch: Path, name: str, settings: Mapping[str, Any]) -> Iterator[None]:
    (root / name).mkdir(exist_ok=True)
    try:
        replace_file(
            root / name / _SETTINGS, json.dumps({**settings, "name": name}).encode(), scratch
        )
        yield
    finally:
        shutil.rmtree(root / name, ignore_errors=True)
