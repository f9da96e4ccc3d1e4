"""Builds the admin API's reports on a model's verdict, and on the revisions that it has had."""

from collections.abc import Iterable

from grpc import StatusCode

from mesh import changes, humanize, promotions
from mesh.fleet import Fleet
from mesh.spec import Spec
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records import codec


def require_verifiable(fleet: Fleet, specs: Iterable[Spec]) -> None:
    if why := next(filter(None, map(promotions.unverifiable, specs)), ""):
        raise CallError(StatusCode.INVALID_ARGUMENT, f"{why} Nothing was applied.")
    if why := changes.outdated_node(fleet, "verdicts"):
        raise CallError(StatusCode.FAILED_PRECONDITION, why)


def verdict_report(fleet: Fleet, model: str) -> pb.VerdictReport:
    spec, status, found = (
        fleet.specs[model],
        fleet.status(model),
        promotions.standing(fleet, model),
    )
    report = pb.VerdictReport(model=model, generation=spec.generation, revision=found.revision)
    report.result, report.reason = found.result, found.reason
    if found.new and found.old:
        codec.fill(report.new, found.new)
        codec.fill(report.old, found.old)
    if spec.limits and spec.limits.can_fail:
        report.min_requests = spec.limits.min_requests
        if status and status.watch and status.watched:
            report.watched_until = humanize.moment(status.watch.until)
    return report


def history(fleet: Fleet, model: str) -> list[pb.PastRevisionReport]:
    """Lists the revisions that a rollback can return to, and then those that were rolled back."""
    if (status := fleet.status(model)) is None:
        return []
    past = [
        pb.PastRevisionReport(
            id=each.id,
            source=each.recipe.source,
            commit=next((part.commit for part in each.parts), ""),
            at=humanize.moment(each.took_over_at) if each.took_over_at else "",
        )
        for each in status.past
    ]
    return past + [
        pb.PastRevisionReport(
            id=each.revision,
            source=each.source,
            at=humanize.moment(each.at),
            rolled_back=each.cause,
        )
        for each in reversed(status.rejected)
    ]
