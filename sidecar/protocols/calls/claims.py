"""What an admin client says about itself and its call, in a header. Nothing proves any of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

HEADER = "triton-mesh-claims"
_LONGEST = 4096
_LONGEST_VALUE = 200


class Claims(NamedTuple):
    user: str = ""
    program: str = ""
    # These two count only if the call is refused before its message is read.
    model: str = ""
    is_dry_run: bool = False


def is_dry_run(request: Any) -> bool:
    """Whether the user has asked for a dry run, and not just the client on its way to a change."""
    return getattr(request, "dry_run", False) and not getattr(request, "precedes_change", False)


def written(user: str, program: str, request: Any) -> str:
    names = [spec.name for spec in getattr(request, "specs", ())[:2]]
    names += getattr(request, "models", ())[:2]
    model = names[0] if len(names) == 1 else getattr(request, "model", "")
    fields = {"user": user, "program": program, "model": model, "dry": "1" * is_dry_run(request)}
    given = {name: text for name, text in fields.items() if 0 < len(text) <= _LONGEST_VALUE}
    return urlencode(given, errors="replace")


def read(headers: Mapping[str, object]) -> Claims:
    header = str(headers.get(HEADER, ""))
    said = dict(parse_qsl(header)) if len(header) <= _LONGEST else {}
    return Claims(
        said.get("user", ""), said.get("program", ""), said.get("model", ""), "dry" in said
    )
