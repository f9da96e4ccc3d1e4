"""Tells the files of scikit-learn, XGBoost and LightGBM apart, by their names and first bytes.

Nothing here unpickles a file, as that would run its code.
"""

import lzma
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from sidecar.storage import impostors
from sidecar.storage.files import START_BYTES


class Kind(NamedTuple):
    format: str  # It is empty for a file that is known not to load.
    place: str  # The name that the file is served under. XGBoost chooses its parser by it.
    words: str  # They follow "<file> is".


_PICKLE = Kind("sklearn", "model.joblib", "a pickle")
_JSON = Kind("xgboost", "model.json", "an XGBoost model")
_UBJSON, _BINARY = _JSON._replace(place="model.ubj"), _JSON._replace(place="model.bst")
_TEXT = Kind("lightgbm", "model.bst", "a LightGBM model")
DATA = Kind("", "", "a pickled dict, list or array, and no estimator. Save the estimator alone.")
DUMP = Kind("", "", "a description of a model, which cannot be loaded. Use save_model.")
_TORCH = Kind("", "", "PyTorch's weights without code. Export the model to TorchScript or ONNX.")
_CRLF = Kind(
    "",
    "",
    "a LightGBM model with Windows line endings, which make LightGBM crash. Convert them with "
    "dos2unix, and mark the file as binary in .gitattributes.",
)
_MARKED = Kind("", "", "a model with a byte order mark, which cannot be loaded. Remove the mark.")

_BY_FORMAT = {kind.format: kind for kind in (_PICKLE, _BINARY, _TEXT)}
FORMATS = tuple(_BY_FORMAT)
# The names that each format's loader looks for in a folder, in its order.
USUAL_NAMES = {
    "sklearn": ("model.joblib", "model.pickle", "model.pkl"),
    "xgboost": ("model.bst", "model.json", "model.ubj"),
    "lightgbm": ("model.bst",),
}
_PICKLES = tuple(
    suffix + packing
    for suffix in (".joblib", ".pkl", ".pickle")
    for packing in ("", ".z", ".gz", ".bz2", ".xz", ".lzma", ".lz4")
)
OWN_SUFFIXES = (*_PICKLES, ".ubj", ".bst")
SUFFIXES = (*OWN_SUFFIXES, ".json", ".txt")  # Most files with the last two are no models.

_PROTOCOL = rb"\x80[\x02-\x05](?:\x95.{8})?+"
_BY_START = {
    _PROTOCOL + rb"\x8a\x0a": _TORCH,
    _PROTOCOL + rb"(?:[]}(]|(?:c|\x8c.)(?:numpy|pandas|joblib\.numpy_pickle)\b)": DATA,
    _PROTOCOL + rb"[c\x8c]|ccopy_reg\n": _PICKLE,
    rb'\{\s*"learner"\s*:\s*\{\s*"generic_param"|\[\s*\{\s*"nodeid"|booster\[0\]:': DUMP,
    rb'\{\s*"name"\s*:\s*"tree"\s*,\s*"version"': DUMP,
    rb'\{\s*(?:"version"\s*:\s*\[[\d\s,]*\]\s*,\s*)?"learner"\s*:\s*\{': _JSON,
    rb"\{(?:L\0{7}|[iU])\x07learner": _UBJSON,
    rb"binf": _BINARY,
    rb"tree\n(?:version|num_class)=": _TEXT,
    rb"tree\r\n(?:version|num_class)=": _CRLF,
    rb'\xef\xbb\xbf(?:tree\s+version=|\{\s*"learner")': _MARKED,
}
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar", re.S)
_LZ4 = b"\x04\x22\x4d\x18"
_LZMA_MEMORY_BYTES = 128 * 2**20


def kind_of(name: str, start: bytes, assumed: str = "") -> Kind | None:
    """Goes by the content, then by the name, and then by the format that is `assumed`."""
    if shown := _shown_by(start):
        return shown
    if (inner := _shown_by(_expanded(start))) in (_PICKLE, DATA):
        return inner
    if what_else(start):
        return None
    if name.lower().endswith(_PICKLES):
        return _PICKLE
    if name.lower().endswith(".ubj"):
        return _UBJSON
    # XGBoost's oldest format has no mark.
    return _BY_FORMAT.get(assumed, _BINARY if name.lower().endswith(".bst") else None)


def stem_of(name: str) -> str:
    """Returns a file's name without its suffixes, as in "iris" for iris.joblib.gz."""
    return next((name[: -len(end)] for end in SUFFIXES if name.lower().endswith(end)), name)


def what_else(start: bytes) -> str:
    """Says what a file is that only has a model's name, as in "is empty", or returns ""."""
    if _ARCHIVE.match(start) or _ARCHIVE.match(_expanded(start)):
        return (
            "is an archive. If it holds the model's folder, give it an archive's suffix. "
            "If skops wrote it, save the estimator with joblib.dump."
        )
    return "" if start.startswith(_LZ4) else impostors.no_archive(start)


def _shown_by(start: bytes) -> Kind | None:
    return next((kind for mark, kind in _BY_START.items() if re.match(mark, start, re.S)), None)


def _expanded(start: bytes) -> bytes:
    """Returns the start of what joblib has compressed. bzip2 and LZ4 show none so early."""
    with suppress(zlib.error):
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, START_BYTES)
    with suppress(lzma.LZMAError):
        return lzma.LZMADecompressor(memlimit=_LZMA_MEMORY_BYTES).decompress(start, START_BYTES)
    return b""
