"""How many items the lists and objects of a request may have."""

from collections.abc import Sized
from typing import NamedTuple

from pydantic import BeforeValidator

MOST_CHOICES = 128


class _Limit(NamedTuple):
    most: int
    things: str

    def __str__(self) -> str:
        return f"may have at most {self.most:,} {self.things}"

    def check(self, given: object) -> object:
        """Check the length of a list, before any of its items is validated."""
        if isinstance(given, Sized) and not isinstance(given, str) and len(given) > self.most:
            raise ValueError(f"{self}, and has {len(given):,}")
        return given


KEYS = _Limit(128, "keys")
LIMITS = {
    "stop": _Limit(32, "words"),
    "prompt": _Limit(MOST_CHOICES, "prompts"),
    "messages": _Limit(10_000, "messages"),
    "input": _Limit(2048, "inputs"),
    "logit_bias": _Limit(1024, "tokens"),
    "stop_token_ids": _Limit(1024, "tokens"),
    "allowed_token_ids": _Limit(1024, "tokens"),
    "bad_words": _Limit(128, "words"),
    "tools": _Limit(1024, "tools"),
}

FEW_KEYS = BeforeValidator(KEYS.check)


def limit_of(field: str) -> BeforeValidator:
    return BeforeValidator(LIMITS[field].check)
