"""How one sidecar is configured. The flags, with their defaults, are in `sidecar.cli.run`."""

import socket
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from mesh.plan.draft import Policy
from sidecar.base.tls import Certificates
from sidecar.calls.rights import Rights
from sidecar.etcd.member import Access


class Transport(StrEnum):
    RELAY = "relay"
    GRPCIO = "grpcio"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, colon, port = text.rpartition(":")
        if not colon or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def reachable(self) -> "Address":
        """Where peers reach a server that listens here."""
        if not self.is_wildcard:
            return self
        return Address(socket.gethostbyname(socket.gethostname()), self.port)


@dataclass(frozen=True, slots=True)
class Limits:
    message_bytes: int
    requests: int
    request_bytes: int
    streams: int
    connection_age_s: float  # 0 is no limit.
    wait_s: float
    waiting_requests: int
    waiting_bytes: int


@dataclass(frozen=True, slots=True)
class Settings:
    node_id: str
    listen: Address
    http_listen: Address
    rest_listen: Address | None
    advertise: Address
    transport: Transport
    etcd: tuple[str, ...]
    mesh: str
    triton: Address
    triton_metrics: Address
    model_dir: Path
    memory_bytes: int
    gpu_memory_bytes: tuple[int, ...] | None  # None asks Triton.
    labels: tuple[str, ...]
    drain_timeout_s: float
    drain_linger_s: float
    max_loads: int
    load_timeout_s: float
    disk_cache_bytes: int
    storage_config: Path | None
    download_stall_s: float
    max_model_bytes: int
    allowed_sources: tuple[str, ...]
    rights: Rights
    tls: Certificates | None
    tls_client_auth: bool
    etcd_access: Access
    limits: Limits
    policy: Policy
