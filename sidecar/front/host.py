"""The last step of a request: into a copy on this node, and back under the client's name."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.state import CopyState, Fault
from mesh.traffic.sequences import Step
from sidecar.calls import requests, wire
from sidecar.calls.call import Call, CallError, Full, NotOpen, Refused
from sidecar.front.links import Link
from sidecar.front.sequence_starts import Restarts
from sidecar.node.copy_manager import Keeper
from sidecar.node.local_copy import Resident
from sidecar.node.meter import Meter
from sidecar.triton.names import for_client

_STUB_DIED = re.compile(r"Stub process '(.*)_\d+_\d+' is not healthy")
_INFER, _READY = "ModelInfer", CopyState.READY
_NOT_USE = ("ModelReady", "ModelStatistics")  # Watching a model must not keep it loaded.


class Host:
    def __init__(self, keeper: Keeper, meter: Meter, triton: Link, restarts: Restarts) -> None:
        self.triton = triton
        self._keeper, self._meter, self._restarts = keeper, meter, restarts

    async def call(self, call: Call, model: str, revision: str) -> bytes:
        resident = self._keeper.residents.get((model, revision))
        stateless = resident is not None and not resident.sequences.idle_s
        if not (resident and stateless and resident.copy.state is _READY and call.method == _INFER):
            return await self._call_of_any_kind(call, model, revision)
        # Nearly every request comes this way. It is `admit`, less what does not apply.
        name, dial = wire.name_field(resident.name), self._meter.dial(model)
        resident.tokens.take()
        dial.start()
        try:
            reply = await self.triton.unary(
                _INFER, call.payload, call.metadata, call.timeout_s(), name
            )
        except CallError as error:
            raise judge(error, resident) from None
        finally:
            dial.end()
            resident.tokens.give_back()
        return wire.renamed(reply, resident.name, model)

    async def _call_of_any_kind(self, call: Call, model: str, revision: str) -> bytes:
        async with self.admit(call, model, revision) as resident:
            name = wire.name_field(resident.name)
            try:
                reply = await self.triton.unary(
                    call.method, call.payload, call.metadata, call.timeout_s(), name
                )
            except CallError as error:
                raise judge(error, resident) from None
        match call.method:
            case "ModelConfig":
                return _config_for_client(reply, model, revision)
            case "ModelReady" | "ModelStatistics":
                return reply
        return wire.renamed(reply, resident.name, model)

    @asynccontextmanager
    async def admit(self, call: Call, model: str, revision: str) -> AsyncIterator[Resident]:
        """Hold a token on a copy for one request, or refuse it before anything has run."""
        resident = self._keeper.residents.get((model, revision))
        step = requests.step_of(call) if resident and resident.sequences.idle_s else None
        if resident and step and not step.start:
            if resident.copy.problem or step.sequence not in resident.sequences:
                raise NotOpen(f"sequence {step.sequence!r} is not open on this copy")
        elif resident is None or resident.copy.state is not _READY:
            raise NotOpen(f"revision {revision} of {model} is not ready on this node")
        with resident.tokens:
            if call.method in _NOT_USE:
                yield resident
            elif step is None:
                with self._meter.dial(model):
                    yield resident
            else:
                with self._meter.dial(model), resident.sequences.running(step) as starting:
                    async with starting:
                        if step.start:
                            await self._start(call, resident, step)
                    yield resident

    def forget(self, call: Call, model: str, revision: str, age_s: float) -> None:
        if (resident := self._keeper.residents.get((model, revision))) and (
            step := requests.step_of(call)
        ):
            resident.sequences.forget(step.sequence, age_s)

    async def _start(self, call: Call, resident: Resident, step: Step) -> None:
        copy = resident.copy
        for other in self._keeper.residents.values():
            if other.copy.model == copy.model and other is not resident:
                other.sequences.forget(step.sequence, age_s=0.0)
        await self._restarts.announce(call, copy.model, copy.node, resident.sequences.idle_s)


def judge(error: CallError, resident: Resident) -> CallError:
    """Tell Triton's refusals from a model's errors by their text: a model can return any code."""
    if type(error) is not CallError:
        return error
    text, unknown = error.details, f"Request for unknown model: '{resident.name}' "
    details = for_client(text, resident.copy.model, resident.copy.revision)
    if unknown + "is not found" in text or unknown + "has no available versions" in text:
        resident.fail(Fault.LOST, "Triton no longer has it loaded")
        return NotOpen(details)
    if error.code in (StatusCode.UNAVAILABLE, StatusCode.UNKNOWN):  # A stream gives no code.
        if text.endswith("Exceeds maximum queue size"):
            return Full(details)
        if "Server is stopping" in text or text == "Server exiting":
            return Refused(details)
    if died := _STUB_DIED.search(text):
        helpers = [helper.partition("@")[0] for helper in resident.copy.helpers]
        if died[1].startswith(resident.name) or died[1] in helpers:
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
