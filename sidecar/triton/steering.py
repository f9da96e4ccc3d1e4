"""Rewrites a staged model so that it keeps to the GPUs chosen for it. See `mesh.gpus`.

Files that were staged for other GPUs are rewritten in the same way.
"""

import os
from pathlib import Path

from mesh import gpus
from mesh.backends import Steering
from mesh.state import Part, Revision
from sidecar.triton import config

_LAUNCHER = "triton_mesh_launcher.py"
_LAUNCHER_CODE = """\
# Written by triton-mesh: shows this process the copy's GPUs, and no others, and runs the model.
import importlib
import os

visible = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
    visible.split(",")[gpu] if visible else str(gpu) for gpu in {chosen}
)
TritonPythonModel = importlib.import_module({module!r}, __package__).TritonPythonModel
"""
_RUNS = "triton_mesh_runs"  # A parameter: the file that the config named before the launcher.


def rewritten(
    folder: Path, part: Part, revision: Revision, chosen: tuple[int, ...]
) -> dict[Path, bytes]:
    """The files to replace or add, the config last."""
    asked = revision.recipe.gpus
    how = gpus.steering(part, revision.parts, asked)
    if how is None or how is Steering.NONE or not (chosen or asked == 0):
        return {}
    path = folder / config.FILE_NAME
    text = _read(path) if path.exists() else f'backend: "{part.backend}"'.encode()
    groups = gpus.as_steered(part, how, chosen, asked)
    if how is Steering.GROUPS:
        return {path: config.with_groups(text, groups)}
    if how is Steering.PARAMETER:
        ids = ";".join(",".join(map(str, group.gpus)) for group in groups)
        return {path: config.with_parameter(text, config.GPU_IDS, ids)}

    settings = config.parsed(text)
    name = settings.parameters[_RUNS].string_value or settings.default_model_filename or "model.py"
    module = "." + name.removesuffix(".py").replace("/", ".")
    code = _LAUNCHER_CODE.format(chosen=list(chosen), module=module).encode()
    launchers = {folder / str(version) / _LAUNCHER: code for version in part.version_numbers}
    text = config.with_model_file(config.with_parameter(text, _RUNS, name), _LAUNCHER)
    return {**launchers, path: text}


def _read(path: Path) -> bytes:
    """A model's code can write to its folder, and must not have the sidecar read a secret."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as file:
        return file.read()
