"""Builds the admin API's reports on models, revisions and nodes."""

from collections.abc import Mapping

from mesh import formats, humanize, packages, privacy, rejections
from mesh.changes import answering, canary_held, in_play, role_of, state_of
from mesh.fleet import Fleet, Slot
from mesh.footprint import sizing_in
from mesh.owners import Caller
from mesh.plan import retry
from mesh.spec import Spec
from mesh.state import NO_MEMORY, Copy, CopyState, Failure, Intent, ModelState, Node, Phase, Status
from mesh.tally import Tally
from sidecar.ports.admin.verdicts import verdict_report
from sidecar.protocols.pb import admin_pb2 as pb


def model_report(fleet: Fleet, name: str) -> pb.ModelReport:
    spec, status = fleet.specs[name], fleet.status(name)
    state, reason = state_of(fleet, name)
    report = pb.ModelReport(name=name, state=state, reason=reason, source=spec.recipe.source)
    report.manager = spec.manager.name if spec.manager else ""
    report.owner = spec.owner
    report.labels.update(dict(label.split("=", 1) for label in spec.labels))
    report.verdict.CopyFrom(verdict_report(fleet, name))
    if status is None:
        return report
    answered = status.generation == spec.generation
    report.serving_revision = serving.id if (serving := answering(fleet, name)) else ""
    if status.target and status.target.recipe == spec.recipe:
        report.target_revision, report.commit = status.target.id, status.target.parts[0].commit
    report.target_percent = 100 if status.proven else status.target_percent
    report.canary_held = canary_held(fleet, name)
    report.shadow_percent = status.shadow_percent
    report.wanted_copies = status.wanted
    report.copies.extend(_copies(fleet, status))
    if state not in (ModelState.READY, ModelState.IDLE):
        report.unserved_format = formats.unserved(status, fleet.nodes.values())
    if answered and status.failure:
        report.failure.CopyFrom(_failure(status.failure, spec))
    return report


def revision_reports(
    fleet: Fleet, name: str, tallies: Mapping[Slot, Tally]
) -> list[pb.RevisionReport]:
    status, reports = fleet.status(name), []
    for revision in in_play(fleet, name):
        ready = (c for c in fleet.copies(name) if c.state is CopyState.READY)
        report = pb.RevisionReport(
            id=revision.id,
            role=role_of(fleet, name, revision.id),
            source=revision.recipe.source,
            commit=next((part.commit for part in revision.parts), ""),
            packages=packages.pins(revision),
            ready_copies=sum(copy.revision == revision.id for copy in ready),
        )
        is_out = status and status.rolled_back and revision is status.target
        if is_out and status and (rejected := rejections.of(status, revision)) and rejected.new:
            report.requests, report.errors = rejected.new.requests, rejected.new.errors
            report.p95_s = rejected.new.p95_s
        elif tally := tallies.get((name, revision.id)):
            report.requests, report.errors = tally.requests, tally.errors
            report.mean_s = tally.mean_s
            report.p50_s, report.p95_s, report.p99_s = map(tally.quantile_s, (0.5, 0.95, 0.99))
        reports.append(report)
    return reports


def node_reports(fleet: Fleet, planner: str, caller: Caller) -> list[pb.NodeReport]:
    """The memory that is reserved is the whole, as it says how much room is left."""
    reports = [_node(fleet, node, node.phase, planner, caller) for node in fleet.nodes.values()]
    for lapse in fleet.lapsed.values():
        if lapse.node.phase is not Phase.GONE:
            reports.append(_node(fleet, lapse.node, "lapsed", planner, caller))
    return sorted(reports, key=lambda report: report.id)


def _copies(fleet: Fleet, status: Status) -> list[pb.CopyReport]:
    reports = [_copy(fleet, copy) for copy in fleet.copies(status.model)]
    for order in status.assignments:
        waits = order.intent is Intent.KEEP and order.node in fleet.nodes
        if waits and not fleet.copy(status.model, order.node, order.revision):
            reports.append(pb.CopyReport(node=order.node, revision=order.revision, state="pending"))
    return sorted(reports, key=lambda report: (report.node, report.revision))


def _copy(fleet: Fleet, copy: Copy) -> pb.CopyReport:
    order = fleet.ledger(copy.node).orders.get((copy.model, copy.revision))
    sizing = sizing_in(fleet, copy)
    return pb.CopyReport(
        node=copy.node,
        revision=copy.revision,
        state=copy.shown,
        reserved_bytes=copy.reserved.host_bytes,
        reserved_gpu_bytes=copy.reserved.gpu_bytes,
        memory_basis=sizing.basis() if sizing else None,
        gpu_memory_basis=sizing.gpu_basis() if sizing else None,
        grown_bytes=copy.growth.size_bytes if copy.growth else 0,
        growing=copy.is_growing,
        leaving=fleet.nodes[copy.node].phase is not Phase.SERVING
        or (order is not None and order.intent is not Intent.KEEP),
    )


def _failure(failure: Failure, spec: Spec) -> pb.FailureReport:
    scheduled = failure.next_try_at and not retry.spent(failure, spec.retry)
    return pb.FailureReport(
        cause=failure.cause,
        node=failure.node,
        at=humanize.moment(failure.at),
        attempts=failure.attempts,
        max_attempts=spec.retry.attempts,
        next_try_at=humanize.moment(failure.next_try_at) if scheduled else "",
        lasting=failure.lasting,
        rolled_back=failure.rolled_back,
    )


def _node(fleet: Fleet, node: Node, phase: str, planner: str, caller: Caller) -> pb.NodeReport:
    copies = fleet.ledger(node.id).copies.values()
    reserved = sum((copy.reserved for copy in copies), NO_MEMORY)
    return pb.NodeReport(
        id=node.id,
        address=node.address,
        phase=phase,
        triton_up=node.triton_up,
        planner=node.id == planner,
        labels=dict(label.split("=", 1) for label in node.labels),
        copies=len(privacy.visible(fleet, caller, (copy.model for copy in copies))),
        capacity_bytes=node.capacity.host_bytes,
        reserved_bytes=reserved.host_bytes,
        capacity_gpu_bytes=node.capacity.gpu_bytes,
        reserved_gpu_bytes=reserved.gpu_bytes,
        version=node.version,
        formats=node.formats,
        pool=node.pool,
        server=node.server_name,
        needs_restart=privacy.why_restart(fleet, caller, node),
        restarting=node.restarting,
        stuck=privacy.visible(fleet, caller, node.stuck),
        withheld_bytes=node.withheld.host_bytes,
        withheld_gpu_bytes=node.withheld.gpu_bytes,
        unmeasured=node.unmeasured,
    )
