"""Settings that are declared once, in annotations, and read from flags.

    max_loads: Annotated[Count, Flag("max-loads", "Loads at a time on this node.", 4)]

The type says how the flag's text is validated, by pydantic. The command line, the environment
variables and the manual's table are all made from `flags_of`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, PlainValidator, TypeAdapter, ValidationError

from sidecar.base.units import parse_duration, parse_size

T = TypeVar("T")


class SettingError(ValueError):
    def __init__(self, flag: str, why: object) -> None:
        super().__init__(str(why))
        self.flag = flag


@dataclass(frozen=True)
class Metavar:
    """What help calls a value of this type."""

    name: str


@dataclass(frozen=True)
class Flag:
    name: str
    about: str
    default: str | int | bool = ""  # As a user would give it. Empty is not given.
    otherwise: Callable[[Mapping[str, Any]], Any] | None = None  # From the values before it.
    required: bool = False
    repeatable: bool = False  # Its values are joined with commas.
    metavar: str = ""  # Filled in from the type.

    @property
    def variable(self) -> str:
        return "TRITON_MESH_" + self.name.upper().replace("-", "_")


@dataclass(frozen=True)
class Group:
    """A value that `build` makes of several flags, which are its parameters."""

    build: Callable[..., Any]


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError("it must be more than zero")
    return value


Count = Annotated[int, AfterValidator(_positive), Metavar("N")]
SizeOrZero = Annotated[int, PlainValidator(parse_size), Metavar("SIZE")]
Size = Annotated[SizeOrZero, AfterValidator(_positive)]
TimeOrZero = Annotated[float, PlainValidator(parse_duration), Metavar("TIME")]
Time = Annotated[TimeOrZero, AfterValidator(_positive)]
File = Annotated[
    Path | None, PlainValidator(lambda text: Path(text) if text else None), Metavar("FILE")
]


def flags_of(build: Callable[..., Any]) -> Iterator[Flag]:
    for _, hint, declared in _declared(build):
        if isinstance(declared, Group):
            yield from flags_of(declared.build)
        else:
            metavars = [each.name for each in hint.__metadata__ if isinstance(each, Metavar)]
            yield replace(declared, metavar="".join(metavars[-1:]))


def read(build: Callable[..., T], given: Mapping[str, Any]) -> T:
    """`given` has the values of the flags that were set, by name. Raises `SettingError`."""
    values: dict[str, Any] = {}
    for name, hint, declared in _declared(build):
        if isinstance(declared, Group):
            values[name] = read(declared.build, given)
            continue
        value = given.get(declared.name, declared.default)
        if value == "" and declared.otherwise:
            value = declared.otherwise(values)
        try:
            values[name] = TypeAdapter(hint).validate_python(value)
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise SettingError(declared.name, why) from None
    return build(**values)


def table(build: Callable[..., Any]) -> str:
    """In Markdown."""
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for flag in flags_of(build):
        default = "required" if flag.required else f"`{flag.default}`" if flag.default else ""
        rows.append(f"| `--{flag.name}` | {default} | {flag.about} |")
    return "\n".join(rows) + "\n"


def _declared(build: Callable[..., Any]) -> Iterator[tuple[str, Any, Flag | Group]]:
    for name, parameter in inspect.signature(build).parameters.items():
        hint = parameter.annotation
        [declared] = [each for each in hint.__metadata__ if isinstance(each, Flag | Group)]
        yield name, hint, declared
