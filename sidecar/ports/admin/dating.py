"""Makes every answer of the admin API say how old the node's view of the mesh is."""

from typing import Any

from mesh.freshness import Freshness
from sidecar.protocols.calls.errors import CallError
from sidecar.records import codec
from sidecar.records.view import View


def date(view: View, answer: Any) -> None:
    """Fills in a reply's `freshness`. An error gets the warning in its text, as "there is no such
    model" may be out of date too."""
    freshness = view.freshness
    if isinstance(answer, CallError):
        if not freshness.sound:
            answer.details += f"\nwarning: {freshness.warning}"
    elif "freshness" in answer.DESCRIPTOR.fields_by_name:
        codec.fill(answer.freshness, freshness)


def is_outdated(sent: Any, view: View) -> bool:
    """Whether a stream that last `sent` this reply owes another for the sake of its `freshness`."""
    return view.freshness.differs_from(codec.read(Freshness, sent.freshness))
