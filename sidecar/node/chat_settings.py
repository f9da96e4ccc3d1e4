"""Finds a revision's chat template, its tokenizer's habits and its context's size."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from mesh import backends
from mesh.state import Revision
from sidecar.node.chat_files import (
    PROCESSORS_TEMPLATE,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    ChatFiles,
)
from sidecar.node.tokenizer_files import Additions, Document, TokenizerFiles
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.storage.cache.blobs import Blobs
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.layouts import vllm

_PROCESSOR_CONFIG = "processor_config.json"
_OF_PROCESSORS = (_PROCESSOR_CONFIG, "preprocessor_config.json")
_ADDITIONAL = "additional_chat_templates/{}.jinja"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_LONGEST_CONTEXT = 2**26  # A tokenizer that has no limit gives its `model_max_length` as 1e30.
_NO = ("false", "f", "no", "n", "0")  # As TensorRT-LLM's preprocessing reads a parameter.


def read(revision: Revision, manifest: Manifest, blobs: Blobs) -> list[Any]:
    """`ChatSettings`, in the form that crosses the hop. The template is empty if there is none.
    Raises ValueError, naming the file at fault."""
    files = ChatFiles(revision, manifest, blobs)
    config = files.document(files.first(TOKENIZER_CONFIG))
    template = _template(revision, files, "default")
    tools_template = _template(revision, files, "tool_use")
    tokenizer = TokenizerFiles(
        config,
        files.document(files.first("special_tokens_map.json")),
        files.both_ends(files.first(TOKENIZER)),
    )
    added = Additions([], []) if _adds_nothing(files) else tokenizer.additions(template)
    first_tokens = (*added.start, added.doubtful_start)
    return ChatSettings(
        template,
        tokenizer.variables(),
        tokenizer.special_tokens(),
        *added,
        any(map(tokenizer.takes_spaces_after, filter(None, first_tokens))),
        *_context(revision, files, config),
        _response_template(revision, files, config),
        tools_template,
        _drops_special_tokens(revision, files),
        tokenizer.markers(template + tools_template),
    ).for_peer()


def _named(revision: Revision, files: ChatFiles, field: str) -> str:
    """Returns the path of the file that this field of the recipe names."""
    name = getattr(revision.recipe, field)
    if (path := posixpath.join(revision.parts[0].name, name)) not in files:
        raise ValueError(f"its {field}, {name}, is not among its files")
    return path


def _response_template(revision: Revision, files: ChatFiles, tokenizer_config: Document) -> str:
    """A named file is a template, or has one as a tokenizer's config does."""
    recipe, found = revision.recipe, tokenizer_config.get("response_template")
    if recipe.response_file:
        document = files.document(_named(revision, files, "response_template"))
        found = document.get("response_template", document)
    elif recipe.response_template or not found:
        return recipe.response_template
    return json.dumps(found if isinstance(found, dict) else {})


def _template(revision: Revision, files: ChatFiles, name: str) -> str:
    """Returns the template of this name, from the place that has the default one."""
    paths = (path for path in _template_paths(files) if path in files)
    if revision.recipe.chat_template:
        path = _named(revision, files, "chat_template")
    elif not (path := next((each for each in paths if _template_in(each, files, "default")), "")):
        return ""
    elif path in (f"{files.folder}/{each}" for each in (TEMPLATE, _ADDITIONAL.format("default"))):
        if (additional := f"{files.folder}/{_ADDITIONAL.format(name)}") in files:
            return files.text(additional)
    return _template_in(path, files, name)


def _template_paths(files: ChatFiles) -> Iterator[str]:
    """Where a template may be, in order. The first is a file that the model's author has put in
    Triton's folders to replace the tokenizer's. Then comes vLLM's order: the processor's template
    if the model has a processor, as a vision model does, and then the tokenizer's."""
    folder = files.folder
    for path in files.called(TEMPLATE):
        if _replaces_tokenizers(posixpath.dirname(path), folder):
            yield path
    if any(f"{folder}/{name}" in files for name in _OF_PROCESSORS):
        for name in (_PROCESSOR_CONFIG, PROCESSORS_TEMPLATE, TEMPLATE):
            yield f"{folder}/{name}"
    for name in (_ADDITIONAL.format("default"), TEMPLATE, TOKENIZER_CONFIG, PROCESSORS_TEMPLATE):
        yield f"{folder}/{name}"
    yield files.first(TEMPLATE)


def _replaces_tokenizers(folder: str, tokenizers_folder: str) -> bool:
    """Whether a template in this folder replaces the tokenizer's: the folder is above the
    tokenizer's, or is a version of the model that has the tokenizer."""
    model, _, version = folder.partition("/")
    is_version = model == tokenizers_folder and version.isdigit()
    return is_version or tokenizers_folder.startswith(f"{folder}/")


def _template_in(path: str, files: ChatFiles, name: str) -> str:
    found = (
        files.document(path).get("chat_template") if path.endswith(".json") else files.text(path)
    )
    if isinstance(found, list):  # Several, by name.
        several = (each for each in found if isinstance(each, dict))
        found = next((t.get("template") for t in several if t.get("name") == name), "")
    elif isinstance(found, dict):
        found = found.get(name)
    elif name != "default":
        return ""
    return found if isinstance(found, str) else ""


def _adds_nothing(files: ChatFiles) -> bool:
    """Whether one of its models has TensorRT-LLM's parameter `add_special_tokens` turned off."""
    return any(value.lower() in _NO for value in files.parameters("add_special_tokens"))


def _drops_special_tokens(revision: Revision, files: ChatFiles) -> bool:
    """TensorRT-LLM's postprocessing does, unless its parameter `skip_special_tokens` is off."""
    is_off = any(value.lower() in _NO for value in files.parameters("skip_special_tokens"))
    return not is_off and any(backends.engine_of(p) for p in revision.parts if p.backend != "vllm")


def _context(revision: Revision, files: ChatFiles, tokenizer_config: Document) -> tuple[int, bool]:
    """Returns the context's size in tokens, or 0, and whether the model is an engine."""
    configs = files.documents("config.json")
    of_engine = [each.get("max_model_len") for each in files.documents(vllm.FILE_NAME)]
    of_engine += (_within(each, "build_config").get("max_seq_len") for each in configs)
    if (size := _first_size(of_engine)) or any(map(backends.engine_of, revision.parts)):
        return size, True  # An engine may stretch the context that the weights' config gives.
    configs += [_within(each, "text_config") for each in configs]
    sizes = [each.get(key) for each in configs for key in _CONTEXT_KEYS]
    return _first_size([*sizes, tokenizer_config.get("model_max_length")]), False


def _within(document: Document, key: str) -> Document:
    return found if isinstance(found := document.get(key), dict) else {}


def _first_size(values: list[Any]) -> int:
    return next((v for v in values if type(v) is int and 0 < v <= _LONGEST_CONTEXT), 0)
