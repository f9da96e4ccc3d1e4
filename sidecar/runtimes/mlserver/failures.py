"""Says what MLServer's errors mean."""

import re
from collections.abc import Mapping
from typing import Any

from mesh import humanize
from mesh.state import Fault, Problem
from mesh.traffic.diagnosis import Suspicion
from sidecar.runtimes.mlserver.workers import Facts

_CAUSE_LENGTH = 600
_NOT_SERVING = re.compile(r"Model \S+ (with version \S* )?(not found|is not ready yet)")
_UNCAUGHT_NOT_FOUND = re.compile(r"Unexpected <class 'mlserver.errors.ModelNotFound'>: (.*)", re.S)
# The second is its error while it has no worker at all, which over HTTP becomes the third.
_WORKER_DIED = re.compile(
    r"Worker process stopped unexpectedly|raised StopIteration|^Internal Server Error$"
)
_OF_A_NOTEBOOK = re.compile(
    r"attribute '(\w+)' on <module '__(mp_)?main__'|module '__(mp_)?main__'"
)
_DISTRIBUTIONS = {
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
    "PIL": "pillow",
    "cv2": "opencv-python",
}
_OF_OLD_PICKLES = re.compile(r"(Attribute|Import|ModuleNotFound|Type|Value)Error")
_OF_BROKEN_FILES = re.compile(
    r"(Import|ModuleNotFound|Syntax|Indentation|Validation|Unpickling|EOF|XGBoost|LightGBM)Error"
)


def suspicion_of(text: str) -> Suspicion | None:
    if _WORKER_DIED.search(text):
        return Suspicion.WORKER_DIED
    return Suspicion.NOT_SERVING if _NOT_SERVING.search(text) else None


def not_found_in(text: str) -> str:
    """Returns the error that ModelReady lets escape for an unknown model or version, or ""."""
    return found[1] if (found := _UNCAUGHT_NOT_FOUND.fullmatch(text)) else ""


def of_load(failure: Mapping[str, Any], backend: str, facts: Facts, to_install: str) -> Problem:
    """`failure` is a worker's account of the exception. See `launcher.copies`. `to_install` is
    the way out for a missing package, if the model has a `requirements.txt`."""
    kind, text = failure["kind"], failure["text"].split("Stack trace:")[0]
    cause = humanize.shortened(f"{kind}: {' '.join(text.split())}", _CAUSE_LENGTH)
    way_out = _way_out(failure, backend, facts, to_install)
    cause = f"{cause.rstrip('.')}. {way_out}" if way_out else cause
    return Problem(Fault.ERROR, cause, lasting=bool(way_out or _OF_BROKEN_FILES.fullmatch(kind)))


def _way_out(failure: Mapping[str, Any], backend: str, facts: Facts, to_install: str) -> str:
    again = "Save it again with the node's version, or give the node the version that saved it."
    if package := failure["missing_package"]:
        usual = "Install it there, or put the module in the model's folder."
        if backend == "mlflow":
            usual += " An MLflow model's requirements.txt is never installed."
        name = _DISTRIBUTIONS.get(package, package)
        return f"This node's MLServer lacks the package {name}. {to_install or usual}"
    if _OF_A_NOTEBOOK.search(failure["text"]):
        return (
            "The pickle names code of the notebook or script that saved it. Move that code to a "
            "module, save the model again, and put the module in its folder."
        )
    if not _OF_OLD_PICKLES.fullmatch(failure["kind"]):
        return ""
    if failure.get("mismatch"):
        return f"{failure['mismatch']} {again}"
    if backend == "sklearn":
        here = f"scikit-learn {facts.packages['scikit-learn']} on Python {facts.python}"
        return f"It may be a pickle from another version: this node has {here}. {again}"
    return ""
