"""Commands that only look."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, NoReturn

import typer
from google.protobuf.message import Message

from mesh import humanize
from sidecar.admin.client import AdminClient
from sidecar.cli.common import DEFAULT_SERVER, Model, Server, connected, fail, say, table
from sidecar.pb import admin_pb2 as pb

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_MODEL_COLUMNS = ("MODEL", "STATE", "COPIES", "REVISION", "NODES", "REASON")


def status(
    model: Annotated[str, typer.Argument(metavar="MODEL", show_default=False)] = "",
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Then print each change, until Ctrl-C.")
    ] = False,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Show each model's state and copies."""
    with connected(server) as client:
        if watch:
            _watch(client, [model] if model else [], as_json)
        reports = client.status(*filter(None, [model]))
    if as_json:
        _print_json("models", reports)
    elif not reports:
        say("No models yet. Add some with: triton-mesh apply -f FILE")
    else:
        table([_MODEL_COLUMNS, *map(_model, reports)])
        if model and reports[0].copies:
            say("")
            table([("NODE", "REVISION", "STATE", "MEMORY", "GPUS"), *map(_copy, reports[0].copies)])


def nodes(as_json: Json = False, server: Server = DEFAULT_SERVER) -> None:
    """Show each node's phase and memory."""
    with connected(server) as client:
        reports, size = client.nodes(), client.fleet_size()
    if as_json:
        _print_json("nodes", reports, size=size and asdict(size))
    else:
        header = ("NODE", "ADDRESS", "PHASE", "COPIES", "MEMORY", "GPUS", "LABELS", "NOTES")
        table([header, *map(_node, reports)])
        if size and size.reasons:  # Not in the table, which scripts read.
            wanted = humanize.count(size.wanted, "node")
            say(f"The planner would like {wanted}: {'; '.join(size.reasons)}.", err=True)


def explain(model: Model, server: Server = DEFAULT_SERVER) -> None:
    """Say why a model is where it is, and why each other node would take or refuse it."""
    with connected(server) as client:
        explanation = client.explain(model)
    say(explanation.headline)
    table(((line.node, line.text) for line in explanation.nodes), indent="  ")
    for note in explanation.notes:
        say(note)


def events(
    model: Annotated[str, typer.Argument(metavar="MODEL", show_default=False)] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Show the planner's recent decisions, and why it made them."""
    with connected(server) as client:
        recent = client.events(model)
    if as_json:
        _print_json("events", recent)
    else:
        rows = ((humanize.moment(e.at), e.model, e.act, e.reason) for e in recent)
        table([("TIME", "MODEL", "ACT", "REASON"), *rows])


def doctor(server: Server = DEFAULT_SERVER) -> None:
    """Check etcd, Triton, GPUs, peers and storage as the node at --server finds them."""
    with connected(server) as client:
        checks = client.diagnose()
    rows = []
    for check in checks:
        rows.append(("ok" if check.ok else "FAIL", check.name, check.finding))
        rows += [("", "", check.remedy)] if check.remedy else []
    table(rows)
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


def export(server: Server = DEFAULT_SERVER) -> None:
    """Print every spec as a model file that `apply` takes back. This is the backup."""
    from sidecar import modelfile

    with connected(server) as client:
        typer.echo(modelfile.write(client.export()), nl=False)


def _watch(client: AdminClient, models: list[str], as_json: bool) -> NoReturn:
    shown: dict[str, object] = {}
    widths = [16, 8, 6, 18, 16, 0]
    for number, update in enumerate(client.watch(models)):
        view = _plain if as_json else _model
        changed = [report for report in update.models if shown.get(report.name) != view(report)]
        deleted = [name for name in update.deleted if shown.pop(name, None)]
        shown.update({report.name: view(report) for report in changed})
        if as_json and (changed or deleted):
            typer.echo(json.dumps({"models": list(map(_plain, changed)), "deleted": deleted}))
        elif not as_json:
            gone = [(name, "deleted", "", "", "", "") for name in deleted]
            table(
                [*([] if number else [_MODEL_COLUMNS]), *map(_model, changed), *gone], widths=widths
            )
    fail(f"{client.server} has stopped")


def _model(report: pb.ModelReport) -> tuple[str, ...]:
    ready = [copy.node for copy in report.copies if copy.state == "ready"]
    revisions = dict.fromkeys(filter(None, (report.serving_revision, report.target_revision)))
    return (
        report.name,
        report.state,
        f"{len(ready)}/{report.wanted_copies}",
        "->".join(revisions) or "-",
        ",".join(dict.fromkeys(ready)) or "-",
        report.reason,
    )


def _copy(copy: pb.CopyReport) -> tuple[str, ...]:
    state = f"{copy.state}, leaving" if copy.leaving and copy.state == "ready" else copy.state
    memory = f"{humanize.size(copy.reserved_bytes)} {copy.memory_basis}"
    gpus = f"{_on_gpus(copy.reserved_gpu_bytes)} {copy.gpu_memory_basis}"
    return copy.node, copy.revision, state, memory.strip(), gpus.strip() or "-"


def _on_gpus(sizes: Sequence[int]) -> str:
    return ", ".join(f"{humanize.size(size)} on GPU {i}" for i, size in enumerate(sizes) if size)


def _node(node: pb.NodeReport) -> tuple[str, ...]:
    reserved = [*node.reserved_gpu_bytes, *[0] * len(node.capacity_gpu_bytes)]
    gpus = map(_of, reserved, node.capacity_gpu_bytes)
    notes = ["planner"] * node.planner + ["Triton is down"] * (not node.triton_up)
    notes += [f"needs a restart: {node.needs_restart}"] * bool(node.needs_restart)
    notes += ["restarting Triton"] * node.restarting
    notes += [f"stuck in Triton: {', '.join(node.stuck)}"] * bool(node.stuck)
    on_host = humanize.size(node.withheld_bytes) if node.withheld_bytes else ""
    withheld = (on_host, _on_gpus(node.withheld_gpu_bytes))
    notes += [f"{amount} withheld" for amount in withheld if amount]
    notes += ["host memory is not measured"] * node.unmeasured
    return (
        node.id,
        node.address,
        node.phase,
        str(node.copies),
        _of(node.reserved_bytes, node.capacity_bytes),
        ", ".join(gpus) or "-",
        ",".join(f"{key}={value}" for key, value in sorted(node.labels.items())) or "-",
        ", ".join(notes),
    )


def _of(used_bytes: int, total_bytes: int) -> str:
    return f"{humanize.size(used_bytes)} of {humanize.size(total_bytes)}"


def _print_json(key: str, reports: Sequence[Message], **more: object) -> None:
    typer.echo(json.dumps({key: [_plain(report) for report in reports], **more}, indent=2))


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps 64-bit integers as numbers, and every field."""
    if isinstance(value, Message):
        return {
            field.name: _plain(getattr(value, field.name))
            if not field.has_presence or value.HasField(field.name)
            else None
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(item) for item in value]
