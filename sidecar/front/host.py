"""The last step of a request: into a copy on this node, and back under the client's name."""

import re

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.state import CopyState, Fault
from sidecar.front import wire
from sidecar.front.calls import Call, CallError, Full, Refused
from sidecar.front.links import Link
from sidecar.node.keeper import Keeper
from sidecar.node.meter import Meter
from sidecar.node.resident import Resident
from sidecar.triton.names import for_client

_STUB_DIED = re.compile(r"Stub process '(.*)_\d+_\d+' is not healthy")


class Host:
    def __init__(self, keeper: Keeper, meter: Meter, triton: Link) -> None:
        self._keeper, self._meter, self._triton = keeper, meter, triton

    async def call(self, call: Call, model: str, revision: str) -> bytes:
        resident = self._keeper.residents.get((model, revision))
        if resident is None or resident.copy.state is not CopyState.READY:
            raise Refused(f"revision {revision} of {model} is not ready on this node")
        payload = call.payload + wire.field(wire.NAME, resident.name.encode())
        with resident.tokens, self._meter.dial(model):
            try:
                reply = await self._triton.unary(
                    call.method, payload, call.metadata, call.timeout_s()
                )
            except CallError as error:
                raise _judge(error, resident) from None
        if call.method == "ModelConfig":
            return _config_for_client(reply, model, revision)
        return reply if call.method == "ModelReady" else wire.renamed(reply, resident.name, model)


def _judge(error: CallError, resident: Resident) -> CallError:
    """Tell Triton's refusals from a model's errors by their text: a model can return any code."""
    if type(error) is not CallError:
        return error
    text, unknown = error.details, f"Request for unknown model: '{resident.name}' "
    details = for_client(text, resident.copy.model, resident.copy.revision)
    if unknown + "is not found" in text or unknown + "has no available versions" in text:
        resident.fail(Fault.LOST, "Triton no longer has it loaded")
        return Refused(details)
    if error.code is StatusCode.UNAVAILABLE:
        if text.endswith("Exceeds maximum queue size"):
            return Full(details)
        if "Server is stopping" in text or text == "Server exiting":
            return Refused(details)
    if (died := _STUB_DIED.search(text)) and error.code is StatusCode.INTERNAL:
        if died[1].startswith(resident.name):
            resident.fail(Fault.LOST, "the model's process has died")
    return CallError(error.code, details)


def _config_for_client(reply: bytes, model: str, revision: str) -> bytes:
    response = pb.ModelConfigResponse.FromString(reply)
    config = response.config
    config.name = model
    for group in config.instance_group:
        group.name = for_client(group.name, model, revision)
    for step in config.ensemble_scheduling.step:
        step.model_name = for_client(step.model_name, model, revision)
    return bytes(response.SerializeToString())
