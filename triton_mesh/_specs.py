"""Between specs and the forms in which programs give and get them.

The model files' parser is imported when it is first needed: it takes longer than most calls.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from mesh.spec import Recipe, Spec
from sidecar.pb import admin_pb2 as pb
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import Repository

Model: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]  # Its fields, or a model file.


def specs_of(given: Model | Iterable[Model]) -> list[Spec]:
    from sidecar import modelfile

    models = [given] if isinstance(given, Mapping | str | os.PathLike) else list(given)
    paths = [os.fspath(model) for model in models if not isinstance(model, Mapping)]
    try:
        in_files = modelfile.read(paths) if paths else []
        return in_files + modelfile.from_fields(m for m in models if isinstance(m, Mapping))
    except modelfile.ModelFileError as error:
        raise MeshError(ErrorCode.INVALID, f"{error}\nNothing was applied.") from None


def fields_of(spec: Spec) -> dict[str, Any]:
    from sidecar.modelfile import writer

    return writer.fields_of(spec)


def repository_of(
    found: pb.ListRepositoryResponse, known: Mapping[str, Spec], storage_key: str, on_demand: bool
) -> Repository:
    notes = [f"{name} is left out: {why}" for name, why in sorted(found.left_out.items())]
    models = []
    for name, source in sorted(found.sources.items()):
        spec = known.get(name) or Spec(name, Recipe(source), min_copies=int(not on_demand))
        named = found.helpers[name].names
        if added := [helper for helper in named if helper not in spec.recipe.helpers]:
            notes.append(f"{name} needs {', '.join(added)}, going by its code")
        helpers = (*spec.recipe.helpers, *added)
        recipe = replace(spec.recipe, source=source, storage_key=storage_key, helpers=helpers)
        models.append(fields_of(replace(spec, recipe=recipe)))
    return Repository(tuple(models), tuple(notes))
