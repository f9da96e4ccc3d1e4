"""A mesh under traffic, and the faults that can be inflicted on it."""

import random
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mesh.spec import Recipe, Spec
from sidecar.admin.client import AdminError
from sidecar.local import echo
from sidecar.local.cluster import Cluster, LocalNode
from sidecar.local.process import HOST, Process, wait_until
from sidecar.local.traffic import Traffic
from tests.support.deploying import deploy
from tests.support.tcp_proxy import TcpProxy

MODELS = ("first", "second", "third")
TRANSPORTS = {
    "relay": ["relay"] * 3,
    "grpcio": ["grpcio"] * 3,
    "mixed": ["relay", "grpcio", "relay"],
}


@dataclass
class Outcome:
    faults: int = 0
    requests: int = 0
    failures: list[str] = field(default_factory=list)
    longest_wait_s: float = 0.0
    longest_recovery_s: float = 0.0


class Chaos:
    def __init__(
        self, cluster: Cluster, stack: ExitStack, seed: int, outage_s: float, transport: str
    ) -> None:
        self.cluster, self.draw, self.outage_s = cluster, random.Random(seed), outage_s
        self.proxies: dict[str, list[TcpProxy]] = {}
        cluster.start_etcd()
        for kind in TRANSPORTS[transport]:
            proxies = [
                stack.enter_context(TcpProxy(member.port)) for member in cluster.etcd.members
            ]
            node = cluster.add(
                "--etcd=" + ",".join(f"http://{HOST}:{proxy.port}" for proxy in proxies),
                f"--transport={kind}",
            )
            self.proxies[node.name] = proxies
        source = Recipe(str(echo.write(cluster.folder / "echo")))
        deploy(
            cluster.nodes[0], [Spec(name, source, min_copies=2, max_copies=2) for name in MODELS]
        )
        self.faults: dict[str, Callable[[LocalNode], None]] = {
            "kill a sidecar": self.kill_sidecar,
            "freeze a sidecar": lambda node: self.freeze(node.sidecar),
            "kill a Triton": self.kill_triton,
            "freeze a Triton": lambda node: self.freeze(node.triton.process),
            "kill the planner": self.kill_sidecar,
            "freeze the planner": lambda node: self.freeze(node.sidecar),
            "kill an etcd member": self.kill_member,
            "freeze an etcd member": lambda _: self.freeze(self.draw.choice(members).process),
            "cut a node off from etcd": self.cut_off,
            "stop all of etcd": self.stop_etcd,
            "drain a node": self.drain,
            "roll out a model": self.roll_out,
        }
        members = cluster.etcd.members

    def inflict(self, kind: str, outcome: Outcome) -> None:
        with self.cluster.nodes[0].admin() as admin:
            nodes = admin.nodes()
        # A planner is one whether or not it has copies; any other victim should have some.
        eligible = [n for n in nodes if (n.planner if "planner" in kind else n.copies)]
        victim = self.cluster[self.draw.choice(eligible).id]
        entries = [node.address for node in self.cluster.nodes if node is not victim]
        with Traffic(entries, lambda: random.choice(MODELS), 4, 0.02, timeout_s=10) as traffic:
            traffic.await_more(5)
            self.faults[kind](victim)
            healed_at = time.monotonic()
            wait_until(self.converged, 90, every_s=0.1)
            outcome.longest_recovery_s = max(
                outcome.longest_recovery_s, time.monotonic() - healed_at
            )
            traffic.await_more(5)
        outcome.faults += 1
        outcome.requests += traffic.requests
        outcome.failures += traffic.failures
        outcome.longest_wait_s = max(outcome.longest_wait_s, traffic.longest_wait_s)

    def converged(self) -> bool:
        """Every node sees three healthy nodes, a planner, and exactly two ready copies a model."""
        with suppress(AdminError):
            for node in self.cluster.nodes:
                with node.admin() as admin:
                    nodes, models = admin.nodes(), admin.status()
                    admin.apply(admin.export(), dry_run=True)  # Fails unless its view is current.
                if [(n.phase, n.triton_up) for n in nodes] != [("serving", True)] * 3:
                    return False
                copies = {(m.state, *(copy.state for copy in m.copies)) for m in models}
                if copies != {("ready",) * 3} or not any(n.planner for n in nodes):
                    return False
            return True
        return False

    def hold(self) -> None:
        """For less than a lease, or for more."""
        time.sleep(self.draw.choice((0.4, 1.4)) * self.outage_s / 5)

    def freeze(self, process: Process) -> None:
        process.signal(signal.SIGSTOP)
        self.hold()
        process.signal(signal.SIGCONT)

    def kill_sidecar(self, node: LocalNode) -> None:
        node.sidecar.kill()
        self.hold()
        node.start_sidecar()
        node.await_ready()

    def kill_triton(self, node: LocalNode) -> None:
        node.triton.kill()
        node.triton.start()
        node.await_ready()

    def kill_member(self, _: LocalNode) -> None:
        member = self.draw.choice(self.cluster.etcd.members)
        member.kill()
        self.hold()
        member.start()

    def cut_off(self, node: LocalNode) -> None:
        for proxy in self.proxies[node.name]:
            proxy.cut()
        self.hold()
        for proxy in self.proxies[node.name]:
            proxy.restore()

    def stop_etcd(self, _: LocalNode) -> None:
        for member in self.cluster.etcd.members:
            member.kill()
        time.sleep(self.outage_s)
        self.cluster.start_etcd()

    def drain(self, node: LocalNode) -> None:
        if status := node.stop():
            raise RuntimeError(f"{node.name} exited with status {status}")
        node.start()

    def roll_out(self, node: LocalNode) -> None:
        with node.admin() as admin:
            admin.change("Reload", self.draw.choice(MODELS))


@contextmanager
def arena(folder: Path, seed: int, outage_s: float, transport: str) -> Iterator[Chaos]:
    """All of etcd is stopped for `outage_s`, which is five leases."""
    flags = [f"--lease-ttl={outage_s / 5}s", "--drain-linger=500ms", "--rebalance-every=5s"]
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(folder, flags, etcd_members=3))
        yield Chaos(cluster, stack, seed, outage_s, transport)


def run(chaos: Chaos, kinds: Sequence[str]) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = defaultdict(Outcome)
    for number, kind in enumerate(kinds, start=1):
        print(f"{time.strftime('%H:%M:%S')}  {number}/{len(kinds)}  {kind}", flush=True)
        chaos.inflict(kind, outcomes[kind])
    return outcomes
