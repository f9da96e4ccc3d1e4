"""Describes the owners that a caller may see. Every figure is a running total, so the cost does
not depend on how many models they have."""

from typing import NamedTuple

from mesh import privacy
from mesh.fleet import Fleet
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices
from sidecar.ports.page.model_index import ModelIndex
from sidecar.ports.page.models import Json
from sidecar.ports.page.traffic import FleetTraffic


class _Bar(NamedTuple):
    name: str
    reserved_bytes: int
    quota_bytes: int | None


async def fullest_first(fleet: Fleet, index: ModelIndex, caller: Caller) -> list[str]:
    """Owners with a blocked model come first. Use counts in tenths, so that rows keep still."""

    def rank(name: str) -> tuple[bool, int, str]:
        limited = (bar for bar in _bars(fleet, name) if bar.quota_bytes is not None)
        tenths = (10 * bar.reserved_bytes // (bar.quota_bytes or 1) for bar in limited)
        return not index.limited[name], -max(tenths, default=0), name

    names = {*fleet.owners, *fleet.owners_with_models()} - {""}
    seen = (name for name in names if privacy.may_see_owner(fleet, caller, name))
    return [name for *_, name in sorted(await in_slices(seen, rank))]


def row(fleet: Fleet, name: str, index: ModelIndex, traffic: FleetTraffic) -> Json:
    owner = fleet.owner(name)
    return {
        "name": name,
        "models": len(fleet.models_of(name)),
        "limited": index.limited[name],
        "requests": traffic.requests_by_owner[name],
        "share": owner.share,
        "private": owner.private,
        "bars": [bar._asdict() for bar in _bars(fleet, name)],
    }


def _bars(fleet: Fleet, name: str) -> list[_Bar]:
    owner, reserved = fleet.owner(name), fleet.reserved_by(name)
    bars = [_Bar("host", reserved.host_bytes, owner.memory_bytes)]
    if reserved.on(0) or owner.gpu_memory_bytes is not None:
        bars.append(_Bar("GPU", reserved.on(0), owner.gpu_memory_bytes))
    return bars
