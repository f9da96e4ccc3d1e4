"""The last step of a request: into a copy on this node, and back under the client's name."""

from functools import partial

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.diagnosis import Verdict
from sidecar.calls import requests, wire
from sidecar.calls.call import Call
from sidecar.calls.errors import CallError, Full, NotOpen, Refused
from sidecar.front.links import Link
from sidecar.front.sequence_starts import SequenceStarts
from sidecar.node.serving import CopyUse, Serving
from sidecar.triton.names import for_client

# The codes of Triton's refusals. An error in a stream has none.
_OF_REFUSALS = (StatusCode.NOT_FOUND, StatusCode.UNAVAILABLE, StatusCode.UNKNOWN)


class Host:
    def __init__(self, serving: Serving, triton: Link, starts: SequenceStarts) -> None:
        self.triton, self.use = triton, serving.use
        self._starts = starts

    async def call(self, call: Call, model: str, revision: str) -> bytes:
        if "/" in revision and call.method not in requests.INFERENCE:
            return await self._ask_step(call, model, *revision.split("/", 1))
        copy = self.use(call, model, revision)
        try:
            if copy.step:
                await self.take_turn(copy, call, model)
            reply = await self.triton.unary(
                call.method, call.payload, call.metadata, call.timeout_s(), copy.names[0]
            )
        except BaseException as error:
            raise await failed(error, copy, model, revision) from None
        copy.end()
        return _for_client(call.method, reply, model, revision, copy.names)

    async def _ask_step(self, call: Call, model: str, revision: str, step: str) -> bytes:
        copy = self.use(call, model, revision)
        try:
            names = wire.name_field(copy.name_of(step)), wire.name_field(step)
            reply = await self.triton.unary(
                call.method, call.payload, call.metadata, call.timeout_s(), names[0]
            )
        except BaseException as error:
            raise await failed(error, copy, model, revision) from None
        copy.end()
        return _for_client(call.method, reply, step, revision, names)

    async def take_turn(self, copy: CopyUse, call: Call, model: str) -> None:
        await copy.take_turn(partial(self._starts.announce, call, model))


async def failed(error: BaseException, copy: CopyUse, model: str, revision: str) -> BaseException:
    """End a use of a copy that has failed. Returns what to raise."""
    try:
        # Any other kind of error is the link's or this process's, and not Triton's.
        return await _reported(error, copy, model, revision) if type(error) is CallError else error
    finally:
        copy.end(error)


async def _reported(error: CallError, copy: CopyUse, model: str, revision: str) -> CallError:
    """Report Triton's error to the node. It becomes a refusal only if Triton confirms one."""
    details = for_client(error.details, model, revision)
    match await copy.report(error.details, may_be_refusal=error.code in _OF_REFUSALS):
        case Verdict.UNLOADED:
            return NotOpen(details)
        case Verdict.STOPPING:
            return Refused(details)
        case Verdict.FULL:
            return Full(details)
    return CallError(error.code, details)


def _for_client(
    method: str, reply: bytes, model: str, revision: str, names: tuple[bytes, bytes]
) -> bytes:
    match method:
        case "ModelConfig":
            return _config_for_client(reply, model, revision)
        case "ModelReady" | "ModelStatistics":
            return reply
    return wire.replaced(reply, *names)


def _config_for_client(reply: bytes, model: str, revision: str) -> bytes:
    response = pb.ModelConfigResponse.FromString(reply)
    config = response.config
    config.name = model
    for group in config.instance_group:
        group.name = for_client(group.name, model, revision)
    for step in config.ensemble_scheduling.step:
        step.model_name = for_client(step.model_name, model, revision)
    return bytes(response.SerializeToString())
