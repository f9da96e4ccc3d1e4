"""One running cluster, to which several tests at once add nodes and models of their own.

Labels keep each test's models on its own nodes. A test that needs any of these must `launch` a
cluster of its own: a fault in etcd or the planner, a flag that the planner reads, a list of all
models, a source that cannot be read, or a moment at which none of its nodes takes copies.
"""

import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tests.support.harness import Mesh

_NO_REBALANCING = "--rebalance-every=1h"
# A busy machine must not make a lease lapse. A test that waits for one to lapse shortens it.
_LONG_LEASE = "--lease-ttl=30s"


class Pool(Mesh):
    """Its own node is the planner, and holds no model."""

    def __init__(self, folder):
        super().__init__(folder, [_NO_REBALANCING, "--scale-down-after=1s", "--memory=1Ki"])
        self.numbers = itertools.count(101)  # Names of one length keep tables' columns still.
        self.labels_by_model, self.labels_by_owner = {}, {}

    def name_next_node(self):
        return f"node-{next(self.numbers)}"

    @contextmanager
    def lend(self, folder):
        """Yields one test's `take`, which is called like `launch`."""
        with ExitStack() as stack:

            def take(nodes, *flags):
                share = stack.enter_context(_Share(self, folder, flags).checked())
                share.start(nodes or 0)
                return share

            yield take


class _Share(Mesh):
    """One test's part of the pool. A spec that does not go through `apply` must name `label`."""

    def __init__(self, pool, folder, flags):
        self.label, self._pool = f"test={folder.name}", pool
        flags = [_NO_REBALANCING, _LONG_LEASE, f"--label={self.label}", *flags]
        super().__init__(folder, flags, etcd=pool.etcd)

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        for name, spec in self._pool.admin("specs").items():
            if self.label in spec.node_labels:
                self._pool.admin("delete", name)
        for name in (each.owner.name for each in self._pool.admin("owners") if each.has_record):
            if self._pool.labels_by_owner.get(name) == self.label:
                self._pool.admin("delete_owner", name, force=True)

    def start_etcd(self):
        """The pool has started it."""

    def name_next_node(self):
        return self._pool.name_next_node()

    def planner(self):
        return self._pool.planner()

    def placed(self, spec):
        label = self._pool.labels_by_model.setdefault(spec.name, self.label)
        assert label == self.label, f"another test in the pool has a model named {spec.name}"
        return replace(spec, node_labels=tuple(sorted({*spec.node_labels, self.label})))

    def apply(self, *specs):
        return super().apply(*map(self.placed, specs))

    def apply_owners(self, *owners):
        for owner in owners:
            label = self._pool.labels_by_owner.setdefault(owner.name, self.label)
            assert label == self.label, f"another test in the pool has an owner named {owner.name}"
        super().apply_owners(*owners)

    def traffic(self, model, *nodes, pause_s=0.02, **options):
        """Several tests' callers at full pace would leave the nodes no time to load anything."""
        return super().traffic(model, *nodes, pause_s=pause_s, **options)

    def node_reports(self):
        own = {node.name for node in self.nodes}
        return [report for report in super().node_reports() if report.id in own]
