"""Measures one contestant in one case, and refuses any figure that is not of real inference."""

import random
from collections.abc import Sequence
from contextlib import suppress
from statistics import median, quantiles
from typing import Any, NamedTuple

from tritonclient.grpc import service_pb2 as pb

from benchmarks.hop_contestants import Contestant
from sidecar.base import channels
from sidecar.local.process import wait_until
from sidecar.local.traffic import client
from tests.support import h2load
from tests.support.processes import cpu_s, memory_bytes


class WrongReplies(Exception):
    pass


class Case(NamedTuple):
    title: str
    size_bytes: int
    in_flight: int
    requests: int


class Figures(NamedTuple):
    cpu_s: float  # Per request.
    per_second: float
    p50_s: float
    p99_s: float
    memory_bytes: float


Results = dict[Case, dict[str, Figures]]


def measure(contestant: Contestant, case: Case) -> Figures:
    tensor = random.randbytes(case.size_bytes)
    request = pb.ModelInferRequest(model_name=contestant.model, raw_input_contents=[tensor])
    request.inputs.add(name="IN", datatype="UINT8", shape=[len(tensor)])
    message = request.SerializeToString()
    warm_up = max(case.requests // 10, case.in_flight)

    counted = _inferences(contestant)
    reply = _checked_reply(contestant, message, tensor)
    h2load.run(contestant.address, message, warm_up, case.in_flight)
    before_s = sum(map(cpu_s, contestant.pids))
    run = h2load.run(contestant.address, message, case.requests, case.in_flight)
    spent_s = sum(map(cpu_s, contestant.pids)) - before_s

    if run.data_bytes != (due := case.requests * len(h2load.framed(reply))):
        raise WrongReplies(f"{contestant.name} sent {run.data_bytes} bytes of replies, not {due}")
    _check_count(contestant, counted + 1 + warm_up + case.requests)
    percentiles = quantiles(run.waits_s, n=100, method="inclusive")
    resident = sum(map(memory_bytes, contestant.pids))
    return Figures(
        spent_s / case.requests, run.per_second, percentiles[49], percentiles[98], resident
    )


def medians(rounds: Sequence[Figures]) -> Figures:
    return Figures(*map(median, zip(*rounds, strict=True)))


def _checked_reply(contestant: Contestant, message: bytes, tensor: bytes) -> bytes:
    with channels.connect_blocking(contestant.address, None) as channel:
        infer: Any = channel.unary_unary(h2load.MODEL_INFER)
        reply: bytes = infer(message, timeout=60)
    decoded = pb.ModelInferResponse.FromString(reply)
    if (decoded.model_name, list(decoded.raw_output_contents)) != (contestant.model, [tensor]):
        raise WrongReplies(f"{contestant.name} did not echo the tensor as {contestant.model}")
    return reply


def _check_count(contestant: Contestant, due: int) -> None:
    with suppress(TimeoutError):  # Triton counts a request after it has replied.
        wait_until(lambda: _inferences(contestant) >= due, 2)
    if (counted := _inferences(contestant)) != due:
        raise WrongReplies(f"behind {contestant.name}, Triton ran {counted} inferences, not {due}")


def _inferences(contestant: Contestant) -> int:
    with client(contestant.triton) as triton:
        return int(triton.get_inference_statistics(contestant.copy).model_stats[0].inference_count)
