"""Replaces a Python model's file with a launcher that sets up its packages, GPUs and paths."""

import os
from collections.abc import Sequence
from pathlib import Path

from sidecar.runtimes.names import LAUNCHED

_OWN_PACKAGES = Path(__file__).with_name("own_packages.py")
_USE_PACKAGES = "\nuse_packages((Path(__file__).resolve().parent / {path!r}).resolve())\n"
_CODE = """\
# Written by triton-mesh. The model's own code is in {file!r}.
import functools
import importlib.util
import os
import sys

import triton_python_backend_utils

if chosen := {chosen}:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
        visible.split(",")[gpu] if visible else str(gpu) for gpu in chosen
    )

# Triton reaches the folder by a link. Paths that lead out of it must start from where it really is.
here = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [os.path.realpath(path) if os.path.isabs(path) else path for path in sys.path]
if __package__:
    sys.modules[__package__].__path__ = [here]
if hasattr(triton_python_backend_utils, "get_model_dir"):
    triton_python_backend_utils.get_model_dir = lambda: here

spec = importlib.util.spec_from_file_location(__name__, os.path.join(here, {file!r}))
module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
if initialize := getattr(getattr(module, "TritonPythonModel", None), "initialize", None):

    @functools.wraps(initialize)
    def from_the_real_folder(self, args, initialize=initialize, real=os.path.realpath):
        return initialize(self, {{**args, "model_repository": real(args["model_repository"])}})

    module.TritonPythonModel.initialize = from_the_real_folder
"""


def install(model_files: Sequence[Path], gpus: tuple[int, ...], packages: Path | None) -> None:
    """Installs a launcher in each version. With `gpus`, the process sees only those."""
    codes = {file: file.read_bytes() for file in model_files if file.is_file()}
    for file, code in codes.items():  # One version's file may be a link to another's.
        own = file.with_name(LAUNCHED + file.name)
        if not own.exists():  # One version's folder may be a link to another's.
            own.write_bytes(code)
            file.unlink()
            first = ""
            if packages:  # They must be in place before Triton's own module imports numpy.
                path = os.path.relpath(packages.resolve(), file.parent.resolve())
                first = _OWN_PACKAGES.read_text() + _USE_PACKAGES.format(path=path)
            file.write_text(first + _CODE.format(file=own.name, chosen=list(gpus)))
