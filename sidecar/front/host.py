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
from sidecar.front.sequence_starts import SequenceStarts
from sidecar.node.copy_manager import CopyManager
from sidecar.node.local_copy import LocalCopy
from sidecar.node.meter import Meter
from sidecar.triton.names import for_client

_STUB_DIED = re.compile(r"Stub process '(.*)_\d+_\d+' is not healthy")
_INFER, _READY = "ModelInfer", CopyState.READY
_NOT_USE = ("ModelReady", "ModelStatistics")  # Watching a model must not keep it loaded.


class Host:
    def __init__(
        self, copies: CopyManager, meter: Meter, triton: Link, restarts: SequenceStarts
    ) -> None:
        self.triton = triton
        self._copies, self._meter, self._restarts = copies, meter, restarts

    async def call(self, call: Call, model: str, revision: str) -> bytes:
        local = self._copies.local_copies.get((model, revision))
        stateless = local is not None and not local.sequences.idle_s
        if not (local and stateless and local.copy.state is _READY and call.method == _INFER):
            return await self._call_of_any_kind(call, model, revision)
        # Nearly every request comes this way. It is `admit`, less what does not apply.
        name, counter = wire.name_field(local.name), self._meter.counter(model)
        local.tokens.take()
        counter.start()
        try:
            reply = await self.triton.unary(
                _INFER, call.payload, call.metadata, call.timeout_s(), name
            )
        except CallError as error:
            raise judge(error, local) from None
        finally:
            counter.end()
            local.tokens.give_back()
        return wire.renamed(reply, local.name, model)

    async def _call_of_any_kind(self, call: Call, model: str, revision: str) -> bytes:
        async with self.admit(call, model, revision) as local:
            name = wire.name_field(local.name)
            try:
                reply = await self.triton.unary(
                    call.method, call.payload, call.metadata, call.timeout_s(), name
                )
            except CallError as error:
                raise judge(error, local) from None
        match call.method:
            case "ModelConfig":
                return _config_for_client(reply, model, revision)
            case "ModelReady" | "ModelStatistics":
                return reply
        return wire.renamed(reply, local.name, model)

    @asynccontextmanager
    async def admit(self, call: Call, model: str, revision: str) -> AsyncIterator[LocalCopy]:
        """Hold a token on a copy for one request, or refuse it before anything has run."""
        local = self._copies.local_copies.get((model, revision))
        step = requests.step_of(call) if local and local.sequences.idle_s else None
        if local and step and not step.start:
            if local.copy.problem or step.sequence not in local.sequences:
                raise NotOpen(f"sequence {step.sequence!r} is not open on this copy")
        elif local is None or local.copy.state is not _READY:
            raise NotOpen(f"revision {revision} of {model} is not ready on this node")
        with local.tokens:
            if call.method in _NOT_USE:
                yield local
            elif step is None:
                with self._meter.counter(model):
                    yield local
            else:
                with self._meter.counter(model), local.sequences.running(step) as starting:
                    async with starting:
                        if step.start:
                            await self._start(call, local, step)
                    yield local

    def forget(self, call: Call, model: str, revision: str, age_s: float) -> None:
        if (local := self._copies.local_copies.get((model, revision))) and (
            step := requests.step_of(call)
        ):
            local.sequences.forget(step.sequence, age_s)

    async def _start(self, call: Call, local: LocalCopy, step: Step) -> None:
        copy = local.copy
        for other in self._copies.local_copies.values():
            if other.copy.model == copy.model and other is not local:
                other.sequences.forget(step.sequence, age_s=0.0)
        await self._restarts.announce(call, copy.model, copy.node, local.sequences.idle_s)


def judge(error: CallError, local: LocalCopy) -> CallError:
    """Tell Triton's refusals from a model's errors by their text: a model can return any code."""
    if type(error) is not CallError:
        return error
    text, unknown = error.details, f"Request for unknown model: '{local.name}' "
    details = for_client(text, local.copy.model, local.copy.revision)
    if unknown + "is not found" in text or unknown + "has no available versions" in text:
        local.fail(Fault.LOST, "Triton no longer has it loaded")
        return NotOpen(details)
    if error.code in (StatusCode.UNAVAILABLE, StatusCode.UNKNOWN):  # A stream gives no code.
        if text.endswith("Exceeds maximum queue size"):
            return Full(details)
        if "Server is stopping" in text or text == "Server exiting":
            return Refused(details)
    if died := _STUB_DIED.search(text):
        helpers = [helper.partition("@")[0] for helper in local.copy.helpers]
        if died[1].startswith(local.name) or died[1] in helpers:
            local.fail(Fault.LOST, "the model's process has died")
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
