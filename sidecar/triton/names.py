"""What Triton calls the parts of a copy, and how to say it in the client's words."""

import re

from mesh.state import Part, Revision, Role, copy_name

OWN_FOLDER = ".triton-mesh"
TREES = f"{OWN_FOLDER}/trees"

_INSIDE_TRITON = re.compile(r"(?<![\w.-])([\w.-]+?)__[0-9a-f]{8}(?:(__)|(?![0-9a-z]))")
_CALLEE = re.compile(r"Failed for execute the inference request\. Model '([\w.-]+)' is not ready")


def triton_name(model: str, revision: Revision, part: Part) -> str:
    """Unless it is shared, or that name is taken: see `sidecar.triton.sharing`."""
    match part.role:
        case Role.MAIN:
            return copy_name(model, revision.id)
        case Role.STEP:
            return f"{copy_name(model, revision.id)}__{part.name}"
        case Role.HELPER:
            return part.name


def for_client(text: str, model: str, revision: str) -> str:
    """A shared part has the name of whichever copy had it first, so any such name is put right."""
    text = re.sub(
        f"{re.escape(copy_name(model, revision))}(__)?", lambda m: "" if m[1] else model, text
    )
    text = _INSIDE_TRITON.sub(lambda match: "" if match[2] else match[1], text)
    if callee := _CALLEE.search(text):
        return f"{text}\nTo call {callee[1]} from Python, list it under {model}'s helpers."
    return text
