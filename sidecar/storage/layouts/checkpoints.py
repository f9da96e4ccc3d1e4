"""Recognises a Hugging Face checkpoint, and picks from its listing the files that vLLM needs.

A repository often holds the same weights several times, for other frameworks, with a trainer's
state and earlier checkpoints beside them. Only `config.json` and the weights' index are read.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from mesh import engine_arguments, humanize
from mesh.spec import Recipe
from sidecar.storage.files import BLOCK_BYTES, UNPACKED, Tree
from sidecar.storage.impostors import is_weights
from sidecar.storage.layouts import config, loose
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import reading

CONFIG = "config.json"
_MISTRALS = "consolidated*.safetensors"
# The sets of weights, the best first, each with its index.
_SETS = {
    "model.safetensors": "",
    "*.safetensors": "model.safetensors.index.json",
    "pytorch_model.bin": "",
    "pytorch_model-*.bin": "pytorch_model.bin.index.json",
    _MISTRALS: "consolidated.safetensors.index.json",
}
_NOT_THE_MODELS = ("adapter_model", "consolidated", "optimizer")
_OF_MISTRALS_FORMAT = re.compile(r"params\.json|tekken\.json|tokenizer\.model\.v.*")
_OF_TRAINING = re.compile(r"(optimizer|scheduler|scaler|rng_state|trainer_state)[\w-]*\.\w+")
_NEVER_READ = (".index.json", ".onnx_data", ".ot", ".tflite", ".md", ".png", ".jpg", ".pdf")
# Further templates, and the modules of sentence-transformers, such as 1_Pooling.
_READ_FOLDER = re.compile(r"additional_chat_templates/|\d+_\w+/")
_LARGEST_OTHER_BYTES = 64 * BLOCK_BYTES  # A tokenizer or an index is smaller.
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Found(NamedTuple):
    tree: Tree
    config: dict[str, Any]
    weights_bytes: int


def is_among(names: Iterable[str]) -> bool:
    """Whether a folder with these files may be a checkpoint."""
    names = list(names)
    return CONFIG in names and any(_matching(names, pattern) for pattern in _SETS)


async def found_in(tree: Tree, recipe: Recipe, store: Store) -> Found | None:
    """Returns None if the tree is to be served in another way. Raises `ValueError` for a checkpoint
    that cannot work, with words that follow the folder's address."""
    is_asked = recipe.format == "vllm" or bool(recipe.engine)
    if (recipe.format and not is_asked) or not await reading(lambda _: _may_be(tree, is_asked)):
        return None
    other = set() if is_asked else await reading(lambda _: _other_models(tree))
    try:
        settings = await _document(tree, CONFIG, store)
    except ValueError:
        if other:
            return None
        raise
    if not (is_asked or settings.keys() & {"model_type", "architectures"}):
        return None
    if other and not ("1/model.onnx" in other and _generates_text(settings)):
        return None
    arguments = engine_arguments.decoded(recipe.engine)
    weights = await _weights(tree, store, arguments.get("load_format") == "mistral")
    named = [recipe.chat_template, recipe.response_file, *_texts(arguments)]
    runs_code = arguments.get("trust_remote_code") is True
    kept = await reading(lambda _: _kept(tree, weights, named, runs_code))
    size_bytes = sum(tree.files[name].size_bytes for name in weights if is_weights(name))
    return Found(kept, settings, size_bytes)


def _may_be(tree: Tree, is_asked: bool) -> bool:
    if config.FILE_NAME in tree.files or not is_among(tree.files):
        return False
    configs = (name for name in tree.files if posixpath.basename(name) == config.FILE_NAME)
    return is_asked or not (tree.versions() or any(configs))


def _other_models(tree: Tree) -> set[str]:
    """Returns the files of the model that another backend would find in the tree, if any."""
    files = tree.files.items()
    rest = Tree({n: f for n, f in files if not _OF_TRAINING.fullmatch(posixpath.basename(n))})
    arranged = loose.arranged(rest)
    return set(arranged.files) if arranged.versions() else set()


def _generates_text(settings: dict[str, Any]) -> bool:
    names = _texts(settings.get("architectures"))
    return any(name.endswith(_GENERATES) for name in names) and not settings.get(
        "is_encoder_decoder"
    )


async def _weights(tree: Tree, store: Store, wants_mistrals: bool) -> list[str]:
    """Returns one set of weights, with its index."""
    sets = [_MISTRALS, *_SETS] if wants_mistrals else _SETS
    pattern, names = next((p, found) for p in sets if (found := _matching(tree.files, p)))
    if (index := tree.files.get(name := _SETS[pattern])) is None:
        return names
    if index.tag == UNPACKED and index.size_bytes > BLOCK_BYTES:
        return [*names, name]  # During an inspection, an archive's larger files have no content.
    shards = sorted(set(_texts((await _document(tree, name, store)).get("weight_map"))))
    if absent := [shard for shard in shards if shard not in tree.files]:
        raise ValueError(f"{name} lists {absent[0]}, which is not there. Upload it")
    return [*(shards or names), name]


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    found = (name for name in names if "/" not in name and fnmatchcase(name, pattern))
    return [name for name in found if pattern == _MISTRALS or not name.startswith(_NOT_THE_MODELS)]


def _kept(tree: Tree, weights: list[str], named: list[str], runs_code: bool) -> Tree:
    paths = {posixpath.normpath(path) for path in named if "/" in path} | set(named[:2])
    folders = tuple(f"{path}/" for path in paths)
    # vLLM reads everything in Mistral's format if it sees one of these files.
    is_mistrals = fnmatchcase(weights[0], _MISTRALS) or "tokenizer.json" not in tree.files

    def is_needed(name: str) -> bool:
        if name.endswith(".py"):
            return runs_code
        if name in weights or name in paths or name.startswith(folders):
            return True
        if _READ_FOLDER.match(name):
            return name.endswith((".json", ".jinja", ".safetensors"))
        if "/" in name or is_weights(name) or name.endswith(_NEVER_READ) or name == "model.json":
            return False
        if _OF_MISTRALS_FORMAT.fullmatch(name):
            return fnmatchcase(weights[0], _MISTRALS) if name == "params.json" else is_mistrals
        is_small = tree.files[name].size_bytes <= _LARGEST_OTHER_BYTES
        return is_small and not _OF_TRAINING.fullmatch(name)

    return Tree({name: file for name, file in tree.files.items() if is_needed(name)})


async def _document(tree: Tree, name: str, store: Store) -> dict[str, Any]:
    if (file := tree.files[name]).size_bytes > _LARGEST_OTHER_BYTES:
        raise ValueError(f"{name} is over {humanize.size(_LARGEST_OTHER_BYTES)}. Correct the file")
    content = await store.read(file)
    try:  # As `transformers` does, this takes NaN and refuses a byte order mark.
        found = await reading(lambda _: json.loads(content.decode()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON in UTF-8: {error}. Correct the file") from None
    if not isinstance(found, dict):
        raise ValueError(f"{name} is not a JSON object. Correct the file")
    return found


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
