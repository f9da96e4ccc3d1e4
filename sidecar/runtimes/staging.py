"""What a runtime is given to make one part's folder out of the cache."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from mesh import packages
from mesh.state import Part
from sidecar.runtimes.sharing import Hold
from sidecar.storage.cache.blobs import Blobs
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.threads import Stop


@dataclass(frozen=True, slots=True)
class Staging(ABC):
    hold: Hold
    part: Part
    manifest: Manifest
    blobs: Blobs
    root: Path  # The server's model folder.
    tree: Path  # The part's folder is made in here, beside those that it sees.
    destination: Path  # The part's folder is moved here afterwards.

    @abstractmethod
    def run(self, stop: Stop) -> None:
        """Blocks. It may raise `OSError` or `ValueError`."""

    def lay_out_packages(self, stop: Stop) -> None:
        """The folders for bytecode are made here, as the sidecar could not empty the server's."""
        if packages.has_own(self.part):
            top = packages.folder_of(self.part.name)
            self.blobs.lay_out(self.manifest, top, self.tree, stop)
            for parent, _, names in list(os.walk(self.tree / top)):
                if any(name.endswith(".py") for name in names):
                    Path(parent, "__pycache__").mkdir(exist_ok=True)
