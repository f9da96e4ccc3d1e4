"""What the commands that talk to a sidecar share: the connection, and how they print."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from sidecar.base.flags import ADDRESS, TIME, ValueType
from sidecar.base.terminal import printable
from triton_mesh import Freshness, Mesh, MeshError
from triton_mesh._connection import DEFAULT_SERVER as DEFAULT_SERVER
from triton_mesh._connection import tls_in_environment

T = TypeVar("T")
Server = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="TRITON_MESH_SERVER", help="Any sidecar.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL")]
Models = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL...", help="Names, or globs in quotes.")
]
Selector = Annotated[
    str, typer.Option("--selector", "-l", metavar="LABELS", help="As in team=ads,tier!=free.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also a model that a Kubernetes object manages.")
]


_freshness: ContextVar[Freshness | None] = ContextVar("freshness", default=None)


@contextmanager
def connected(server: str) -> Iterator[Mesh]:
    """Connects a command. If its answers come from a stale view, it says so on standard error, and
    `print_json` adds the latest answer's `freshness` to each document."""
    told = Freshness()

    def note(freshness: Freshness) -> None:
        nonlocal told
        _freshness.set(freshness)
        if freshness.differs_from(told):
            told, again = freshness, "note: the view is up to date again"
            say(again if freshness.sound else f"warning: {freshness.warning}", err=True)

    check_connection(server)
    _freshness.set(None)
    try:
        with Mesh(server, on_freshness=note) as mesh:
            yield mesh
    except MeshError as error:
        fail(str(error))


def check_connection(server: str) -> None:
    """Reports a bad address or unusable certificates as a usage error, which exits with 2."""
    parsed(ADDRESS, server, "--server")
    try:
        tls_in_environment().load()
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="TRITON_MESH_TLS_CERT") from None


def parsed(value_type: ValueType[T], text: str, flag: str | None = None) -> T:
    try:
        return value_type.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


Wait = Annotated[bool, typer.Option("--wait", help="Until it serves; exit 1 if it cannot.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="TIME", parser=partial(parsed, TIME), help="Wait, but no longer."),
]


def print_json(document: Any, indent: int | None = 2) -> None:
    """Prints a dict or a result as one JSON object."""
    fields = document if isinstance(document, dict) else asdict(document)
    typer.echo(json.dumps({**fields, "freshness": _freshness.get()}, indent=indent, default=asdict))


def say(text: str, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, text.split("\n"))), err=err)


def fail(message: str) -> NoReturn:
    say(message, err=True)
    raise typer.Exit(1)


def table(rows: Iterable[Sequence[str]], indent: str = "", widths: Sequence[int] = ()) -> None:
    """Prints plain columns that grep and awk can read: at least `widths` wide, and never cut."""
    rows = list(rows)
    needed = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = list(map(max, needed, widths or needed))
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say((indent + "  ".join(cells)).rstrip())
