"""What Triton calls the parts of a copy, and how to say it in the client's words."""

import re

from mesh.state import Part, Revision, Role, copy_name


def triton_name(model: str, revision: Revision, part: Part) -> str:
    match part.role:
        case Role.MAIN:
            return copy_name(model, revision.id)
        case Role.STEP:
            return f"{copy_name(model, revision.id)}__{part.name}"
        case Role.HELPER:
            return part.name


def for_client(text: str, model: str, revision: str) -> str:
    name = re.escape(copy_name(model, revision))
    return re.sub(f"{name}(__)?", lambda match: "" if match[1] else model, text)
