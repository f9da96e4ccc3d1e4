"""Starts the model servers that `dev`'s models need, and no others."""

import asyncio
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mesh.spec import WORKER_FORMATS, Recipe
from sidecar.storage import SourceError, Storage
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.cluster import Cluster, LocalNode, start_together
from triton_mesh.commands.local.process import HOST, LaunchError, free_port
from triton_mesh.commands.local.tools import MLServerProgram

A_TRITON_FORMAT = "python"  # Any of them starts the same Triton.


def formats_in(repository: Path) -> set[str]:
    """Returns the formats of a repository's models. A model that cannot be read has none."""

    async def inspect(storage: Storage) -> set[str]:
        found = set()
        with suppress(SourceError):
            for name, source, _ in await storage.list_models(str(repository)):
                with suppress(SourceError):
                    main, *_ = (await storage.inspect(name, Recipe(source))).parts
                    found.add(main.backend or A_TRITON_FORMAT)
        return found

    with tempfile.TemporaryDirectory(prefix="triton-mesh-") as scratch:
        return asyncio.run(inspect(Storage(Path(scratch))))


@dataclass(slots=True)
class Servers:
    cluster: Cluster
    count: int  # How many nodes are started at a time.
    packages: Sequence[str]
    python_env: Path | None
    package_index: str = field(repr=False)  # With "", no model's own packages are installed.
    first_port: int  # The later nodes take the gRPC ports after it.
    rest_port: int  # This and the status page's are the first node's. 0 is for no REST.
    page_port: int
    say: Callable[[str], None]
    nodes: list[LocalNode] = field(default_factory=list)  # Those that have started.
    _has_triton: bool = False
    _of_mlserver: frozenset[str] = frozenset()

    def serve(self, formats: Collection[str]) -> None:
        """Starts nodes for those of the formats that have none.

        A running MLServer gains no format, so a further one gets new nodes beside the old.
        """
        if not self._has_triton and {*formats} - {*WORKER_FORMATS}:
            self._start(None)
            self._has_triton = True
        if new := {*formats}.intersection(WORKER_FORMATS) - self._of_mlserver:
            if self.python_env:
                program, served = tools.mlserver_in(self.python_env), frozenset(WORKER_FORMATS)
            else:
                served = self._of_mlserver | new
                program = tools.mlserver(served, self.packages)
            self._start(program)
            self._of_mlserver = served

    def _start(self, mlserver: MLServerProgram | None) -> None:
        first = self.first_port + len(self.nodes)
        ports = range(first, first + self.count)
        nodes = [self.cluster.prepare(port=port, mlserver=mlserver) for port in ports]
        for node in nodes:
            node.environment["TRITON_MESH_PACKAGE_INDEX"] = self.package_index
        if self.nodes:
            self.say(f"Starting {'MLServer' if mlserver else 'Triton'}, as a model needs it")
        else:
            nodes[0].http_port = free_port(self.page_port)
            nodes[0].flags += [f"--rest-listen={HOST}:{self.rest_port}"] * bool(self.rest_port)
        try:
            self.nodes += start_together(nodes)
        except LaunchError:
            for node in nodes:
                node.kill()
            raise
