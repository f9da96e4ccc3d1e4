"""Reads the server's metrics, and each GPU's memory in them."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from mesh.memory.devices import Gauge
from sidecar.base.address import Address

_TIMEOUT_S = 2.0
_TOTAL, _USED = "nv_gpu_memory_total_bytes", "nv_gpu_memory_used_bytes"


class MetricsAway(Exception):
    def __init__(self, metrics: Address) -> None:
        super().__init__(f"cannot read Triton's metrics at {metrics}")


async def exposition(metrics: Address) -> str:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as session,
            session.get(f"http://{metrics}/metrics", raise_for_status=True) as reply,
        ):
            return await reply.text(errors="replace")
    except (aiohttp.ClientError, TimeoutError, ValueError):
        raise MetricsAway(metrics) from None


async def read(metrics: Address) -> dict[str, Gauge]:
    try:
        return parsed(await exposition(metrics))
    except (ValueError, OverflowError):
        raise MetricsAway(metrics) from None


def parsed(exposition: str) -> dict[str, Gauge]:
    """Returns each GPU's memory by its UUID."""
    # Each model adds dozens of series, which would take far longer to parse than these.
    lines = (line for line in exposition.splitlines() if line.startswith((_TOTAL, _USED)))
    values = {
        (sample.name, sample.labels.get("gpu_uuid", "")): int(sample.value)
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
    }
    return {
        uuid: Gauge(total_bytes, values.get((_USED, uuid), 0))
        for (name, uuid), total_bytes in values.items()
        if name == _TOTAL
    }
