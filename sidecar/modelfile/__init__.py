"""Reads model files into specs and owners, and writes those as model files."""

from sidecar.modelfile.mistakes import Mistake, ModelFileError
from sidecar.modelfile.reader import from_fields, read
from sidecar.modelfile.rules import check
from sidecar.modelfile.skipped import check_for_pruning
from sidecar.modelfile.writer import write

__all__ = [
    "Mistake",
    "ModelFileError",
    "check",
    "check_for_pruning",
    "from_fields",
    "read",
    "write",
]
