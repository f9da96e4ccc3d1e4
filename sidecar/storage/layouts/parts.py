"""Turns a survey's folders into a revision's parts, and finds the neighbours that each sees."""

from collections.abc import Sequence
from dataclasses import replace

from mesh.state import Part, Role
from sidecar.protocols import pbtxt
from sidecar.storage.errors import refusal
from sidecar.storage.files import digest_of
from sidecar.storage.layouts import config, model_settings, references, schema
from sidecar.storage.layouts.folder import Folder, described
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import reading


async def parts_of(model: str, folders: Sequence[Folder], store: Store) -> tuple[Part, ...]:
    models = [folder for folder in folders if not folder.plain]
    parts = await reading(lambda _: [described(folder, model) for folder in models])
    by_name = {folder.name or model: folder for folder in folders}
    if len(by_name) < len(folders):
        raise refusal(f"{model} has a helper of its own name. Rename one of them.")
    if len(folders) > 1:
        seen = await _seen(by_name, store)
        parts = [_seeing(part, seen[part.name], by_name) for part in parts]
    return tuple(parts)


async def with_schema(main: Folder, model: str, given: bytes, url: str, store: Store) -> Folder:
    try:
        if main.in_workers:
            own = main.settings or model_settings.Settings({})
            settings = own._replace(document=own.document | schema.as_settings(given))
            return main.with_file(model_settings.FILE_NAME, settings.encoded())
        file = main.tree.files.get(config.FILE_NAME)
        backend = described(main, model).backend
        text = schema.applied(
            await store.read(file) if file else b'backend: "%s"' % backend.encode(), given
        )
    except ValueError as error:
        raise refusal(f"{url}, {schema.cause_of(error)}. Correct the schema.") from None
    return replace(main.with_file(config.FILE_NAME, text), config=pbtxt.parsed(text))


async def _seen(folders: dict[str, Folder], store: Store) -> dict[str, set[str]]:
    """Gives each part only the neighbours that it names, so it is equal in every ensemble."""
    direct = {}
    for name, folder in folders.items():
        code = await references.in_code(folder, store)
        paths = references.in_config(folder)
        direct[name] = {
            other
            for other, theirs in folders.items()
            if other != name and _is_named(other, theirs, paths, code)
        }
    # A helper that nothing names must be reached by a path that is put together at run time.
    unnamed = {
        n for n, f in folders.items() if f.plain and not any(n in d for d in direct.values())
    }

    def seen_by(name: str) -> set[str]:
        return references.reachable(
            (*direct[name], *unnamed), lambda other: direct[other] if folders[other].plain else ()
        )

    return {name: seen_by(name) - {name} for name in folders}


def _is_named(name: str, folder: Folder, paths: list[str], code: references.References) -> bool:
    if any(path == name or path.startswith(f"{name}/") for path in paths):
        return True
    return name in code.words and (folder.plain or code.climbs)


def _seeing(part: Part, names: set[str], folders: dict[str, Folder]) -> Part:
    # Helpers that are models keep their names in Triton's folder, so they need no other place.
    only_helpers = all(folders[n].role is Role.HELPER and not folders[n].plain for n in names)
    if only_helpers or part.backend == "ensemble":
        return part
    sees = sorted(names)
    return replace(
        part,
        sees=tuple(sees),
        context=digest_of(f"{name}\0{folders[name].digest}" for name in sees),
        size_bytes=part.size_bytes
        + sum(folders[n].tree.size_bytes() for n in sees if folders[n].plain),
    )
