"""Debian's HAProxy in front of a local cluster, checking each node's /ready."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sidecar.local import tools
from sidecar.local.cluster import LocalNode
from sidecar.local.process import HOST, Process, free_port, listening

_CONFIG = """\
defaults
  mode http
  timeout connect 2s
  timeout client 2m
  timeout server 2m
  retries 0
frontend callers
  bind {host}:{port} proto h2
  default_backend mesh
backend mesh
  option httpchk GET /ready
{servers}
"""
_SERVER = (
    "  server {n.name} {n.address} proto h2"
    " check port {n.http_port} check-proto h1 inter 500ms fall 1 rise 1"
)


@contextmanager
def balancing(nodes: Sequence[LocalNode], folder: Path) -> Iterator[str]:
    """Yields its address. It retries nothing, so every failure reaches the caller."""
    port, config = free_port(), folder / "haproxy.cfg"
    servers = "\n".join(_SERVER.format(n=node) for node in nodes)
    config.write_text(_CONFIG.format(host=HOST, port=port, servers=servers))
    log = folder / "haproxy.log"
    command = [tools.program("haproxy", debian="haproxy"), "-db", "-f", str(config)]
    process = Process("HAProxy", command, log)
    try:
        # It takes every server to be up until its first check.
        absent = sum(node.get("/ready")[0] != 200 for node in nodes)
        process.await_ready(lambda: listening(port) and log.read_text().count("is DOWN") >= absent)
        yield f"{HOST}:{port}"
    finally:
        process.kill()
