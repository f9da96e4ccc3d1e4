"""Reads each GPU's memory from Triton's metrics."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from mesh.memory.devices import Gauge
from sidecar.base.address import Address

_TIMEOUT_S = 2.0
_TOTAL, _USED = "nv_gpu_memory_total_bytes", "nv_gpu_memory_used_bytes"


class MetricsAway(Exception):
    pass


async def read(metrics: Address) -> dict[str, Gauge]:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as session,
            session.get(f"http://{metrics}/metrics", raise_for_status=True) as reply,
        ):
            return parsed(await reply.text())
    except (aiohttp.ClientError, TimeoutError, ValueError, OverflowError):
        raise MetricsAway(f"cannot read Triton's metrics at {metrics}") from None


def parsed(exposition: str) -> dict[str, Gauge]:
    """By UUID."""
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
