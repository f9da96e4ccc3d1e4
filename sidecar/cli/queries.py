"""Commands that only look."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from google.protobuf.message import Message

from mesh import words
from sidecar.cli.common import DEFAULT_SERVER, Model, Server, connected, say, table
from sidecar.pb import admin_pb2 as pb

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    model: Annotated[str, typer.Argument(metavar="[MODEL]", show_default=False)] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Show each model's state and copies."""
    with connected(server) as client:
        reports = client.status(*filter(None, [model]))
    if as_json:
        _print_json("models", reports)
    elif not reports:
        say("No models yet. Add some with: triton-mesh apply -f FILE")
    else:
        table([("MODEL", "STATE", "COPIES", "REVISION", "NODES", "REASON"), *map(_model, reports)])
        if model and reports[0].copies:
            say("")
            table([("NODE", "REVISION", "STATE", "MEMORY", "GPUS"), *map(_copy, reports[0].copies)])


def nodes(as_json: Json = False, server: Server = DEFAULT_SERVER) -> None:
    """Show each node's phase and memory."""
    with connected(server) as client:
        reports = client.nodes()
    if as_json:
        _print_json("nodes", reports)
    else:
        header = ("NODE", "ADDRESS", "PHASE", "COPIES", "MEMORY", "GPUS", "LABELS", "NOTES")
        table([header, *map(_node, reports)])


def explain(model: Model, server: Server = DEFAULT_SERVER) -> None:
    """Say why a model is where it is, and why each other node would take or refuse it."""
    with connected(server) as client:
        explanation = client.explain(model)
    say(explanation.headline)
    table(((line.node, line.text) for line in explanation.nodes), indent="  ")


def export(server: Server = DEFAULT_SERVER) -> None:
    """Print every spec as a model file that `apply` takes back. This is the backup."""
    from sidecar import modelfile

    with connected(server) as client:
        typer.echo(modelfile.write(client.export()), nl=False)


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
    gpus = ", ".join(map(words.size, copy.reserved_gpu_bytes)) or "-"
    return copy.node, copy.revision, state, words.size(copy.reserved_bytes), gpus


def _node(node: pb.NodeReport) -> tuple[str, ...]:
    reserved = [*node.reserved_gpu_bytes, *[0] * len(node.capacity_gpu_bytes)]
    gpus = map(_of, reserved, node.capacity_gpu_bytes)
    notes = ["planner"] * node.planner + ["Triton is down"] * (not node.triton_up)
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
    return f"{words.size(used_bytes)} of {words.size(total_bytes)}"


def _print_json(key: str, reports: Sequence[Message]) -> None:
    typer.echo(json.dumps({key: [_plain(report) for report in reports]}, indent=2))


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
