"""`triton-mesh run`. Its flags are those that `sidecar.app.settings` declares."""

import inspect
import os
from typing import Annotated, Any

import typer

from sidecar.app.settings import Settings
from sidecar.base import flags
from sidecar.base.flags import SWITCH, Flag, SettingError


def run(**options: Any) -> None:
    """Run the sidecar beside a model server. A Triton needs --model-control-mode=explicit."""
    given = {
        name.replace("_", "-"): ",".join(value) if isinstance(value, list) else value
        for name, value in options.items()
        if value is not None
    }
    try:
        settings = flags.read(Settings, given)
    except SettingError as error:
        raise typer.BadParameter(str(error), param_hint=f"--{error.flag}") from None
    # numpy would start a thread for each core, for linear algebra that a sidecar never does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from sidecar.app.sidecar import serve  # Most of the start-up time. --help does without it.

    raise typer.Exit(serve(settings))


def _parameter(flag: Flag) -> inspect.Parameter:
    kind: Any = str
    default: Any = inspect.Parameter.empty if flag.default is None else flag.default
    if flag.type is SWITCH:
        kind, default = bool, False
    elif flag.type.repeatable:
        kind, default = list[str] | None, None
    option = typer.Option(
        f"--{flag.name}", metavar=flag.type.metavar or None, envvar=flag.variable, help=flag.about
    )
    name, annotation = flag.name.replace("-", "_"), Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


# typer makes a command's options from its signature.
_PARAMETERS = [_parameter(flag) for flag in flags.flags_of(Settings)]
run.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
run.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
