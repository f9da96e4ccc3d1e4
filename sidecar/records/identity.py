"""Tells the store that a view was built from apart from a wiped or restored one.

The mesh's id is a random word, followed by the ids of the stores that this one was rebuilt from.
"""

import secrets
from enum import Enum, auto
from typing import NamedTuple

from sidecar.etcd.client import Compacted, Etcd, Rewound

_ANCESTORS_KEPT = 8


class Verdict(Enum):
    SAME = auto()
    HEIR = auto()  # Another store, but one that has been rebuilt from ours. Believe it.
    WIPED = auto()
    RESTORED = auto()


class Landmark(NamedTuple):
    """The last write that a view saw. A store with the same history has it too."""

    key: bytes
    revision: int


def succeeding(*ids: bytes) -> bytes:
    ancestors = [word for each in ids for word in each.split()][:_ANCESTORS_KEPT]
    return b" ".join((secrets.token_hex(8).encode(), *dict.fromkeys(ancestors)))


def compare(known: bytes, stored: bytes) -> Verdict:
    if not known or known == stored:
        return Verdict.SAME
    ours, theirs = known.split(), stored.split()
    if ours[0] in theirs:
        return Verdict.HEIR
    return Verdict.RESTORED if theirs and theirs[0] in ours else Verdict.WIPED


async def examine(etcd: Etcd, id_key: bytes, known: bytes, landmark: Landmark | None) -> Verdict:
    stored = await etcd.get(id_key)
    verdict = compare(known, stored.value if stored else b"")
    if verdict is not Verdict.SAME or not known or landmark is None:
        return verdict
    try:
        found = await etcd.get(*landmark)
    except Rewound:
        return Verdict.RESTORED
    except Compacted:
        return Verdict.SAME  # It has gone far past that point.
    return Verdict.SAME if found and found.mod_revision == landmark.revision else Verdict.RESTORED
