import pytest

from mesh.traffic.diagnosis import Evidence, Suspicion, Verdict, suspicion_of, verdict

UNKNOWN = "Request for unknown model: 'm__0badcafe' "
TRITONS_OWN = {
    UNKNOWN + "is not found": Suspicion.NOT_SERVING,
    UNKNOWN + "has no available versions": Suspicion.NOT_SERVING,
    UNKNOWN + "version 1 is not at ready state": Suspicion.NOT_SERVING,
    UNKNOWN + "version 9 is not found": None,
    "Server exiting": Suspicion.NOT_SERVING,
    "GRPC server is shutting down and has stopped accepting new requests.": Suspicion.NOT_SERVING,
    "[request id: a\nb] Exceeds maximum queue size": Suspicion.QUEUE_FULL,
    "in ensemble 'e', [request id: 1] Exceeds maximum queue size": Suspicion.QUEUE_FULL,
    "Stub process 'm_0' is not healthy.": Suspicion.PROCESS_DIED,
}


@pytest.mark.parametrize("text", TRITONS_OWN)
def test_words_choose_a_question_and_decide_nothing(text):
    suspicion = suspicion_of(text, may_be_refusal=True)
    assert suspicion is TRITONS_OWN[text]
    assert verdict(suspicion, Evidence()) is Verdict.UNCONFIRMED
    assert suspicion_of(text, may_be_refusal=False) in (None, Suspicion.PROCESS_DIED)


@pytest.mark.parametrize(
    ("suspicion", "evidence", "expected"),
    [
        (Suspicion.NOT_SERVING, Evidence(loaded=False), Verdict.UNLOADED),
        (Suspicion.NOT_SERVING, Evidence(live=False), Verdict.STOPPING),
        (Suspicion.QUEUE_FULL, Evidence(queue_limit=4, requests_ahead=4), Verdict.FULL),
        (Suspicion.QUEUE_FULL, Evidence(queue_limit=4, requests_ahead=3), Verdict.UNCONFIRMED),
        (Suspicion.QUEUE_FULL, Evidence(requests_ahead=99), Verdict.UNCONFIRMED),
        (Suspicion.PROCESS_DIED, Evidence(process_died=True), Verdict.BROKEN),
        (Suspicion.WORKER_DIED, Evidence(live=False), Verdict.LOST),
        (Suspicion.WORKER_DIED, Evidence(), Verdict.UNCONFIRMED),
    ],
)
def test_tritons_answer_decides(suspicion, evidence, expected):
    assert verdict(suspicion, evidence) is expected
