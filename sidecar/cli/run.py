"""`triton-mesh run`: its flags, and their way into `Settings`."""

import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from mesh.plan.draft import Policy
from sidecar.base import host_memory
from sidecar.base.tls import TlsFiles
from sidecar.base.units import parse_duration, parse_size
from sidecar.calls.rights import Rights
from sidecar.cli.common import certificates
from sidecar.etcd.member import Access, parse_endpoint
from sidecar.settings import Address, Limits, Settings, Transport

T = TypeVar("T")
N = TypeVar("N", int, float)
_LEVELS = ("debug", "info", "warning", "error")


def _flag(name: str, metavar: str, about: str) -> Any:
    variable = "TRITON_MESH_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar or None, envvar=variable, help=about)


def run(
    model_dir: Annotated[Path, _flag("model-dir", "DIR", "Triton's --model-repository.")],
    node_id: Annotated[str, _flag("node-id", "NAME", "Default: the host name.")] = "",
    listen: Annotated[
        str, _flag("listen", "HOST:PORT", "gRPC: inference, peers, admin, health.")
    ] = "0.0.0.0:8033",
    http_listen: Annotated[
        str, _flag("http-listen", "HOST:PORT", "Probes, /prestop, /metrics, status page.")
    ] = "0.0.0.0:8090",
    rest_listen: Annotated[
        str, _flag("rest-listen", "HOST:PORT", "KServe v2 over HTTP. Default: off.")
    ] = "",
    advertise: Annotated[
        str, _flag("advertise", "HOST:PORT", "Where peers reach this node. Default: from --listen.")
    ] = "",
    transport: Annotated[
        str, _flag("transport", "NAME", "What carries ModelInfer: relay or grpcio.")
    ] = "relay",
    etcd: Annotated[str, _flag("etcd", "URLS", "Comma-separated.")] = "http://127.0.0.1:2379",
    mesh: Annotated[
        str, _flag("mesh", "NAME", "Meshes that share an etcd stay apart.")
    ] = "default",
    triton: Annotated[str, _flag("triton", "HOST:PORT", "Triton's gRPC port.")] = "127.0.0.1:8001",
    triton_metrics: Annotated[
        str, _flag("triton-metrics", "HOST:PORT", "Default: Triton's host, port 8002.")
    ] = "",
    memory: Annotated[
        str, _flag("memory", "SIZE", "Host memory for models. Default: 85% of the limit.")
    ] = "",
    gpu_memory: Annotated[
        str, _flag("gpu-memory", "SIZES", "Per GPU, comma-separated, or 0. Default: ask Triton.")
    ] = "",
    label: Annotated[list[str] | None, _flag("label", "K=V", "Repeatable.")] = None,
    lease_ttl: Annotated[
        str, _flag("lease-ttl", "TIME", "A silent node is replaced after this long.")
    ] = "6s",
    drain_timeout: Annotated[
        str, _flag("drain-timeout", "TIME", "How long a drain waits for replacements.")
    ] = "110s",
    drain_linger: Annotated[
        str, _flag("drain-linger", "TIME", "How long it then waits for load balancers.")
    ] = "5s",
    max_loads: Annotated[int, _flag("max-loads", "N", "Loads at a time on this node.")] = 4,
    load_timeout: Annotated[
        str, _flag("load-timeout", "TIME", "A longer load in Triton counts as failed.")
    ] = "15m",
    max_message_size: Annotated[
        str, _flag("max-message-size", "SIZE", "The largest request or reply.")
    ] = "256Mi",
    max_requests: Annotated[
        int, _flag("max-requests", "N", "Requests in flight. One model gets up to half.")
    ] = 4096,
    max_requests_size: Annotated[
        str, _flag("max-requests-size", "SIZE", "Their size. Uploads and unread replies count too.")
    ] = "512Mi",
    max_streams: Annotated[
        int, _flag("max-streams", "N", "Open streams, those from peers included.")
    ] = 1024,
    max_connection_age: Annotated[
        str, _flag("max-connection-age", "TIME", "Then a client must reconnect. Default: never.")
    ] = "",
    max_wait: Annotated[
        str, _flag("max-wait", "TIME", "How long a request waits for a load.")
    ] = "5m",
    max_waiting: Annotated[int, _flag("max-waiting", "N", "Requests waiting for loads.")] = 1024,
    max_waiting_size: Annotated[
        str, _flag("max-waiting-size", "SIZE", "Their size together.")
    ] = "512Mi",
    idle_after: Annotated[
        str, _flag("idle-after", "TIME", "A drain drops on-demand copies idle for this long.")
    ] = "10m",
    scale_down_after: Annotated[
        str, _flag("scale-down-after", "TIME", "Quiet time before each surplus copy goes.")
    ] = "60s",
    rebalance_every: Annotated[
        str, _flag("rebalance-every", "TIME", "Between moves to an underused node.")
    ] = "30s",
    disk_cache: Annotated[
        str, _flag("disk-cache", "SIZE", "Disk for the files of unloaded copies.")
    ] = "10Gi",
    storage_config: Annotated[
        Path | None, _flag("storage-config", "DIR", "JSON files that storage_key names.")
    ] = None,
    download_stall_timeout: Annotated[
        str, _flag("download-stall-timeout", "TIME", "A download silent for this long fails.")
    ] = "60s",
    max_model_size: Annotated[
        str, _flag("max-model-size", "SIZE", "The most that one source may unpack to.")
    ] = "100Gi",
    admin_token: Annotated[
        str, _flag("admin-token", "TOKEN", "Changes then need it, and may come from anywhere.")
    ] = "",
    inference_token: Annotated[
        str, _flag("inference-token", "TOKEN", "Callers then need it. Not an admin right.")
    ] = "",
    allow_source: Annotated[
        list[str] | None, _flag("allow-source", "PREFIX", "Load only from here. Repeatable.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _flag("tls-cert", "FILE", "For gRPC and REST, and towards peers.")
    ] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "FILE", "Its key.")] = None,
    tls_ca: Annotated[
        Path | None, _flag("tls-ca", "FILE", "Signs the certificates of peers and clients.")
    ] = None,
    tls_client_auth: Annotated[
        bool, _flag("tls-client-auth", "", "Callers need a certificate too.")
    ] = False,
    tls_server_name: Annotated[
        str, _flag("tls-server-name", "NAME", "In peers' certificates. Default: their address.")
    ] = "",
    etcd_ca: Annotated[Path | None, _flag("etcd-ca", "FILE", "Signs etcd's certificate.")] = None,
    etcd_cert: Annotated[
        Path | None, _flag("etcd-cert", "FILE", "A client certificate for etcd.")
    ] = None,
    etcd_key: Annotated[Path | None, _flag("etcd-key", "FILE", "Its key.")] = None,
    etcd_user: Annotated[str, _flag("etcd-user", "NAME", "To log in to etcd.")] = "",
    etcd_password: Annotated[str, _flag("etcd-password", "TEXT", "That user's password.")] = "",
    log_level: Annotated[str, _flag("log-level", "LEVEL", ", ".join(_LEVELS) + ".")] = "info",
) -> None:
    """Run the sidecar beside a Triton started with --model-control-mode=explicit."""
    grpc_at = _parsed("listen", listen, Address.parse)
    triton_at = _parsed("triton", triton, Address.parse)
    settings = Settings(
        node_id=_parsed("node-id", node_id or socket.gethostname(), _name),
        listen=grpc_at,
        http_listen=_parsed("http-listen", http_listen, Address.parse),
        rest_listen=_parsed("rest-listen", rest_listen, Address.parse) if rest_listen else None,
        advertise=_parsed("advertise", advertise or listen, _reachable),
        transport=_parsed("transport", transport, _transport),
        etcd=_parsed("etcd", etcd, _endpoints),
        mesh=_parsed("mesh", mesh, _name),
        triton=triton_at,
        triton_metrics=_parsed(
            "triton-metrics", triton_metrics or str(triton_at._replace(port=8002)), Address.parse
        ),
        model_dir=model_dir.absolute(),
        memory_bytes=_size("memory", memory) if memory else host_memory.available_bytes(),
        gpu_memory_bytes=_parsed("gpu-memory", gpu_memory, _gpus) if gpu_memory else None,
        labels=_parsed("label", ",".join(label or ()), _labels),
        drain_timeout_s=_parsed("drain-timeout", drain_timeout, parse_duration),
        drain_linger_s=_parsed("drain-linger", drain_linger, parse_duration),
        max_loads=_positive("max-loads", max_loads),
        load_timeout_s=_time("load-timeout", load_timeout),
        disk_cache_bytes=_parsed("disk-cache", disk_cache, parse_size),
        storage_config=storage_config,
        download_stall_s=_time("download-stall-timeout", download_stall_timeout),
        max_model_bytes=_size("max-model-size", max_model_size),
        allowed_sources=_parsed("allow-source", ",".join(allow_source or ()), _prefixes),
        rights=Rights(admin_token.strip(), inference_token.strip()),
        tls=certificates("--tls-cert", TlsFiles(tls_ca, tls_cert, tls_key, tls_server_name)),
        tls_client_auth=tls_client_auth,
        etcd_access=Access(
            certificates("--etcd-cert", TlsFiles(etcd_ca, etcd_cert, etcd_key)),
            etcd_user,
            etcd_password,
        ),
        limits=Limits(
            message_bytes=min(_size("max-message-size", max_message_size), 2**31 - 2**20),
            requests=_positive("max-requests", max_requests),
            request_bytes=_size("max-requests-size", max_requests_size),
            streams=_positive("max-streams", max_streams),
            connection_age_s=_parsed(
                "max-connection-age", max_connection_age or "0", parse_duration
            ),
            wait_s=_parsed("max-wait", max_wait, parse_duration),
            waiting_requests=_positive("max-waiting", max_waiting),
            waiting_bytes=_size("max-waiting-size", max_waiting_size),
        ),
        policy=Policy(
            lease_ttl_s=_time("lease-ttl", lease_ttl),
            idle_after_s=_time("idle-after", idle_after),
            scale_down_after_s=_time("scale-down-after", scale_down_after),
            rebalance_every_s=_time("rebalance-every", rebalance_every),
        ),
    )
    plain_etcd = any(url.startswith("http:") for url in settings.etcd)
    for wrong, flag, why in (
        (log_level not in _LEVELS, "log-level", f"choose from {', '.join(_LEVELS)}"),
        (settings.tls and not tls_cert, "tls-ca", "it needs --tls-cert and --tls-key"),
        (tls_client_auth and not tls_ca, "tls-client-auth", "it needs --tls-ca"),
        (settings.etcd_access.tls and plain_etcd, "etcd", "certificates need https:// endpoints"),
        (bool(etcd_user) != bool(etcd_password), "etcd-user", "it goes with --etcd-password"),
        (admin_token == inference_token != "", "inference-token", "it must not be the admin token"),
        (not (admin_token + inference_token).isascii(), "admin-token", "tokens must be ASCII"),
    ):
        if wrong:
            raise typer.BadParameter(why, param_hint=f"--{flag}")
    raise typer.Exit(_serve(settings, log_level))


def _serve(settings: Settings, log_level: str) -> int:
    import uvloop

    from sidecar.app import CannotStart, Sidecar
    from sidecar.base import log, runtime

    async def serve() -> int:
        return await Sidecar(settings).run()

    log.configure(log_level, settings.node_id)
    runtime.tune()
    try:
        return uvloop.run(serve())
    except CannotStart as error:
        log.log.error(str(error))
    except Exception:
        log.log.exception("the sidecar has failed")
    return 1


def _parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"--{flag}") from None


def _positive(flag: str, value: N) -> N:
    if value <= 0:
        raise typer.BadParameter("it must be more than zero", param_hint=f"--{flag}")
    return value


def _size(flag: str, text: str) -> int:
    return _positive(flag, _parsed(flag, text, parse_size))


def _time(flag: str, text: str) -> float:
    return _positive(flag, _parsed(flag, text, parse_duration))


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}", text):
        raise ValueError(f"{text!r} may hold only letters, digits, '.', '_' and '-'")
    return text


def _reachable(text: str) -> Address:
    try:
        return Address.parse(text).reachable()
    except OSError:
        raise ValueError("this host's name does not resolve; say where peers reach it") from None


def _transport(text: str) -> Transport:
    if text not in tuple(Transport):
        raise ValueError(f"choose from {', '.join(Transport)}")
    return Transport(text)


def _endpoints(text: str) -> tuple[str, ...]:
    return tuple(parse_endpoint(url.strip()) for url in text.strip(", ").split(","))


def _prefixes(text: str) -> tuple[str, ...]:
    from sidecar.storage.fence import prefix_of

    return tuple(prefix_of(prefix.strip()) for prefix in text.split(",") if prefix.strip())


def _gpus(text: str) -> tuple[int, ...]:
    sizes = tuple(parse_size(size.strip()) for size in text.split(","))
    return sizes if any(sizes) else ()


def _labels(text: str) -> tuple[str, ...]:
    labels = {}
    for label in filter(None, map(str.strip, text.split(","))):
        key, equals, _ = label.partition("=")
        if not key or not equals:
            raise ValueError(f"{label!r} is not KEY=VALUE")
        labels[key] = label
    return tuple(sorted(labels.values()))
