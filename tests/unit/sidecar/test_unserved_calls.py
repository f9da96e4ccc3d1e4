"""Which failed calls the entry node counts, because no copy has."""

import pytest
from grpc import StatusCode

from mesh.spec import Recipe, Spec
from mesh.traffic.routing import Holder
from sidecar.front.delivery import Delivery
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.errors import CallError, TooLarge, no_room
from tests.support.entry import entry_to

NO_COPY = CallError(StatusCode.UNAVAILABLE, "m had no ready copy")


def counted(error, envelope=None, model="m", **delivery):
    entry, noted = entry_to(None, 1000, 1000), []
    entry.specs["m"] = Spec("m", Recipe("m"))
    entry.note_unserved = lambda model, _: noted.append(model)
    admission = entry.admit(envelope or Envelope(method="ModelInfer"))
    admission.work = Delivery(None, admission.received(b"", model), None, None)
    vars(admission.work).update(delivery)
    admission.count(error)
    admission.close(error)
    return noted


@pytest.mark.parametrize(
    "error", [NO_COPY, no_room("too many"), CallError(StatusCode.DEADLINE_EXCEEDED, "late")]
)
def test_a_call_that_the_mesh_fails_counts_once(error):
    assert counted(error) == ["m"]


def test_a_call_that_a_copy_or_another_node_counts_does_not():
    assert counted(NO_COPY, holder=Holder("b", "b:8033", "r1")) == []
    assert counted(NO_COPY, queue_was_full=True) == []
    assert counted(NO_COPY, Envelope(method="ModelInfer", hop="r1")) == []


def test_a_callers_mistake_or_a_question_about_the_model_does_not():
    assert counted(TooLarge("the request is too large")) == []
    assert counted(CallError(StatusCode.INVALID_ARGUMENT, "no such sequence")) == []
    assert counted(NO_COPY, model="unknown") == []
    assert counted(NO_COPY, Envelope(method="ModelConfig")) == []
