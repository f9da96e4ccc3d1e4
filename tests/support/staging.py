"""A node's model folder and its cache, with no Triton."""

import os

from mesh.spec import Recipe
from mesh.state import Revision, revision_id
from sidecar.node.packages import Packages
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton.staging import TritonStaging
from sidecar.storage import Storage

NO_PACKAGES = Packages(None, ask_server=None, publish=None)  # For models that bring none.


class ModelFolder:
    def __init__(self, root, **options):
        self.root, self.repository = root, Repository(root, TritonStaging)
        self.repository.open()
        self.storage = Storage(self.repository.scratch, **options)

    async def inspect(self, model, source, **fields):
        recipe = Recipe(str(source), **fields)
        found = await self.storage.inspect(model, recipe)
        return Revision(revision_id(recipe, found.digest), recipe, found.digest, found.parts)

    async def stage(self, model, revision, gpus=(), fit=None):
        """Returns the copy's hold, with its main folder as `folder`."""
        cache = self.repository.cache
        async with cache.intake() as intake:
            manifest = await self.storage.collect(model, revision, intake)
            await cache.put((model, revision.id), manifest)
        hold = self.repository.sharing.hold(model, revision, gpus)
        hold.fit = fit or hold.fit
        await self.repository.stage(hold, manifest)
        hold.folder = self.root / hold.names[model]
        return hold

    async def add(self, model, source, **fields):
        return await self.stage(model, await self.inspect(model, source, **fields))

    def cached_bytes(self):
        return sum(path.stat().st_size for path in self.repository.cache.blobs.root.iterdir())


def rot(path):
    """Spoils up to 4 KB of a file as a disk would: its size and its time do not move."""
    status = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(b"\xff" * min(4096, status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def write_small_files(folder, count):
    """Files of 160 bytes that all differ, 50 to a folder, as in a Python environment."""
    for number in range(count):
        package = folder / f"package_{number // 50}"
        if number % 50 == 0:
            package.mkdir(parents=True)
        (package / f"module_{number}.py").write_text(f"# {number:<157}\n")
