"""What the commands that talk to a sidecar share: the connection, and how they print."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from sidecar.admin.client import AdminClient, AdminError
from sidecar.base.address import Address
from sidecar.base.log import printable
from sidecar.base.tls import Certificates, TlsFiles

DEFAULT_SERVER = "127.0.0.1:8033"
Server = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="TRITON_MESH_SERVER", help="Any sidecar.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL")]


@contextmanager
def connected(server: str) -> Iterator[AdminClient]:
    try:
        with AdminClient(server, *credentials(server)) as client:
            yield client
    except AdminError as error:
        fail(str(error))


def credentials(server: str) -> tuple[str, Certificates | None]:
    """The token and the certificates that the environment gives for calls to this server."""
    try:
        Address.parse(server)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--server") from None
    ca, cert, key = (
        Path(p) if (p := _variable(f"TLS_{n}")) else None for n in ("CA", "CERT", "KEY")
    )
    tls = certificates(
        "TRITON_MESH_TLS_CERT", TlsFiles(ca, cert, key, _variable("TLS_SERVER_NAME"))
    )
    return _variable("ADMIN_TOKEN") or _variable("INFERENCE_TOKEN"), tls


def certificates(named_by: str, files: TlsFiles) -> Certificates | None:
    try:
        return Certificates(files) if files.ca or files.cert or files.key else None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=named_by) from None


def _variable(name: str) -> str:
    return os.environ.get(f"TRITON_MESH_{name}", "").strip()


def say(text: str, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, text.split("\n"))), err=err)


def fail(message: str) -> NoReturn:
    say(message, err=True)
    raise typer.Exit(1)


def table(rows: Iterable[Sequence[str]], indent: str = "", widths: Sequence[int] = ()) -> None:
    """Plain columns, at least `widths` wide and never cut, so that grep and awk can read them."""
    rows = list(rows)
    needed = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = list(map(max, needed, widths or needed))
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say((indent + "  ".join(cells)).rstrip())
