"""Checks that Triton was started as the mesh needs, and finds out what GPUs it has."""

import secrets

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from sidecar.base.address import Address
from sidecar.base.log import log
from sidecar.triton.control import Triton, TritonAway, TritonError
from sidecar.triton.repository import Repository

_GPU_SHARE = 0.9  # The rest is for CUDA's context and Triton's own pools.


class Misconfigured(TritonError):
    pass


async def verify(triton: Triton, repository: Repository) -> None:
    name = f"triton-mesh-probe-{secrets.token_hex(4)}"
    try:
        await triton.ask_to_unload(name)
    except TritonAway:
        raise
    except TritonError as error:
        if "not allowed" in str(error):
            raise Misconfigured(
                f"Triton at {triton.address} is not in explicit mode. "
                "Start it with --model-control-mode=explicit."
            ) from None
    probe = repository.root / name
    probe.mkdir()
    try:
        listed = name in await triton.index()
    finally:
        probe.rmdir()
    if not listed:
        raise Misconfigured(
            f"Triton at {triton.address} serves another folder than {repository.root}. "
            "Its --model-repository and the sidecar's --model-dir must be the same folder."
        )


async def gpu_capacity(metrics: Address) -> tuple[int, ...]:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3)) as session,
            session.get(f"http://{metrics}/metrics", raise_for_status=True) as reply,
        ):
            return gpus_in(await reply.text())
    except (aiohttp.ClientError, TimeoutError, ValueError):
        log.warning(
            "assuming that there is no GPU",
            cause=f"cannot read Triton's metrics at {metrics}. "
            "If there is one, set --triton-metrics or --gpu-memory.",
        )
        return ()


def gpus_in(exposition: str) -> tuple[int, ...]:
    totals = [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == "nv_gpu_memory_total_bytes"
    ]
    # The metrics name GPUs by UUID and not by index, so all count as the smallest.
    return tuple(int(min(totals) * _GPU_SHARE) for _ in totals)
