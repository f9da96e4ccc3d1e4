"""What a streamed token costs a sidecar, with tools and without: python -m benchmarks.tokens

Two entry nodes, one of this release and one of the last, stream chats from a stand-in on a third.
The CPU is that of the entry node's sidecar and of its templates' processes. The cases take turns,
and each figure is the median of the rounds.
"""

import argparse
import http.client
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import cluster_of, report
from tests.support import language_models, release
from tests.support.deploying import deploy
from tests.support.language_models import HERMES, spelt
from tests.support.stateful import spec
from triton_mesh.commands.local.process import HOST, free_port, listening, wait_until

_TOOLS = [{"type": "function", "function": {"name": "write"}}]
_IN_A_CALL = spelt(["<tool_call>", '{"name": "write", "arguments": {"text": "']) + spelt(
    ['"}}', "</tool_call>"], "last"
)
_NOISE = 1.1  # The same case differs by about this much between runs.


class _Case(NamedTuple):
    label: str
    node: str
    model: str
    tools: object = ()
    orders: str = ""


_BEFORE = _Case(f"text, on {release.LAST}", "old", "plain")
_PLAIN = _Case("text", "new", "plain")
_WITH_TOOLS = (
    _Case("text, with tools", "new", "tools", _TOOLS),
    _Case("reasoning, with tools", "new", "tools", _TOOLS, spelt(["<think>"])),
    _Case("one long argument", "new", "tools", _TOOLS, _IN_A_CALL),
)
# The tokens of a reply, the milliseconds between them, and the replies of a round.
_LOADS = ((1000, 0, 3), (10_000, 0, 1), (300, 2, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, cases = parser.parse_args().rounds, (_BEFORE, _PLAIN, *_WITH_TOOLS)
    with cluster_of(0) as cluster:
        ports = {"old": free_port(), "new": free_port()}
        holder = cluster.prepare("--label=holds=models")
        nodes = {age: cluster.prepare(f"--rest-listen={HOST}:{ports[age]}") for age in ports}
        nodes["old"].program = release.installed(release.LAST)
        for node in (holder, *nodes.values()):
            node.start()
        specs = [
            spec(name, language_models.write(cluster.folder / name, template=template), 1)
            for name, template in (("plain", language_models.TEMPLATE), ("tools", HERMES))
        ]
        deploy(holder, [replace(each, node_labels=("holds=models",)) for each in specs])
        wait_until(lambda: all(map(listening, ports.values())))
        for case in cases:
            _chat(ports[case.node], case, 100, 0)
        time.sleep(1)  # The spare processes start.
        costs_us: dict[tuple[str, int], list[float]] = {}
        for _ in range(rounds):
            for tokens, pause_ms, replies in _LOADS:
                for case in cases:
                    pid = nodes[case.node].sidecar.pid
                    started_ns = _cpu_ns(pid)
                    for _ in range(replies):
                        _chat(ports[case.node], case, tokens, pause_ms)
                    cost_us = (_cpu_ns(pid) - started_ns) / 1000 / tokens / replies
                    costs_us.setdefault((case.label, tokens), []).append(cost_us)
    us = {c.label: [statistics.median(costs_us[c.label, n]) for n, *_ in _LOADS] for c in cases}

    def ratios(case: _Case, base: _Case) -> list[float]:
        return [own / other for own, other in zip(us[case.label], us[base.label], strict=True)]

    rows = [("CPU for a token", "1,000 tokens", "10,000 tokens", "one at a time")]
    for case in cases:
        cells = zip(us[case.label], ratios(case, _BEFORE), strict=True)
        rows.append((case.label, *(f"{cost:.1f} µs ({ratio:.2f}×)" for cost, ratio in cells)))
    report(rows)
    return int(
        max(ratios(_PLAIN, _BEFORE)) > _NOISE
        or any(max(ratios(case, _BEFORE)) > 2 for case in _WITH_TOOLS)
        or any(long > 1.5 * short for short, long, _ in us.values())
    )


def _chat(port: int, case: _Case, tokens: int, pause_ms: int) -> None:
    orders = f"{case.orders}[words={tokens}][pause_ms={pause_ms}]"
    body = {"model": case.model, "messages": [{"role": "user", "content": orders}], "stream": True}
    body |= {"tools": case.tools, "max_tokens": tokens + 10}
    connection = http.client.HTTPConnection(HOST, port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    events = connection.getresponse().read()
    connection.close()
    assert events.endswith(b"[DONE]\n\n") and b"%d" % (tokens - 1) in events, events[-500:]
    assert (b'"tool_calls"' in events) == (case.orders == _IN_A_CALL)


def _cpu_ns(pid: int) -> int:
    """The scheduler's own count is exact, where a process's CPU times go in steps of 10 ms."""
    pids = (pid, *(child.pid for child in psutil.Process(pid).children(recursive=True)))
    threads = (path for each in pids for path in Path(f"/proc/{each}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads)


if __name__ == "__main__":
    raise SystemExit(main())
