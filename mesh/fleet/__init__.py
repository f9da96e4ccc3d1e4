"""One node's picture of the mesh: the frozen records, indexed for the decisions that read them.

`keys` names the records, `picture` answers questions, and `updates` keeps the indexes in step.
"""

from mesh.fleet.keys import LASTING, OF_OWNERS, Change, Key, Kind, Record, key_of
from mesh.fleet.updates import LAPSED_KEPT_S, Fleet, Touched
from mesh.ledgers import Slot

__all__ = [
    "LAPSED_KEPT_S",
    "LASTING",
    "OF_OWNERS",
    "Change",
    "Fleet",
    "Key",
    "Kind",
    "Record",
    "Slot",
    "Touched",
    "key_of",
]
