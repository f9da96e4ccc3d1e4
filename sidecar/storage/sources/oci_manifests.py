"""Reads an OCI manifest: which layers hold a model's files, and in which form."""

import posixpath
import re
from collections.abc import Iterator

from oras import defaults
from pydantic import BaseModel, Field

from sidecar.storage.files import (
    File,
    Layer,
    Layered,
    Tree,
    has_clutter,
    leaves_folder,
    with_parents,
)

_IMAGE_CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_FOLDER_IN_IMAGE = "models"  # KServe looks there.
_TAR = re.compile(r".*\.tar([+.](gzip|zstd))?")
# CNCF's specification had the name CNAI in its drafts, and tools wrote that.
_PATHS = ("org.cncf.model.filepath", "org.cnai.model.filepath", defaults.annotation_title)
# One of these at the top shows that the model does not lie in a folder below.
_TOPS = ("config.pbtxt", "config.json", "MLmodel", "model-settings.json")


class _Platform(BaseModel):
    os: str = ""
    architecture: str = ""


class _Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: _Platform | None = None

    def note(self, *names: str) -> str:
        """Returns the first of these annotations that it has, or ""."""
        return next(filter(None, map((self.annotations or {}).get, names)), "")


class OciManifest(BaseModel):
    """A manifest, or an index of them. Methods raise `ValueError` with words for its address."""

    schema_version: int = Field(alias="schemaVersion", ge=2)
    artifact_type: str | None = Field(None, alias="artifactType")
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None
    manifests: list[_Descriptor] | None = None

    def chosen(self) -> str:
        """Returns the digest of an index's manifest. It does not depend on this node's processor,
        as all copies of a revision must have the same files."""

        def rank(entry: _Descriptor) -> tuple[bool, bool]:
            platform = entry.platform or _Platform()
            return platform.os != "linux", platform.architecture != "amd64"

        # Docker lists an image's attestations under the platform `unknown`.
        usable = [e for e in self.manifests or () if not e.platform or e.platform.os != "unknown"]
        if not usable:
            raise ValueError("is an index of no image or artifact")
        return min(usable, key=rank).digest

    def content(self, digest: str) -> Tree | Layered:
        """Lists the files if each layer is one of them. Otherwise they have to be unpacked."""
        if self._is_image():
            # The size of the model is unknown until it is unpacked.
            return Layered("", 0, digest, layers=tuple(self._of_image()), top=_FOLDER_IN_IMAGE)
        if not (layers := tuple(self._of_artifact())):
            kinds = ", ".join(sorted({each.media_type for each in self.layers or ()})[:3])
            raise ValueError(f"has no layer that is a tar or a named file{kinds and f' ({kinds})'}")
        files = {layer.path: layer.blob for layer in layers}
        folders = {each for name in files for each in with_parents(posixpath.dirname(name))}
        if not any(layer.is_tar for layer in layers):
            if folders & files.keys():
                raise ValueError("holds a file and a folder of the same name")
            if not folders or files.keys() & _TOPS:
                return Tree(files)
        return Layered("", sum(layer.blob.size_bytes for layer in layers), digest, layers=layers)

    def _is_image(self) -> bool:
        """For a registry that takes nothing else, people give an artifact the config `{}` with an
        image's type."""
        if self.artifact_type or self.config is None:
            return False
        return self.config.media_type in _IMAGE_CONFIGS and self.config.size > len("{}\n")

    def _of_image(self) -> Iterator[Layer]:
        for each in self.layers or ():
            if not _TAR.fullmatch(each.media_type):
                raise ValueError(f"has a layer of type {each.media_type}, which cannot be unpacked")
            yield Layer(File("", each.size, each.digest), "", is_tar=True)

    def _of_artifact(self) -> Iterator[Layer]:
        for each in self.layers or ():
            path = posixpath.normpath(each.note(*_PATHS).lstrip("/"))
            if leaves_folder(path):
                raise ValueError(f"holds {path!r}, which would land outside the model's folder")
            path = "" if path == "." else path
            # oras gives every file a tar's type, unless it is told another.
            is_file = path and each.media_type == defaults.default_blob_media_type
            is_tar = bool(_TAR.fullmatch(each.media_type)) and not is_file
            is_tar = is_tar or each.note(defaults.annotation_unpack) == "true"
            if is_tar or (path and not has_clutter(path)):
                yield Layer(File("" if is_tar else path, each.size, each.digest), path, is_tar)
