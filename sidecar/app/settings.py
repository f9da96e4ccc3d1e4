"""Every setting of a sidecar, each declared once. `sidecar.base.flags` reads them."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from yarl import URL

from mesh.plan.draft import Policy
from mesh.sources import prefix_of
from sidecar.base.address import Address
from sidecar.base.flags import (
    ADDRESS,
    COUNT,
    COUNT_OR_ZERO,
    FILE,
    FOLDER,
    PACKAGE_INDEX,
    SHARE,
    SIZE,
    SIZE_OR_ZERO,
    SWITCH,
    TIME,
    TIME_OR_ZERO,
    Flag,
    SettingError,
    ValueType,
    flag,
    flags_of,
    group,
)
from sidecar.base.tls import Certificates, TlsFiles
from sidecar.base.units import format_duration, parse_size
from sidecar.protocols.calls.owner_tokens import OwnerTokens
from sidecar.protocols.calls.rights import Rights
from sidecar.protocols.etcd.member import Credentials, parse_endpoint

if TYPE_CHECKING:
    from sidecar.runtimes.interface import Runtime

_LEVELS = ("debug", "info", "warning", "error")
_LARGEST_MESSAGE_BYTES = 2**31 - 2**20  # protobuf's limit, less room for a longer model name.


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}", text):
        raise ValueError(f"{text!r} may hold only letters, digits, '.', '_' and '-'")
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[\w*.-]+", text):
        raise ValueError(f"{text!r} is not a name like mesh.example.com or *.example.com")
    return text


def _label(text: str) -> str:
    if text.find("=") < 1:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return text


def _read_zone(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _labels(given: tuple[str, ...], zone: str) -> tuple[str, ...]:
    """The last value of each key holds."""
    labels = (f"zone={zone}", *given) if zone else given
    return tuple(sorted({label.partition("=")[0]: label for label in labels}.values()))


def _endpoints(text: str) -> tuple[str, ...]:
    return tuple(parse_endpoint(url.strip()) for url in text.strip(", ").split(","))


def _gpu_sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(map(parse_size, text.split(",")))
    return sizes if any(sizes) else ()


def _collector(url: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]+\S*", url):
        raise ValueError(f"{url!r} is not a URL. Write it like http://collector:4318")
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.exporter")):
        raise ValueError("it needs: pip install 'triton-mesh[tracing]'")
    return url


def _sink(text: str) -> URL:
    """The error does not quote the address, which may hold a password."""
    with suppress(ValueError):
        url = URL(text := text.strip())
        is_whole = "@" not in text.partition("://")[2].partition("/")[2] and not url.fragment
        if url.scheme in ("http", "https") and url.host and is_whole and " " not in text:
            return url
    raise ValueError(
        "write it like http://HOST/PATH or https://USER:PASSWORD@HOST/PATH, with any other @ and "
        "any of / ? # in the password percent-encoded"
    )


def _level(text: str) -> str:
    if text not in _LEVELS:
        raise ValueError(f"choose from {', '.join(_LEVELS)}")
    return text


def _repeated(metavar: str, parse: Callable[[str], str]) -> ValueType[tuple[str, ...]]:
    def parse_all(text: str) -> tuple[str, ...]:
        return tuple(parse(each.strip()) for each in text.split(",") if each.strip())

    return ValueType(metavar, parse_all, repeatable=True)


def _planner_flag(name: str, about: str, default_s: float) -> Flag:
    return Flag(name, TIME, about, format_duration(default_s))


def _rights(admin: str, inference: str, owners: Path | None) -> Rights:
    if admin == inference != "":
        raise SettingError("inference-token", "it must not be the admin token")
    if not (admin + inference).isascii():
        raise SettingError("admin-token", "tokens must be ASCII")
    try:
        return Rights(admin, inference, OwnerTokens(owners, (admin, inference)) if owners else None)
    except ValueError as error:
        raise SettingError("owner-tokens", error) from None


def _tls(cert: Path | None, key: Path | None, ca: Path | None, name: str) -> Certificates | None:
    certificates = _certificates("tls-cert", TlsFiles(ca, cert, key, name))
    if certificates and not cert:
        raise SettingError("tls-ca", "it needs --tls-cert and --tls-key")
    return certificates


def _etcd(
    ca: Path | None, cert: Path | None, key: Path | None, user: str, password: str
) -> Credentials:
    if bool(user) != bool(password):
        raise SettingError("etcd-user", "it goes with --etcd-password")
    return Credentials(_certificates("etcd-cert", TlsFiles(ca, cert, key)), user, password)


def _certificates(flag: str, files: TlsFiles) -> Certificates | None:
    try:
        return files.load()
    except ValueError as error:
        raise SettingError(flag, error) from None


_PLANNER = Policy()
_TEXT = ValueType("NAME", str)
_NODE_ID = ValueType("NAME", lambda text: _name(text or socket.gethostname()))
_TOKEN = ValueType("TOKEN", str.strip)
_DISK_CACHE_BYTES = 10 * 2**30
_OPTIONAL_ADDRESS = ADDRESS.if_empty(None)
_OPTIONAL_FOLDER = FOLDER.if_empty(None)
_ABSOLUTE_FOLDER = FOLDER.then(Path.absolute)
_MESSAGE_SIZE = SIZE.then(lambda size: min(size, _LARGEST_MESSAGE_BYTES))


@dataclass(frozen=True, slots=True)
class Limits:
    message_bytes: int = flag(
        "max-message-size", _MESSAGE_SIZE, "The largest request or reply.", "256Mi"
    )
    requests: int = flag(
        "max-requests", COUNT, "Requests in flight. One model gets up to half.", "4096"
    )
    request_bytes: int = flag(
        "max-requests-size", SIZE, "Their size. Uploads and unread replies count too.", "512Mi"
    )
    streams: int = flag(
        "max-streams", COUNT, "Open streams, with HTTP generations and peers' streams.", "2048"
    )
    connection_age_s: float = flag(
        "max-connection-age",
        TIME_OR_ZERO.if_empty(0.0),
        "Then a client must reconnect. Default: never.",
    )
    wait_s: float = flag("max-wait", TIME_OR_ZERO, "How long a request waits for a load.", "5m")
    waiting_requests: int = flag("max-waiting", COUNT, "Requests waiting for loads.", "1024")
    waiting_bytes: int = flag("max-waiting-size", SIZE, "Their size together.", "512Mi")


@dataclass(frozen=True, slots=True)
class Settings:
    node_id: str = flag("node-id", _NODE_ID, "Default: the host name.")
    listen: Address = flag(
        "listen", ADDRESS, "gRPC: inference, peers, admin, health.", "0.0.0.0:8033"
    )
    http_listen: Address = flag(
        "http-listen", ADDRESS, "Probes, /prestop, /metrics, status page.", "0.0.0.0:8090"
    )
    rest_listen: Address | None = flag(
        "rest-listen", _OPTIONAL_ADDRESS, "KServe v2 over HTTP. Default: off."
    )
    advertise: Address | None = flag(
        "advertise",
        _OPTIONAL_ADDRESS,
        "Where peers reach this node. Default: its address towards etcd.",
    )
    etcd: tuple[str, ...] = flag(
        "etcd", ValueType("URLS", _endpoints), "Comma-separated.", "http://127.0.0.1:2379"
    )
    mesh: str = flag("mesh", _TEXT.then(_name), "Meshes that share an etcd stay apart.", "default")
    triton: Address = flag("triton", ADDRESS, "Triton's gRPC port.", "127.0.0.1:8001")
    mlserver: Address | None = flag(
        "mlserver", _OPTIONAL_ADDRESS, "MLServer's gRPC port, if the node has that and no Triton."
    )
    _triton_metrics: Address | None = flag(
        "triton-metrics", _OPTIONAL_ADDRESS, "Default: Triton's host, port 8002."
    )
    model_dir: Path = flag(
        "model-dir", _ABSOLUTE_FOLDER, "Triton's --model-repository, or MLServer's folder.", None
    )
    memory_bytes: int = flag(
        "memory", SIZE.if_empty(0), "Host memory for models. Default: 85% of the server's limit."
    )
    gpu_memory_bytes: tuple[int, ...] | None = flag(
        "gpu-memory",
        ValueType("SIZES", _gpu_sizes).if_empty(None),
        "Per GPU, comma-separated, or 0. Default: ask Triton.",
    )
    labels: tuple[str, ...] = group(
        _labels,
        Flag(
            "label",
            _repeated("K=V", _label),
            "Repeatable. Copies spread over the values of `zone`.",
        ),
        Flag(
            "zone-file",
            ValueType("FILE", _read_zone).if_empty(""),
            "Holds the default of the label `zone`, or nothing.",
        ),
    )
    pool: str = flag(
        "pool", _TEXT.then(_name).if_empty(""), "Nodes that are alike, and are scaled together."
    )
    drain_timeout_s: float = flag(
        "drain-timeout", TIME_OR_ZERO, "How long a drain waits for replacements.", "110s"
    )
    drain_linger_s: float = flag(
        "drain-linger", TIME_OR_ZERO, "How long it then waits for load balancers.", "5s"
    )
    max_loads: int = flag("max-loads", COUNT, "Loads at a time on this node.", "4")
    load_timeout_s: float = flag(
        "load-timeout", TIME, "A longer load, or a download that crawls, fails.", "15m"
    )
    _disk_cache_bytes: int | None = flag(
        "disk-cache",
        SIZE_OR_ZERO.if_empty(None),
        "Disk for files that no loaded copy has. Default: 10Gi, up to a fifth of --disk-limit.",
    )
    disk_limit_bytes: int = flag(
        "disk-limit",
        SIZE.if_empty(0),
        "The most that --model-dir may hold. Default: what its disk has room for.",
    )
    storage_config: Path | None = flag(
        "storage-config", _OPTIONAL_FOLDER, "JSON files that storage_key names."
    )
    download_stall_s: float = flag(
        "download-stall-timeout",
        TIME,
        "After this silence a download reconnects, and a mount fails.",
        "60s",
    )
    max_model_bytes: int = flag(
        "max-model-size", SIZE, "The most that one source may unpack to.", "100Gi"
    )
    package_index: str = flag(
        "package-index",
        PACKAGE_INDEX,
        "Where the wheels for a model's requirements.txt come from. Default: none are installed.",
    )
    allowed_sources: tuple[str, ...] = flag(
        "allow-source", _repeated("PREFIX", prefix_of), "Load only from here. Repeatable."
    )
    rights: Rights = group(
        _rights,
        Flag("admin-token", _TOKEN, "Changes need it. Default: one made in a private file."),
        Flag("inference-token", _TOKEN, "Callers then need it. Not an admin right."),
        Flag("owner-tokens", _OPTIONAL_FOLDER, "A file of tokens for each owner, by its name."),
    )
    allowed_hosts: tuple[str, ...] = flag(
        "allow-host",
        _repeated("NAME", _host_name),
        "A name that browsers may use, or come from. Repeatable.",
    )
    tls: Certificates | None = group(
        _tls,
        Flag("tls-cert", FILE, "For gRPC and REST, and towards peers."),
        Flag("tls-key", FILE, "Its key."),
        Flag("tls-ca", FILE, "Signs the certificates of peers and clients."),
        Flag("tls-server-name", _TEXT, "In peers' certificates. Default: their address."),
    )
    tls_client_auth: bool = flag("tls-client-auth", SWITCH, "Callers need a certificate too.")
    etcd_access: Credentials = group(
        _etcd,
        Flag("etcd-ca", FILE, "Signs etcd's certificate."),
        Flag("etcd-cert", FILE, "A client certificate for etcd."),
        Flag("etcd-key", FILE, "Its key."),
        Flag("etcd-user", _TEXT, "To log in to etcd."),
        Flag("etcd-password", ValueType("TEXT", str), "That user's password."),
    )
    limits: Limits = group(Limits, *flags_of(Limits))
    policy: Policy = group(
        Policy,
        _planner_flag(
            "lease-ttl", "A silent node is replaced after this long.", _PLANNER.lease_ttl_s
        ),
        _planner_flag(
            "idle-after",
            "A drain drops on-demand copies idle for this long.",
            _PLANNER.idle_after_s,
        ),
        _planner_flag(
            "scale-down-after",
            "Quiet time before each surplus copy goes.",
            _PLANNER.scale_down_after_s,
        ),
        _planner_flag(
            "rebalance-every", "Between moves to an underused node.", _PLANNER.rebalance_every_s
        ),
    )
    log_level: str = flag("log-level", ValueType("LEVEL", _level), ", ".join(_LEVELS) + ".", "info")
    hung_after_s: float = flag(
        "hung-after", TIME, "A copy that answers nothing for this long is hung.", "15s"
    )
    restart_triton: bool = flag(
        "restart-triton", SWITCH, "Hand off, then fail /restart, if the server is stuck or leaks."
    )
    min_gpus: int = flag(
        "min-gpus", COUNT_OR_ZERO.if_empty(0), "Stay unready until Triton shows this many."
    )
    pvc_dir: Path = flag(
        "pvc-dir", _ABSOLUTE_FOLDER, "Holds each claim that pvc:// names, mounted.", "/pvc_mounts"
    )
    model_config_name: str = flag(
        "model-config-name", _TEXT, "Triton's. Default: from its command line."
    )
    triton_log: Path | None = flag(
        "triton-log", FILE, "For `logs`. Default: the server's output, if that is a file."
    )
    access_log: float = flag(
        "access-log", SHARE.if_empty(0.0), "The share of ordinary requests to log, from 0 to 1."
    )
    slow_request_s: float = flag(
        "slow-request", TIME, "Slower requests are always logged, as failed ones are.", "10s"
    )
    otlp_endpoint: str = flag(
        "otlp-endpoint",
        ValueType("URL", _collector).if_empty(""),
        "An OTLP/HTTP collector for traces. Default: none are made.",
    )
    trace_ratio: float = flag(
        "trace-ratio", SHARE, "The share to trace of requests that bring no trace.", "0.01"
    )
    payload_sink: URL | None = flag(
        "payload-sink",
        ValueType("URL", _sink).if_empty(None),
        "Where models with log_payloads send them, as CloudEvents. Default: nowhere.",
    )

    def __post_init__(self) -> None:
        if self.gpu_memory_bytes is not None and len(self.gpu_memory_bytes) < self.min_gpus:
            raise SettingError("min-gpus", "it is more than --gpu-memory lists")
        if self.mlserver and self.min_gpus:
            raise SettingError("min-gpus", "the mesh gives MLServer's models no GPUs")
        if self.tls_client_auth and not (self.tls and self.tls.current().ca):
            raise SettingError("tls-client-auth", "it needs --tls-ca")
        if self.etcd_access.tls and any(url.startswith("http:") for url in self.etcd):
            raise SettingError("etcd", "certificates need https:// endpoints")

    @property
    def disk_cache_bytes(self) -> int:
        """By default, files that nobody needs leave most of `--disk-limit` for loads."""
        if self._disk_cache_bytes is not None:
            return self._disk_cache_bytes
        return min(_DISK_CACHE_BYTES, self.disk_limit_bytes // 5 or _DISK_CACHE_BYTES)

    @property
    def triton_metrics(self) -> Address:
        return self._triton_metrics or self.triton._replace(port=8002)

    def runtime(self) -> "Runtime":
        """Call this inside the event loop. It imports late, as `--help` needs no runtime."""
        from sidecar.runtimes.mlserver.runtime import MLServerRuntime
        from sidecar.runtimes.triton.runtime import TritonRuntime

        if self.mlserver:
            return MLServerRuntime(self.mlserver, self.model_dir)
        return TritonRuntime(self.triton, self.triton_metrics, self.model_dir)
