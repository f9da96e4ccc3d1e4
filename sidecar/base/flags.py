"""Settings that are declared once, as the fields of a dataclass, and read from flags.

    max_loads: int = flag("max-loads", COUNT, "Loads at a time on this node.", "4")

The command line, the environment variables and the manual's table are all made from `flags_of`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from sidecar.base.address import Address
from sidecar.base.units import parse_duration, parse_size

T = TypeVar("T")
U = TypeVar("U")


class SettingError(ValueError):
    def __init__(self, flag: str, why: object) -> None:
        super().__init__(str(why))
        self.flag = flag


@dataclass(frozen=True)
class ValueType(Generic[T]):
    metavar: str  # The value's name in --help.
    parse: Callable[[str], T]  # Raises `ValueError`.
    repeatable: bool = False  # The values of a repeated flag are joined with commas.

    def then(self, convert: Callable[[T], U]) -> "ValueType[U]":
        return ValueType(self.metavar, lambda text: convert(self.parse(text)), self.repeatable)

    def if_empty(self, value: U) -> "ValueType[T | U]":
        return ValueType(self.metavar, lambda text: self.parse(text) if text else value)


@dataclass(frozen=True)
class Flag:
    name: str
    type: ValueType[Any]
    about: str
    default: str | None = ""  # As a user would write it. None makes the flag required.

    @property
    def variable(self) -> str:
        return "TRITON_MESH_" + self.name.upper().replace("-", "_")


def flag(name: str, value_type: ValueType[T], about: str, default: str | None = "") -> T:
    """Declares a field that one flag sets."""
    return cast(T, group(lambda value: value, Flag(name, value_type, about, default)))


def group(build: Callable[..., T], *flags: Flag) -> T:
    """Declares a field whose value `build` makes from the values of several flags."""
    return cast(T, field(metadata={"build": build, "flags": flags}))


def flags_of(settings: Any) -> list[Flag]:
    return [flag for each in fields(settings) for flag in each.metadata["flags"]]


def read(settings: type[T], given: Mapping[str, object]) -> T:
    """`given` has the values of the flags that were set, by name. Raises `SettingError`."""

    def value_of(flag: Flag) -> Any:
        try:
            return flag.type.parse(str(given.get(flag.name, flag.default or "")))
        except ValueError as error:
            raise SettingError(flag.name, error) from None

    declared = (each.metadata for each in fields(cast(Any, settings)))
    return settings(*(each["build"](*map(value_of, each["flags"])) for each in declared))


def table(settings: Any) -> str:
    """The flags as a Markdown table."""
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for flag in flags_of(settings):
        default = "required" if flag.default is None else flag.default and f"`{flag.default}`"
        rows.append(f"| `--{flag.name}` | {default} | {flag.about} |")
    return "\n".join(rows) + "\n"


def _positive(value: Any) -> Any:
    if value <= 0:
        raise ValueError("it must be more than zero")
    return value


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _share(text: str) -> float:
    if not 0 <= (share := float(text)) <= 1:
        raise ValueError("it must be from 0 to 1")
    return share


def _package_index(url: str) -> str:
    """The error does not quote the address, which may hold a password."""
    if not re.fullmatch(
        r"https?://([^/\s@?#]*@)?[\w.\[\]:-]+(/[^\s@?#]*)?|file:///\S+", url := url.strip()
    ):
        raise ValueError(
            "write it like https://USER:PASSWORD@HOST/simple or file:///FOLDER, with any of "
            "@ / ? # in the password percent-encoded"
        )
    return url


SWITCH = ValueType("", lambda text: text == str(True))
COUNT_OR_ZERO = ValueType("N", _whole_number)
COUNT: ValueType[int] = COUNT_OR_ZERO.then(_positive)
SHARE = ValueType("SHARE", _share)
SIZE_OR_ZERO = ValueType("SIZE", parse_size)
SIZE: ValueType[int] = SIZE_OR_ZERO.then(_positive)
TIME_OR_ZERO = ValueType("TIME", parse_duration)
TIME: ValueType[float] = TIME_OR_ZERO.then(_positive)
ADDRESS = ValueType("HOST:PORT", Address.parse)
FILE = ValueType("FILE", Path).if_empty(None)
FOLDER = ValueType("DIR", Path)
PACKAGE_INDEX = ValueType("URL", _package_index).if_empty("")
