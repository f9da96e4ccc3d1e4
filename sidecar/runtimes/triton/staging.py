"""Makes one part's folder out of the cache, and fits it to its name, its GPUs and its place."""

import os
import posixpath
from contextlib import suppress
from functools import partial
from pathlib import Path

from mesh import packages
from mesh.backends import Steering
from mesh.state import Role
from sidecar.protocols import pbtxt
from sidecar.runtimes.names import ENVIRONMENT_AS_WRITTEN, TREES
from sidecar.runtimes.staging import Staging
from sidecar.runtimes.triton import engine_files, launcher, steering
from sidecar.storage.layouts import config, vllm
from sidecar.storage.layouts.references import MODEL_DIRECTORY
from sidecar.storage.threads import Stop

# TensorRT-LLM does not expand $$TRITON_MODEL_DIRECTORY in these parameters.
_LITERAL_PATHS = ("gpt_model_path", "encoder_model_path", "tokenizer_dir", "multimodal_model_path")
_MARKS_OF_AN_ENGINE = ("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model")


class TritonStaging(Staging):
    def run(self, stop: Stop) -> None:
        part, folder = self.part, self.tree / self.part.name
        for top in (part.name, *part.sees):
            if not packages.is_installed(top):
                self.blobs.lay_out(self.manifest, top, self.tree, stop)
        self._rewrite(folder / config.FILE_NAME, stop)
        for other in folder.glob("configs/*.pbtxt"):
            with suppress(pbtxt.ConfigError):  # Triton may never read it.
                self._rewrite(other, stop)
        for number in part.version_numbers:
            version, follow = folder / str(number), partial(self._followed, f"{part.name}/{number}")
            if part.backend == "vllm":
                engine_files.for_vllm(version, follow, partial(self.hold.fit, part))
            elif part.engine:
                engine_files.for_tensorrt_llm(version, follow)
        # A step whose files change can no longer be shared, and an ensemble's load reloads it.
        # A file of this name keeps Python from changing them by caching its bytecode.
        versions = tuple(f"{part.name}/{version}/" for version in part.version_numbers)
        for parent, _, names in list(os.walk(self.tree)):
            inside = f"{os.path.relpath(parent, self.tree)}/"
            if inside.startswith(versions) or not inside.startswith(f"{part.name}/"):
                if any(name.endswith(".py") for name in names):
                    Path(parent, "__pycache__").touch()
        self.lay_out_packages(stop)

    def _final(self, name: str) -> Path:
        """Returns where a path of the manifest will be once the folder is in place."""
        top, _, rest = name.partition("/")
        return self.destination / rest if top == self.part.name else self.destination.parent / name

    def _rewrite(self, path: Path, stop: Stop) -> None:
        hold, part = self.hold, self.part
        before = path.read_bytes() if path.exists() else b""
        steps = {p.name: hold.names[p.name] for p in hold.revision.parts if p.role is Role.STEP}
        text = pbtxt.renamed(before, hold.names[part.name], steps)
        text = steering.steered(text, part, hold.revision, hold.gpus)
        settings = pbtxt.parsed(text)
        for key, parameter in settings.parameters.items():
            if key == config.ENVIRONMENT:
                if other := self._environment(parameter.string_value, stop):
                    text = pbtxt.with_parameter(text, key, other)
                    text = pbtxt.with_parameter(
                        text, ENVIRONMENT_AS_WRITTEN, parameter.string_value
                    )
            elif key in _LITERAL_PATHS and (found := self._staged_path(parameter.string_value)):
                text = pbtxt.with_parameter(text, key, found)
        if settings.backend == "vllm" and vllm.HEALTH_CHECK not in settings.parameters:
            text = pbtxt.with_parameter(text, vllm.HEALTH_CHECK, "true")
        if text != before:
            path.unlink(missing_ok=True)
            path.write_bytes(text)

        by_environment = steering.way(part, hold.revision, hold.gpus) is Steering.ENVIRONMENT
        if part.backend == "python" and (by_environment or part.sees):
            name = settings.default_model_filename or "model.py"
            files = [self.tree / part.name / str(number) / name for number in part.version_numbers]
            inside = [file for file in files if file.resolve().is_relative_to(self.tree.resolve())]
            own = self.tree / packages.folder_of(part.name) if packages.has_own(part) else None
            launcher.install(inside, hold.gpus if by_environment else (), own)

    def _in_tree(self, value: str) -> str:
        """Returns the manifest's name for a path that starts from the model's folder, or ""."""
        if not value.startswith(MODEL_DIRECTORY):
            return ""
        return posixpath.normpath(f"{self.part.name}/{value.removeprefix(MODEL_DIRECTORY)}")

    def _environment(self, value: str, stop: Stop) -> str:
        """Returns the path to give Triton for an environment, or "" if the written one works.

        Triton unpacks an archive once for each real path, and keeps every one until it exits. It
        is therefore sent to the cached file, and not to the copy's own, which the model may change.
        That file is checked first, since Triton would keep what it has unpacked from a bad one.
        """
        name, manifest = self._in_tree(value), self.manifest
        entry = manifest.files.get(manifest.links.get(name, name))
        if entry and (self.tree / name).is_file():
            if not self.blobs.is_sound(entry.sha256, entry.size_bytes, stop):
                raise OSError(f"{name} is damaged in this node's cache")
            return f"{MODEL_DIRECTORY}/../{self.blobs.path(entry.sha256).relative_to(self.root)}"
        # Triton does not follow links on its way to a folder that lies beside the model's.
        if any(name == top or name.startswith(f"{top}/") for top in self.part.sees):
            return f"{MODEL_DIRECTORY}/../{TREES}/{self.hold.names[self.part.name]}/{name}"
        return ""

    def _followed(self, version: str, value: str) -> str:
        """Returns the staged form of a path in an engine's settings, or "" if it leads elsewhere.

        A relative path starts from the `version`'s folder, or else from the model's. An absolute
        one must lie under the source, or run through a folder that is named as the model's is.
        """
        part, source = (
            self.part,
            self.hold.revision.recipe.source.removeprefix("file://").rstrip("/"),
        )
        if name := self._in_tree(value):
            names = [name]
        elif not value.startswith("/"):
            names = [f"{version}/{value}", f"{part.name}/{value}"] if value else []
        else:
            tops = {top: top for top in (part.name, *part.sees)}
            words, names = posixpath.normpath(value).split("/"), []
            if part.role is Role.MAIN:
                tops[posixpath.basename(source)] = part.name
                if f"{value}/".startswith(f"{source}/"):
                    names.append(part.name + value.removeprefix(source))
            for at, word in enumerate(words[:-1]):
                names += ["/".join((tops[word], *words[at + 1 :]))] if word in tops else []
        for name in map(posixpath.normpath, names):
            is_own = name.partition("/")[0] in (part.name, *part.sees)
            if is_own and os.path.exists(self.tree / name):  # noqa: PTH110, as it never raises
                return str(self._final(name))
        return ""

    def _staged_path(self, value: str) -> str:
        """Returns the staged path of an engine or a tokenizer, if it has come with the model."""
        if name := self._in_tree(value):
            return str(self._final(name))
        words = value.split("/")
        for at, word in enumerate(words):
            name = posixpath.normpath("/".join(words[at:]))
            if word in (self.part.name, *self.part.sees):
                if any(f"{name}/{mark}" in self.manifest.files for mark in _MARKS_OF_AN_ENGINE):
                    return str(self._final(name))
        return ""
