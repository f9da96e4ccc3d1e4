"""Reads and checks a model file's `engine`. `mesh.engine_arguments` lists the usual arguments."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mesh import engine_arguments
from mesh.engine_arguments import KINDS, MAX_CHARACTERS, TEXT
from mesh.spec import Recipe
from sidecar.modelfile.mistakes import Flaw, closest, shown

_EXAMPLE = "takes vLLM's arguments. Write it like {max_model_len: 8192}."
_TOO_LONG = f"has over {MAX_CHARACTERS} characters. Keep the arguments that differ from vLLM's."
REFUSED = {
    "model": "the weights come from source. Remove it.",
    "hf_token": "a model file is no place for a secret. Use a storage key, or HF_TOKEN.",
}
_ALWAYS_TEXT = ("revision", "code_revision", "tokenizer_revision", "served_model_name")


def read(value: object) -> str:
    """Takes a mapping, or JSON as an annotation holds it, and returns a recipe's `engine`."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value[: MAX_CHARACTERS + 1])
    if not isinstance(value, dict):
        raise ValueError(_EXAMPLE)
    count = itertools.count()

    def typed(each: Any, depth: int = 0) -> Any:
        if next(count) > MAX_CHARACTERS or depth > 64:  # Aliases can repeat a value without end.
            raise ValueError(_TOO_LONG)
        if isinstance(each, dict):
            return {key: typed(inner, depth + 1) for key, inner in each.items()}
        if isinstance(each, list):
            return [typed(inner, depth + 1) for inner in each]
        return _scalar(each) if isinstance(each, str) else each

    def argument(key: str, given: Any) -> Any:
        is_text = key in _ALWAYS_TEXT or KINDS.get(key) is TEXT
        return given if is_text and isinstance(given, str) else typed(given)

    return engine_arguments.encoded({k: argument(k, v) for k, v in value.items() if v is not None})


def flaws(recipe: Recipe) -> Iterator[Flaw]:
    if len(recipe.engine) > MAX_CHARACTERS:
        yield Flaw(("engine",), _TOO_LONG)
        return
    try:
        arguments = engine_arguments.decoded(recipe.engine)
    except (ValueError, RecursionError):
        yield Flaw(("engine",), _EXAMPLE)
        return
    if arguments and recipe.format not in ("", "vllm"):
        yield Flaw(("engine",), f"only vLLM takes it, and format is {recipe.format}. Remove one.")
    for key, value in arguments.items():
        if why := _flaw(key, value):
            yield Flaw(("engine", key), why)


def _flaw(key: str, value: object) -> str:
    if key in REFUSED:
        return REFUSED[key]
    if kind := KINDS.get(key):
        written = value if isinstance(value, str) else json.dumps(value)
        return "" if kind.takes(value) else f"{shown(written)} is not {kind.described}. Correct it."
    plain = key.strip("- ").replace("-", "_").lower()
    if meant := closest(plain, KINDS, 0.88) or (plain != key and plain.isidentifier() and plain):
        return f"vLLM has no such argument. Did you mean {meant}?"
    return "" if key.isidentifier() else "is no argument's name. Write it like max_model_len: 8192."


def _scalar(text: str) -> Any:
    """Gives a value the type that it is written as, since the model file's reader keeps none."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number(text)):
                return number(text)
    return text
