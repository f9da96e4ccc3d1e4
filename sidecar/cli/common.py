"""What the commands that talk to a sidecar share: the connection, and how they print."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from sidecar.admin.client import AdminClient, AdminError
from sidecar.settings import Address

DEFAULT_SERVER = "127.0.0.1:8033"
Server = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="TRITON_MESH_SERVER", help="Any sidecar.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL")]

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@contextmanager
def connected(server: str) -> Iterator[AdminClient]:
    try:
        Address.parse(server)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--server") from None
    try:
        with AdminClient(server, os.environ.get("TRITON_MESH_ADMIN_TOKEN", "").strip()) as client:
            yield client
    except AdminError as error:
        fail(str(error))


def say(text: str, err: bool = False) -> None:
    """A model's error text may hold anything, so control characters are shown, not obeyed."""
    typer.echo(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), err=err)


def fail(message: str) -> NoReturn:
    say(message, err=True)
    raise typer.Exit(1)


def table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Plain columns that are never cut or wrapped, so that grep and awk can read them."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say((indent + "  ".join(cells)).rstrip())
