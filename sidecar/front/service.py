"""Triton's inference service, with a fleet-wide meaning for each of its calls."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh import privacy
from mesh.traffic import arrival
from mesh.traffic.limits import Claim
from mesh.traffic.request import unknown_model
from mesh.traffic.routing import Rank
from sidecar.front import peer_service, previous_release, statistics
from sidecar.front.delivery import Delivery, deliver
from sidecar.front.http_delivery import deliver_http
from sidecar.front.router import Router, error_of
from sidecar.front.steps import Steps, at_step
from sidecar.protocols.calls import requests, wire
from sidecar.protocols.calls.call import Attempt, Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.outcomes import InTask, Receiver, Work, awaited
from sidecar.protocols.calls.passed_http import HttpCall
from sidecar.records.view import View

Method = Callable[[Call], Coroutine[Any, Any, bytes]]

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)
_ONE_HOST = "shared memory belongs to one host, and a request may be served by any. Send tensors."
_ONE_SERVER = "this setting belongs to one Triton. Give it to each on its command line."


class Service:
    def __init__(
        self,
        router: Router,
        view: View,
        server_name: str,
        server_version: Callable[[], str],
        repository: Mapping[str, Method],
    ) -> None:
        """`repository` has the calls that read and change the mesh's specs."""
        self._router, self._view = router, view
        self._server_name, self._server_version = server_name.lower(), server_version
        self._steps = Steps(view, router.routes)
        self._methods: dict[str, Method] = {
            "ModelReady": self._model_ready,
            "ModelStatistics": self._model_statistics,
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            **repository,
            "GetChatSettings": partial(peer_service.serve_chat_settings, router.serving),
            "Tokenize": partial(peer_service.serve_tokenize, router.serving),
            "ForgetSequence": partial(peer_service.serve_forget, router.serving, router.routes),
            "TraceSetting": _refused(_ONE_SERVER),
            "LogSettings": _refused(_ONE_SERVER),
        }
        for kind in ("System", "Cuda"):
            self._methods[f"{kind}SharedMemoryRegister"] = _refused(_ONE_HOST)
            self._methods[f"{kind}SharedMemoryStatus"] = _nothing
            self._methods[f"{kind}SharedMemoryUnregister"] = _nothing

    def start(self, call: Call, receiver: Receiver) -> Work:
        method, router = call.method, self._router
        if call.envelope.hop and method in requests.READERS:
            if call.envelope.of_previous_release:
                previous_release.check_translation(self._view.fleet, call)
            if not previous_release.is_disguised(call.envelope):
                return deliver(router, call, receiver)
            answer = self._answer_previous_release(call)
        elif method == "ModelInfer":
            return deliver(router, call, receiver)
        elif isinstance(call, HttpCall):
            return deliver_http(router, call, receiver)
        elif method in ("ModelMetadata", "ModelConfig"):
            return self._about_model_or_step(call, receiver)
        else:
            answer = self._methods.get(method, _unknown)(call)
        return InTask(answer, receiver.answered, receiver.failed)

    async def _answer_previous_release(self, call: Call) -> bytes:
        try:
            return await previous_release.answer(self._router.serving, call)
        except CallError as error:
            self._router.name_holders(error, call.model)
            raise

    def _about_model_or_step(self, call: Call, receiver: Receiver) -> Work:
        router, name = self._router, call.model
        if privacy.exists_for(self._view.fleet, call.caller, name):
            return deliver(router, call, receiver)
        if not (ensembles := self._steps.ensembles(name, call.caller)):
            raise error_of(unknown_model(name))
        model = next((model for model, _ in self._steps.copies(name, call.caller)), ensembles[0])
        # The version asked for is the step's, so it must not choose among the ensemble's copies.
        unversioned = replace(call, model=model, payload=wire.name_field(model))
        request = router.request(unversioned, router.routes.get(model))
        forwarded = unversioned.with_payload(call.payload + unversioned.payload)
        claim = Claim(router.limits.in_flight, model, len(call.payload), call.caller)
        delivery = _ToStep(router, forwarded, claim, receiver)
        delivery.step = name
        return delivery.route(request)

    async def _model_ready(self, call: Call) -> bytes:
        router, model = self._router, call.model
        route = router.route_for(call.caller, model)
        if route is None or not self._view.synced:
            return b""
        # Ask a copy if a version is named, or if every holder is on a node that lost its lease.
        version = requests.parse(pb.ModelReadyRequest, call.payload).version
        if version or not any(holder.rank < Rank.LAPSED for holder in route.holders):
            try:
                request = router.request(call, route)
                return await awaited(lambda to: Delivery(router, call, None, to).route(request))
            except CallError as error:
                # Only its copy knows the version of such a model, and refuses any other.
                in_workers = not arrival.forms(self._view.fleet, model).grpc
                if in_workers and route.holders and error.code is StatusCode.NOT_FOUND:
                    raise
            route = replace(route, holders=())
        loadable = (
            not (version and route.versions) or requests.version_in(version) in route.versions
        )
        if router.node.cannot_load and not route.holders:
            loadable = False
        return bytes(pb.ModelReadyResponse(ready=route.ready and loadable).SerializeToString())

    async def _model_statistics(self, call: Call) -> bytes:
        fleet = self._view.fleet
        loaded = (model for node in fleet.nodes for model, _ in fleet.ledger(node).copies)
        return await statistics.gather(self._router, self._steps, call, dict.fromkeys(loaded))

    async def _server_live(self, _: Call) -> bytes:
        return bytes(pb.ServerLiveResponse(live=True).SerializeToString())

    async def _server_ready(self, _: Call) -> bytes:
        return bytes(pb.ServerReadyResponse(ready=self._view.synced).SerializeToString())

    async def _server_metadata(self, _: Call) -> bytes:
        name, version = self._server_name, self._server_version()
        reply = pb.ServerMetadataResponse(name=name, version=version, extensions=_EXTENSIONS)
        return bytes(reply.SerializeToString())


class _ToStep(Delivery):
    """Asks the copies of an ensemble about one of its steps."""

    step: str

    def _offer(self, attempt: Attempt) -> Work:
        return super()._offer(replace(attempt, holder=at_step(attempt.holder, self.step)))


def _refused(why: str) -> Method:
    async def refuse(call: Call) -> bytes:
        raise CallError(StatusCode.UNIMPLEMENTED, f"{call.method} is refused: {why}")

    return refuse


_unknown = _refused("triton-mesh does not know this call")


async def _nothing(_: Call) -> bytes:
    """Answer a call that lists or unregisters shared memory. No region is ever registered."""
    return b""
