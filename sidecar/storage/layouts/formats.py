"""Applies a model file's `format` and `engine` to the model's own folder."""

import json
from dataclasses import replace
from typing import Any

from mesh import checkpoints, engine_arguments
from mesh.spec import BACKEND_OF_FORMAT, WORKER_FORMATS, Recipe
from sidecar.protocols import pbtxt
from sidecar.storage.errors import refusal
from sidecar.storage.files import Tree
from sidecar.storage.layouts import classical, config, loose, vllm
from sidecar.storage.layouts.checkpoints import found_in, is_among
from sidecar.storage.layouts.folder import Folder, bare_file_place, described
from sidecar.storage.layouts.schema import cause_of
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import reading

_BARE_FILES = {"onnx": "1/model.onnx", "tensorrt": "1/model.plan", "pytorch": "1/model.pt"}
# The formats that can change which files are served.
CHOOSING = ("vllm", *_BARE_FILES, *WORKER_FORMATS)
# This stands for a missing `format` when a revision is known to be Triton's. No model file has it.
ANY_OF_TRITONS = "triton"
_BY_FILES_ALONE = ("tensorrtllm", "fil", "dali")  # No file's name tells Triton to use these.


async def arranged(main: Folder, recipe: Recipe, store: Store) -> Folder:
    """Chooses the files to serve, and puts them in the layout that their server expects."""
    if recipe.format == ANY_OF_TRITONS:
        recipe = replace(recipe, format="")
    elif for_workers := await classical.arranged(main, recipe, store):
        return for_workers
    try:
        found = await found_in(main.tree, recipe, store)
    except ValueError as error:
        return replace(main, flaw=f"{main.url}/{error}.")
    if found:
        checkpoint = found.config, found.weights_bytes
        return replace(main, tree=found.tree, checkpoint=checkpoint, chosen_for="vllm")
    usual = await reading(lambda _: loose.arranged(main.tree))
    chosen = await reading(lambda _: _without_rivals(main.tree, recipe.format))
    if chosen and chosen.files != usual.files:
        return replace(main, tree=chosen, chosen_for=recipe.format)
    return replace(main, tree=usual)


async def completed(main: Folder, model: str, recipe: Recipe, store: Store) -> Folder:
    """Adds the files that the mesh writes. They are no part of the source's digest."""
    if main.flaw:
        raise refusal(main.flaw)
    if main.in_workers:
        return classical.completed(main, recipe)
    arguments = engine_arguments.decoded(recipe.engine)
    if main.checkpoint:
        return _for_vllm(main, *main.checkpoint, vllm.for_checkpoint(arguments, recipe.gpus))
    if arguments:
        _require_vllm(main, "engine")
        part = await reading(lambda _: described(main, model))
        return await _with_arguments(main, part.version_numbers, arguments, store)
    if recipe.format in BACKEND_OF_FORMAT and not _named_backend(main):
        await reading(lambda _: _require_format(main, model, recipe.format))
    return main


def _named_backend(main: Folder) -> str:
    return config.backend_of(main.config) if main.config is not None else ""


def _require_vllm(main: Folder, field: str) -> None:
    if _named_backend(main) != "vllm":
        raise refusal(
            f"{main.url} is not a model for vLLM. That needs config.json beside weights in "
            'safetensors or pytorch_model.bin, or a config.pbtxt with backend: "vllm". '
            f"Name such a folder, or remove {field}."
        )


def _require_format(main: Folder, model: str, name: str) -> None:
    """Refuses a folder whose files make Triton choose another backend, unless that is Python's."""
    wanted = BACKEND_OF_FORMAT[name]
    if wanted == "vllm":
        _require_vllm(main, "format")
    if wanted in _BY_FILES_ALONE:
        raise refusal(f'{main.url} needs a config.pbtxt with backend: "{wanted}". Add it.')
    is_checkpoint = not main.tree.versions() and is_among(main.tree.files)
    if is_checkpoint or described(main, model).backend not in (wanted, "python"):
        raise refusal(
            f"format is {name}, but {main.url} holds no model of that format that Triton "
            "would load. Correct the format, or remove it."
        )


async def _with_arguments(
    main: Folder, versions: tuple[int, ...], arguments: dict[str, Any], store: Store
) -> Folder:
    for version in versions:
        name = f"{version}/{vllm.FILE_NAME}"
        own = await store.read(file) if (file := main.tree.files.get(name)) else b"{}"
        try:
            text = json.dumps(engine_arguments.decoded(own.decode()) | arguments).encode()
            main = replace(main.with_file(name, text), engine=vllm.engine(text))
        except ValueError as error:
            raise refusal(f"{main.url}/{name}, {cause_of(error)}. Correct the file.") from None
    return main


def _for_vllm(
    main: Folder, settings: dict[str, Any], weights_bytes: int, arguments: dict[str, Any]
) -> Folder:
    text = json.dumps(arguments).encode()
    try:
        engine = vllm.engine(text)
    except ValueError as error:
        raise refusal(f"engine: {cause_of(error)}. Correct the model file.") from None
    engine = replace(engine, checkpoint=checkpoints.described(settings, arguments, weights_bytes))
    main = main.with_file(f"1/{vllm.FILE_NAME}", text).with_file(config.FILE_NAME, vllm.CONFIG)
    return replace(main, config=pbtxt.parsed(vllm.CONFIG), engine=engine)


def _without_rivals(tree: Tree, wanted: str) -> Tree | None:
    """Arranges loose files without the models of other formats, if that leaves the wanted one."""
    if (place := _BARE_FILES.get(wanted)) and not tree.versions():

        def is_rival(name: str) -> bool:
            is_other = bare_file_place(name) not in ("", place, "1/model.py")
            return is_other or name.endswith(("saved_model.pb", "model.xml"))

        found = loose.arranged(Tree({n: f for n, f in tree.files.items() if not is_rival(n)}))
        if place in found.files and "1/model.py" not in found.files:
            return found
    return None
