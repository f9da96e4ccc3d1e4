"""ModelStatistics, summed over the copies that are loaded now."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.request import unknown_model
from mesh.traffic.routing import Holder
from sidecar.front.router import Router, error_of
from sidecar.front.steps import Steps
from sidecar.protocols.calls import requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import Lost, Refused

_AT_ONCE = 16
_KEYS = ("name", "version", "batch_size", "type", "id")  # These tell entries apart.


async def gather(router: Router, steps: Steps, call: Call, every_model: Iterable[str]) -> bytes:
    """Sum the statistics. As in Triton, a model that is also a step counts its work in those
    ensembles too."""
    asked = call.model
    version = requests.parse(pb.ModelStatisticsRequest, call.payload).version
    total, counted = pb.ModelStatisticsResponse(), set[tuple[str, str]]()

    async def add(model: str, holder: Holder) -> None:
        payload = pb.ModelStatisticsRequest(name=model, version=version).SerializeToString()
        with suppress(Refused, Lost):  # A copy that has gone has taken its counts with it.
            reply = await router.ask(replace(call, model=model, payload=payload), holder)
            counts = pb.ModelStatisticsResponse.FromString(reply)
            names = {(holder.node, entry.name) for entry in counts.model_stats}
            for entry in counts.model_stats:
                entry.name = asked or model
            if not names & counted:  # Copies share the steps that are equal.
                counted.update(names)
                _add(total, counts)

    routes = [(m, router.route_for(call.caller, m)) for m in ([asked] if asked else every_model)]
    if asked and not (routes[0][1] or steps.ensembles(asked, call.caller)):
        raise error_of(unknown_model(asked))
    number = requests.version_in(version)
    copies = [(m, h) for m, route in routes if route for h in route.to_version(number).holders]
    copies += steps.copies(asked, call.caller)
    for start in range(0, len(copies), _AT_ONCE):
        await asyncio.gather(*(add(*copy) for copy in copies[start : start + _AT_ONCE]))
    total.model_stats.sort(key=lambda entry: (entry.name, entry.version))
    return bytes(total.SerializeToString())


def _add(total: Any, more: Any) -> None:
    for field, value in more.ListFields():
        mine = getattr(total, field.name)
        if field.name in _KEYS:
            setattr(total, field.name, value)
        elif isinstance(value, int):
            latest = field.name == "last_inference"
            setattr(total, field.name, max(mine, value) if latest else mine + value)
        elif isinstance(value, Message):
            mine.SetInParent()
            _add(mine, value)
        elif hasattr(value, "items"):
            for key, entry in value.items():
                _add(mine[key], entry)
        else:
            for entry in value:
                same = (
                    each for each in reversed(mine[-64:]) if _identity(each) == _identity(entry)
                )
                _add(next(same, None) or mine.add(), entry)


def _identity(entry: Any) -> list[object]:
    return [getattr(entry, key, None) for key in _KEYS]
