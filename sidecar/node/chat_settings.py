"""Finds a revision's chat template, and its tokenizer's special tokens, among its files.

They are read from the cache, and not from the copy's folder: a model can put links in that.
"""

import json
import posixpath
import re
from collections.abc import Callable
from typing import Any

from mesh import humanize
from mesh.state import Revision
from sidecar.calls.chat import ChatSettings
from sidecar.storage.blobs import Blobs
from sidecar.storage.manifest import Manifest

TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
_READ_BYTES = 4 * 2**20
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*')


def read(revision: Revision, manifest: Manifest, blobs: Blobs) -> ChatSettings:
    """Its template is empty if there is none. Raises ValueError, naming the file at fault."""
    main = revision.parts[0]
    unloaded = re.compile(rf"{re.escape(main.name)}/(\d+)/")

    def rank(path: str) -> tuple[bool, int, int, str]:
        version = int(match[1]) if (match := unloaded.match(path)) else 2**63
        return not path.startswith(f"{main.name}/"), -version, path.count("/"), path

    def text_of(path: str, whole: bool = True) -> str:
        entry = manifest.files[manifest.links.get(path, path)]
        if whole and entry.size_bytes > _READ_BYTES:
            raise ValueError(f"{path} is over {humanize.size(_READ_BYTES)}")
        with blobs.path(entry.sha256).open("rb") as file:
            return file.read(_READ_BYTES).decode(errors="replace")

    def is_loaded(path: str) -> bool:
        match = unloaded.match(path)
        return not (match and main.version_numbers) or int(match[1]) in main.version_numbers

    linked = (name for name, target in manifest.links.items() if target in manifest.files)
    paths = sorted(filter(is_loaded, (*manifest.files, *linked)), key=rank)
    first = {posixpath.basename(path): path for path in reversed(paths)}
    config = _object(first.get(TOKENIZER_CONFIG), text_of)
    named = revision.recipe.chat_template
    path = posixpath.join(main.name, named) if named else first.get(TEMPLATE)
    if named and path not in (*manifest.files, *manifest.links):
        raise ValueError(f"its chat_template, {named}, is not among its files")
    if path and not path.endswith(".json"):
        template = text_of(path)
    else:
        template = _template_in(_object(path, text_of) if path else config)

    tokens = _object(first.get("special_tokens_map.json"), text_of) | config
    variables = {k: _text(v) for k, v in tokens.items() if k.endswith("_token") and _text(v)}
    added = list(_values(tokens.get("added_tokens_decoder")))
    if tokenizer := first.get("tokenizer.json"):
        added += _added_tokens(text_of(tokenizer, whole=False))
    special = {_text(token) for token in added if isinstance(token, dict) and token.get("special")}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special.update(map(_text, _values(tokens.get(key))))
    special.update(variables.values())
    return ChatSettings(template, variables, sorted(special - {""}))


def _object(path: str | None, text_of: Callable[[str], str]) -> dict[str, Any]:
    try:
        found = json.loads(text_of(path)) if path else {}
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} is not a JSON object")
    return found


def _template_in(config: dict[str, Any]) -> str:
    found = config.get("chat_template")
    if isinstance(found, list):  # Several, by name.
        named = (each for each in found if isinstance(each, dict))
        found = next((each.get("template") for each in named if each.get("name") == "default"), "")
    return found if isinstance(found, str) else ""


def _added_tokens(start: str) -> list[object]:
    """They come before the vocabulary, which is too large to be worth parsing."""
    try:
        found = _ADDED_TOKENS.search(start)
        return _values(json.JSONDecoder().raw_decode(start, found.end())[0]) if found else []
    except (json.JSONDecodeError, RecursionError):
        return []


def _values(collection: object) -> list[object]:
    if isinstance(collection, dict):
        return list(collection.values())
    return collection if isinstance(collection, list) else []


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
