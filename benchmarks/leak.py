"""A model that leaks 50 MiB a request on a node of 1 GiB: python -m benchmarks.leak

It declares 100 MiB and is called again a second after each answer, beside two models under traffic
of their own. The exit status is 1 if it is not named within 30 s of passing its declared size, or
if a request to another model fails.
"""

import argparse
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.common import cluster_of, report, samples
from mesh import humanize
from mesh.spec import Recipe, RetryPolicy, Spec
from sidecar.base.host_memory import private_bytes
from tests.support.controlled_models import ControlledModel
from tests.support.deploying import deploy
from triton_mesh.commands.local import echo
from triton_mesh.commands.local.cluster import LocalNode
from triton_mesh.commands.local.traffic import Traffic, ask

MIB = 2**20
CAPACITY_BYTES, DECLARED_BYTES, LEAK_BYTES = 1024 * MIB, 100 * MIB, 50 * MIB
NAMED_WITHIN_S = 30.0
_SAFE_BYTES = 8 * 2**30  # The run stops if the Tritons take more.
_OTHERS = ("steady-1", "steady-2")


@dataclass
class Seen:
    passed_at: float = 0.0  # When the leaking model's process passed its declared size.
    named_at: float = 0.0  # When both its status and the metric said so.
    failed_at: float = 0.0
    peak_bytes: int = 0  # Of one node: Triton and all its processes, read from outside the mesh.
    reason: str = ""


def sizes(node: LocalNode) -> tuple[int, int]:
    """Returns the private memory of the node's Triton in all, and of the leaking model in it."""
    triton, total_bytes, leaky_bytes = psutil.Process(node.triton.process.pid), 0, 0
    for process in (triton, *triton.children(recursive=True)):
        with suppress(psutil.Error):
            total_bytes += (size_bytes := private_bytes(process))
            leaky_bytes += size_bytes * any("leaky__" in word for word in process.cmdline())
    return total_bytes, leaky_bytes


def leak(connection: Any, model: str, number: int, timeout_s: float) -> str:
    return ask(connection, model, number, timeout_s, parameters={"grow": LEAK_BYTES})


def watch(nodes: list[LocalNode], until: float) -> Seen:
    seen = Seen()
    with nodes[0].admin() as admin:
        while (now := time.monotonic()) < until:
            totals, leaky = zip(*map(sizes, nodes), strict=True)
            if sum(totals) > _SAFE_BYTES:
                raise SystemExit(f"stopped: the Tritons take {humanize.size(sum(totals))}")
            seen.peak_bytes = max(seen.peak_bytes, *totals)
            if max(leaky) > DECLARED_BYTES:
                seen.passed_at = seen.passed_at or now
            [status] = admin.reports("leaky")
            if not seen.named_at and any(copy.growing for copy in status.copies):
                if any(1 in samples(node, "triton_mesh_copy_growing").values() for node in nodes):
                    seen.named_at = time.monotonic()
            if status.state == "failed":
                seen.failed_at = seen.failed_at or now
            seen.reason = f"{status.state}: {status.reason}"
            time.sleep(0.1)
    return seen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--attempts", type=int, default=RetryPolicy().attempts)
    options = parser.parse_args()
    with cluster_of(options.nodes, f"--memory={CAPACITY_BYTES}") as cluster:
        node, source = cluster.nodes[0], Recipe(str(echo.write(cluster.folder / "steady")))
        sized: dict[str, Any] = {"memory_bytes": DECLARED_BYTES}
        leaky = ControlledModel(cluster.folder, "leaky")
        specs = [Spec(name, source, max_copies=1, **sized) for name in _OTHERS]
        deploy(node, [*specs, leaky.spec(retry=RetryPolicy(options.attempts), **sized)])
        began_at = time.monotonic()
        with (
            Traffic([node.address], lambda: random.choice(_OTHERS), 2, pause_s=0.02) as others,
            Traffic([node.address], "leaky", 1, pause_s=1, ask=leak) as own,
        ):
            seen = watch(list(cluster.nodes), began_at + options.seconds)
        with node.admin() as admin:
            replaced = sum(event.act == "replace" for event in admin.events("leaky"))

    named_s = seen.named_at - seen.passed_at
    report(
        [
            ("named after passing 100 MiB", f"{named_s:.1f} s" if seen.named_at else "never"),
            ("replacements", str(replaced)),
            ("failed after", f"{seen.failed_at - began_at:.0f} s" if seen.failed_at else "never"),
            ("peak of a node", f"{seen.peak_bytes / MIB:.0f} of {CAPACITY_BYTES // MIB} MiB"),
            *(
                (
                    title,
                    f"{len(t.failures)} of {t.requests} failed; longest {t.longest_wait_s:.2f} s",
                )
                for title, t in (("its own requests", own), ("other models' requests", others))
            ),
        ]
    )
    print(f"In the end it is {seen.reason}", *others.failures[:5], *own.failures[:1], sep="\n")
    return int(not seen.named_at or named_s > NAMED_WITHIN_S or bool(others.failures))


if __name__ == "__main__":
    raise SystemExit(main())
