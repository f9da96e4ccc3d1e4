"""Keeps a local cluster in step with a folder of models, and shows what happens to them."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from threading import Thread

import watchfiles

from mesh.changes import TROUBLE
from sidecar.base.model_dir import COPY_OR_STEP
from sidecar.runtimes import names
from sidecar.runtimes.mlserver import output as mlserver_output
from sidecar.runtimes.triton import output as triton_output
from triton_mesh import Mesh, MeshError, Repository
from triton_mesh.commands.local.cluster import LocalNode, MLServer
from triton_mesh.commands.local.process import LaunchError
from triton_mesh.commands.local.servers import Servers
from triton_mesh.commands.local.tools import ToolMissing

_POLL_S = 0.1


class Workbench:
    def __init__(
        self,
        servers: Servers,
        repository: Path | None,
        say: Callable[[str], None],
        show_nodes: Callable[[list[LocalNode]], None],
    ) -> None:
        self._servers, self._repository = servers, repository
        self._say, self._show_nodes = say, show_nodes
        self._noted: set[str] = set()
        self._followed = 0  # How many of the nodes have been shown.
        self._unserved: frozenset[str] = frozenset()  # Formats that models need and no node has.
        self._tried: frozenset[str] = frozenset()

    def start(self) -> None:
        """Returns once each of the folder's models has loaded or failed."""
        self._follow_new_nodes()
        with self._connect() as mesh:
            models = self._sync(mesh, set())
            try:
                mesh.wait(
                    *models, retries=False, on_change=lambda status: self._say(status.summary)
                )
            except MeshError as error:
                self._say(error.message)
        Thread(target=self._show_changes, daemon=True).start()

    def run(self) -> None:
        """Applies edits until every sidecar has exited."""
        for number, edited in enumerate(self._edits()):
            if not any(node.sidecar.running for node in self._servers.nodes):
                return
            self._add_servers(again=bool(edited))
            if edited or not number:  # The first round catches edits from before the watch.
                try:
                    with self._connect() as mesh:
                        self._sync(mesh, edited)
                except MeshError as error:
                    self._say(error.message)

    def _add_servers(self, again: bool) -> None:
        """A server that fails to start is tried `again` after an edit, which may be the remedy."""
        if formats := self._unserved if again else self._unserved - self._tried:
            self._tried |= formats
            try:
                self._servers.serve(formats)
            except (ToolMissing, LaunchError) as error:
                self._say(str(error))
            self._follow_new_nodes()

    def _follow_new_nodes(self) -> None:
        if nodes := self._servers.nodes[self._followed :]:
            self._followed += len(nodes)
            self._show_nodes(nodes)
            for node in nodes:
                Thread(target=self._show_output, args=(node,), daemon=True).start()

    def _edits(self) -> Iterable[set[str]]:
        """Yields the repository's entries that have changed, or an empty set twice a second."""
        while self._repository is None:
            time.sleep(5 * _POLL_S)
            yield set()
        root = self._repository.resolve()
        for changes in watchfiles.watch(root, step=150, rust_timeout=500, yield_on_timeout=True):
            yield {"".join(Path(path).relative_to(root).parts[:1]) for _, path in changes}

    def _sync(self, mesh: Mesh, edited: set[str]) -> list[str]:
        if self._repository is None:
            return []
        entries = (path for each in ("[!.]*", "[!.]*/**/*") for path in self._repository.glob(each))
        empty = not any(path.is_file() for path in entries)
        found = Repository((), ()) if empty else mesh.survey(self._repository)
        for note in found.notes:
            if note not in self._noted:
                self._say(note)
        self._noted = set(found.notes)
        known = {status.name: status for status in mesh.statuses().models}
        listed = [model["name"] for model in found.models]
        for name, status in known.items():
            if name not in listed and Path(status.source).parent == self._repository:
                self._say(mesh.delete(name))
        for change in mesh.apply(found.models):
            troubled = edited and change.model in known and known[change.model].state in TROUBLE
            if change.files_differ or troubled:
                self._say(mesh.reload(change.model))
        return listed

    def _connect(self) -> Mesh:
        nodes = self._servers.nodes
        return next((node for node in nodes if node.sidecar.running), nodes[0]).admin()

    def _show_changes(self) -> None:
        shown: dict[str, str] | None = None
        unserved: dict[str, str] = {}
        while True:
            with suppress(MeshError), self._connect() as mesh:
                for update in mesh.watch():
                    lines = {status.name: status.summary for status in update.models}
                    shown = lines if shown is None else shown
                    for name, line in lines.items():
                        if shown.get(name) != line:
                            self._say(line)
                    shown |= lines
                    unserved |= {status.name: status.unserved_format for status in update.models}
                    unserved |= dict.fromkeys(update.deleted, "")
                    self._unserved = frozenset(unserved.values()) - {""}
            time.sleep(5 * _POLL_S)

    def _show_output(self, node: LocalNode) -> None:
        output = mlserver_output if isinstance(node.server, MLServer) else triton_output
        process = node.server.process
        with suppress(OSError), process.log.open(errors="replace") as file:
            file.seek(node.output_from)
            line = ""
            while True:
                line += file.readline()
                if not line.endswith("\n"):
                    time.sleep(_POLL_S)
                    continue
                for shown in self._with_source_paths(output.of_models(line.rstrip())).splitlines():
                    self._say(f"{node.name} | {shown}")
                line = ""

    def _with_source_paths(self, text: str) -> str:
        if self._repository:
            own = {name: names.without_revisions(name) for name in COPY_OR_STEP.findall(text)}
            folders = {name: self._repository / model for name, model in own.items()}
            text = names.with_true_paths(
                text, {n: str(f) for n, f in folders.items() if f.exists()}
            )
        return names.without_revisions(text)
