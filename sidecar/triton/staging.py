"""Makes one part's folder out of the cache, and fits it to its name, its GPUs and its place."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mesh.backends import Steering
from mesh.state import Part, Role
from sidecar.storage.blobs import Blobs
from sidecar.storage.manifest import Manifest
from sidecar.storage.references import MODEL_DIRECTORY
from sidecar.storage.threads import Stop
from sidecar.triton import config, launcher, steering
from sidecar.triton.names import TREES
from sidecar.triton.sharing import Hold

_ENVIRONMENT = "EXECUTION_ENV_PATH"
# TensorRT-LLM takes these as they are written.
_LITERAL_PATHS = ("gpt_model_path", "encoder_model_path", "tokenizer_dir", "multimodal_model_path")
_MARKS_OF_AN_ENGINE = ("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model")


@dataclass(frozen=True, slots=True)
class Staging:
    hold: Hold
    part: Part
    manifest: Manifest
    blobs: Blobs
    tree: Path  # Where the folder is made, beside those that it sees.
    destination: Path  # Where it will really be.

    def run(self, stop: Stop) -> None:
        part, folder = self.part, self.tree / self.part.name
        # An ensemble's load reloads a step whose files seem changed, as they do with a new hard
        # link to them. Such a step is then not shared, but a helper has to be.
        own = None if part.role is Role.HELPER else Path.hardlink_to
        self.blobs.lay_out(self.manifest, part.name, self.tree, stop, own)
        for top in part.sees:
            link = self._symlink if top in self.hold.parts else Path.hardlink_to
            self.blobs.lay_out(self.manifest, top, self.tree, stop, link)
        self._rewrite(folder / config.FILE_NAME)
        for other in folder.glob("configs/*.pbtxt"):
            with suppress(config.ConfigError):  # Triton may never read it.
                self._rewrite(other)
        for version in part.version_numbers:
            for parent in {path.parent for path in (folder / str(version)).rglob("*.py")}:
                (parent / "__pycache__").touch()  # Or Python would change the folder, as above.

    def _final(self, name: str) -> Path:
        """Where a path of the manifest will really be."""
        top, _, rest = name.partition("/")
        return self.destination / rest if top == self.part.name else self.destination.parent / name

    def _symlink(self, path: Path, blob: Path) -> None:
        path.symlink_to(os.path.relpath(blob, self._final(str(path.relative_to(self.tree))).parent))

    def _rewrite(self, path: Path) -> None:
        hold, part = self.hold, self.part
        before = path.read_bytes() if path.exists() else b""
        steps = {p.name: hold.names[p.name] for p in hold.revision.parts if p.role is Role.STEP}
        text = config.renamed(before, hold.names[part.name], steps)
        text = steering.steered(text, part, hold.revision, hold.gpus)
        settings = config.parsed(text)
        for key, parameter in settings.parameters.items():
            if key == _ENVIRONMENT:
                if outside := self._share_environment(parameter.string_value):
                    text = config.with_parameter(text, key, outside)
            elif key in _LITERAL_PATHS and (found := self._staged_path(parameter.string_value)):
                text = config.with_parameter(text, key, found)
        if text != before:
            path.unlink(missing_ok=True)
            path.write_bytes(text)

        by_environment = steering.way(part, hold.revision, hold.gpus) is Steering.ENVIRONMENT
        if part.backend == "python" and (by_environment or part.sees):
            name = settings.default_model_filename or "model.py"
            files = [self.tree / part.name / str(number) / name for number in part.version_numbers]
            inside = [file for file in files if file.resolve().is_relative_to(self.tree.resolve())]
            launcher.install(inside, hold.gpus if by_environment else ())

    def _in_tree(self, value: str) -> str:
        """A path that starts from the model's folder, as it is in the manifest."""
        if not value.startswith(MODEL_DIRECTORY):
            return ""
        return posixpath.normpath(f"{self.part.name}/{value.removeprefix(MODEL_DIRECTORY)}")

    def _share_environment(self, value: str) -> str:
        """Triton unpacks an archive once for each real path, and keeps every one until it exits.

        Returns another path for one that is outside the folder, as Triton does not follow links
        on its way there.
        """
        name = self._in_tree(value)
        if (entry := self.manifest.files.get(name)) and (self.tree / name).is_file():
            (self.tree / name).unlink()
            self._symlink(self.tree / name, self.blobs.path(entry.sha256))
        if any(name == top or name.startswith(f"{top}/") for top in self.part.sees):
            return f"{MODEL_DIRECTORY}/../{TREES}/{self.hold.names[self.part.name]}/{name}"
        return ""

    def _staged_path(self, value: str) -> str:
        """Where an engine or a tokenizer now is, if it has come with the model."""
        if name := self._in_tree(value):
            return str(self._final(name))
        words = value.split("/")
        for at, word in enumerate(words):
            name = posixpath.normpath("/".join(words[at:]))
            if word in (self.part.name, *self.part.sees):
                if any(f"{name}/{mark}" in self.manifest.files for mark in _MARKS_OF_AN_ENGINE):
                    return str(self._final(name))
        return ""
