"""The types of value that several requests share."""

from typing import Annotated, TypeGuard

from pydantic import Discriminator, Field, PlainValidator, Tag


def whole(least: int, most: int = 2**31 - 1) -> PlainValidator:
    def check(given: object) -> int:
        if _is_number(given) and least <= given <= most and given == int(given):
            return int(given)
        raise ValueError(f"must be a whole number from {least:,} to {most:,}")

    return PlainValidator(check)


def number(least: int, most: int, above: bool = False) -> PlainValidator:
    """If it must be `above` the least, it may not equal that."""

    def check(given: object) -> float:
        if _is_number(given) and least <= given <= most and not (above and given == least):
            return float(given)
        span = f"above {least} and at most" if above else f"from {least} to"
        raise ValueError(f"must be a number {span} {most:,}")

    return PlainValidator(check)


def _is_number(given: object) -> TypeGuard[float]:
    return type(given) in (int, float)


Count = Annotated[int, whole(1)]
Natural = Annotated[int, whole(0)]
Alternatives = Annotated[int, whole(0, 20)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(max_length=1024)]

# A field that takes one value or a list is validated as only one of them, so its error fits. These
# tags appear in the error's place, from which they are removed.
ONE, LIST = Tag("(one)"), Tag("(list)")
ONE_OR_LIST = Discriminator(lambda given: (LIST if isinstance(given, list) else ONE).tag)
TO_FIRST_FLAW = Field(fail_fast=True)
