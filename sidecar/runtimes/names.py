"""Names a copy's parts for the server, and translates those names back in text for clients."""

import posixpath
import re
from collections.abc import Mapping

from mesh.state import Part, Revision, Role, copy_name
from sidecar.base.model_dir import OWN_FOLDER

TREES = f"{OWN_FOLDER}/trees"
LAUNCHED = "triton_mesh_"  # A model's own file gets this prefix when a launcher replaces it.
# A staged config keeps the model's own EXECUTION_ENV_PATH under this name, for clients to see.
ENVIRONMENT_AS_WRITTEN = "triton_mesh_environment"

_INSIDE_TRITON = re.compile(r"(?<![\w.-])([\w.-]+?)__[0-9a-f]{8}(?:(__)|(?![0-9a-z]))")
_STAGED_PATH = re.compile(
    rf"(?<![\w./-])(?:/[\w.@+-]+){{0,32}}?/"
    rf"(?:{re.escape(TREES)}/(?P<tree>[\w.-]+)/(?P<top>[\w.-]+)/"
    r"|(?P<name>[\w.-]+__[0-9a-f]{8}[\w.-]*)/(?!\.\.))"
)
_LAUNCHED_FILE = re.compile(rf"/{LAUNCHED}(?![\w.-]*/)")
_CALLEE = re.compile(r"Failed for execute the inference request\. Model '([\w.-]+)' is not ready")


def usual_name(model: str, revision: Revision, part: Part) -> str:
    """Returns a part's usual name. `sharing` picks another if it is shared or the name is taken."""
    match part.role:
        case Role.MAIN:
            return copy_name(model, revision.id)
        case Role.STEP:
            return f"{copy_name(model, revision.id)}__{part.name}"
        case Role.HELPER:
            return part.name


def source_folders(names: Mapping[str, str], revision: Revision) -> dict[str, str]:
    """Returns each part's folder at the source, by the name that the server knows the part by."""
    source, main = revision.recipe.source.rstrip("/"), revision.parts[0].name
    beside = posixpath.dirname(source)
    return {name: source if part == main else f"{beside}/{part}" for part, name in names.items()}


def with_true_paths(text: str, folders: Mapping[str, str]) -> str:
    """Replaces paths into the server's model folder with those that `source_folders` gives."""

    def true_path(match: re.Match[str]) -> str:
        if (folder := folders.get(match["tree"] or match["name"])) is None:
            return match[0]
        if match["top"] and not match["tree"].startswith(f"{match['top']}__"):
            return f"{posixpath.dirname(folder)}/{match['top']}/"
        return f"{folder}/"

    return _LAUNCHED_FILE.sub("/", _STAGED_PATH.sub(true_path, text))


def without_revisions(text: str) -> str:
    return _INSIDE_TRITON.sub(lambda match: "" if match[2] else match[1], text)


def for_client(text: str, model: str, revision: str, names: Mapping[str, str]) -> str:
    """Gives a copy's parts their own names in a message. `names` has the server's name for each,
    the main one first. A shared part has the name of another model, which may be private."""
    own = copy_name(model, revision)
    usual = {
        name: f"{own}__{part}" if place else own
        for place, (part, name) in enumerate(names.items())
        if name != part
    }
    for name in sorted(usual, key=len, reverse=True):
        if usual[name] != name:
            text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?!__)", usual[name], text)
    text = re.sub(f"{re.escape(own)}(__)?", lambda m: "" if m[1] else model, text)
    text = without_revisions(text)
    if callee := _CALLEE.search(text):
        return f"{text}\nTo call {callee[1]} from Python, list it under {model}'s helpers."
    return text
