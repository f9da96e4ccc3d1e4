"""A local cluster, with the questions that tests ask of it."""

import base64
import functools
import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import teams
from tests.support.controlled_models import CODE, ControlledModel
from tests.support.forking import ForkedProcess, cli
from triton_mesh import MeshError
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.cluster import Cluster, LocalNode
from triton_mesh.commands.local.process import wait_until

MIB = 2**20
QUICK = ("--drain-linger=300ms", "--lease-ttl=3s")


def etcd_call(server, path, request, token=""):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(
            "POST", f"/v3/{path}", json.dumps(request), {"Authorization": token} if token else {}
        )
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.load(reply)


def samples(node, name):
    stem = name.removesuffix("_total")  # The parser adds that to the names of Triton's counters.
    lines = (line for line in node.get("/metrics")[1].splitlines(keepends=True) if stem in line)
    families = text_string_to_metric_families("".join(lines))
    return [sample for family in families for sample in family.samples if sample.name == name]


def metric(node, name, **labels):
    return sum(each.value for each in samples(node, name) if labels.items() <= each.labels.items())


class Mesh(Cluster):
    def __init__(self, folder, flags=(), packages=(), auto_complete=False, etcd=None, **setup):
        """To complete a config, Triton starts the model's process once more for each load."""
        borrowed = [f"--etcd={etcd.url}"] if etcd else []
        super().__init__(folder, [*QUICK, *borrowed, *flags], packages, http_apis=True, **setup)
        self.etcd, self.cleanups = etcd or self.etcd, ExitStack()
        options = [f"--{kind}-header-forward-pattern=x-tenant" for kind in ("grpc", "http")]
        options += [] if auto_complete else ["--disable-auto-complete-config"]
        self.tell_tritons(*options)

    @contextmanager
    def checked(self):
        """As `with mesh`, but a sidecar's traceback is a failure, and a failure shows the logs."""
        try:
            with self.cleanups, self:
                yield self
                for log in self.folder.glob("*/sidecar.log"):
                    assert "Traceback" not in log.read_text()
        except BaseException as error:
            error.add_note(self.logs())
            raise
        for log in self.folder.glob("*/data/member/wal"):  # etcd preallocates 128 MB there.
            shutil.rmtree(log)

    def prepare(self, *flags, **options):
        node = super().prepare(*flags, **options)
        node.process_type = ForkedProcess
        if teams.ADMIN_FLAG in node.flags:
            node.admin = functools.partial(teams.client, node, teams.ADMIN_TOKEN)
        return node

    def prepare_beside(self, server, *flags):
        """Prepares a node whose server is running already."""
        node = LocalNode(self.name_next_node(), server, [*self._flags, *flags], port=0)
        node.process_type = ForkedProcess
        (self.folder / node.name).symlink_to(server.folder)
        self.nodes.append(node)
        return node

    def start_nodes(self, *nodes):
        with ThreadPoolExecutor() as pool:
            list(pool.map(LocalNode.start, nodes))
        return nodes

    def tell_tritons(self, *options):
        """Those of the nodes that are yet to be prepared."""
        command = (*self._triton.command, *options)
        self.triton = self._triton = replace(self._triton, command=command)

    def wrap_tritons(self, *wrapper):
        """Those of the nodes that are yet to be prepared run under this command."""
        command = (*wrapper, *self._triton.command)
        self.triton = self._triton = replace(self._triton, command=command)

    def add_backends(self, *names):
        """Before any node starts. Each runs the controlled model, as vLLM's runs its own code."""
        flag = "--backend-directory="
        real = next(word for word in self.triton.command if word.startswith(flag))
        (folder := self.folder / "backends").mkdir()
        (folder / "python").symlink_to(Path(real.removeprefix(flag), "python"))
        for name in names:
            (folder / name).mkdir()
            shutil.copy(CODE, folder / name / "model.py")
        command = [f"{flag}{folder}" if word == real else word for word in self.triton.command]
        self.triton = self._triton = replace(self.triton, command=tuple(command))

    def controlled(self, name):
        return ControlledModel(self.folder, name)

    def running(self):
        return [n for n in self.nodes if hasattr(n, "sidecar") and n.sidecar.running]

    def others(self, *nodes):
        return [node for node in self.running() if node not in nodes]

    def admin(self, method, *arguments, **options):
        with self.running()[0].admin() as admin:
            return getattr(admin, method)(*arguments, **options)

    def cli(self, command, *arguments, **options):
        return cli(command, *arguments, "--server", self.running()[0].address, **options)

    def apply(self, *specs):
        return self.admin("store", specs)

    def apply_owners(self, *owners):
        """Writes owners' records, and waits until every running node has them."""
        self.admin("apply", owners)
        names = {owner.name for owner in owners}

        def records(node):
            with node.admin() as admin:
                return [s.owner for s in admin.owners() if s.has_record and s.owner.name in names]

        written = records(self.running()[0])
        for node in self.running()[1:]:
            wait_until(lambda node=node: records(node) == written)

    def deploy(self, *specs):
        """Apply, and wait until every node sees each model ready or idle."""
        self.apply(*specs)
        for spec in specs:
            self.await_state(spec.name, "ready" if spec.min_copies else "idle")

    def status(self, model):
        return self.admin("reports", model)[0]

    def node_reports(self):
        return self.admin("nodes").nodes

    def node_report(self, node):
        return wait_until(lambda: [n for n in self.node_reports() if n.id == node.name])[0]

    def await_status(self, model, condition, timeout_s=60):
        """Until it holds as every running node sees it."""

        connections = ExitStack()
        admin_of = functools.cache(lambda node: connections.enter_context(node.admin()))

        def holds():
            with suppress(MeshError):
                for node in self.running():
                    if not condition(report := admin_of(node).reports(model)[0]):
                        return None
                return report

        try:
            with connections:
                return wait_until(holds, timeout_s, every_s=0.04)
        except TimeoutError:
            pytest.fail(f"{model} never got there:\n{self.status(model)}")

    def await_state(self, model, state):
        return self.await_status(model, lambda report: report.state == state)

    def await_copies(self, model, *states):
        """Until the model has exactly these copies."""
        expected = sorted(states)
        return self.await_status(model, lambda r: sorted(c.state for c in r.copies) == expected)

    def holders(self, model):
        return [self[copy.node] for copy in self.status(model).copies if copy.state == "ready"]

    def planner(self):
        return self[wait_until(lambda: [n.id for n in self.node_reports() if n.planner])[0]]

    def phase(self, node):
        return next((n.phase for n in self.node_reports() if n.id == node.name), "gone")

    def ask(self, model, via=None, **options):
        with traffic.client((via or self.running()[0]).address) as client:
            return traffic.ask(client, model, **options)

    def traffic(self, model, *nodes, **options):
        addresses = [node.address for node in nodes or self.running()]
        return traffic.Traffic(addresses, model, **{"callers": len(addresses), **options})

    def in_triton(self, node):
        """The folders that Triton sees, and the state of each."""
        with traffic.client(node.triton.address) as client:
            models = client.get_model_repository_index().models
        return {m.name: m.state for m in models if not m.name.startswith(".")}

    def stored(self, kind):
        """What follows `kind` in etcd's keys."""
        prefix = f"/triton-mesh/default/{kind}".encode()
        bounds = {"key": prefix, "range_end": prefix + b"\xff"}
        request = {name: base64.b64encode(key).decode() for name, key in bounds.items()}
        found = etcd_call(self.etcd, "kv/range", request).get("kvs", [])
        return [base64.b64decode(kv["key"])[len(prefix) :].decode() for kv in found]

    def logs(self):
        files = sorted(self.folder.glob("*/sidecar.log"))
        return "\n".join(f"--- {f.parent.name}\n{f.read_text()[-9000:]}" for f in files)
