"""Both ends of the Peer service (proto/peer.proto)."""

from collections.abc import Sequence

from grpc import StatusCode

from mesh.traffic import arrival
from mesh.traffic.routing import Holder
from mesh.traffic.starts import Forget
from sidecar.front import previous_release
from sidecar.front.peers import Peers
from sidecar.front.routes import Routes
from sidecar.node.serving import Serving
from sidecar.protocols.calls import requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import peer_pb2 as pb

_FORGET_S = 1.0


async def chat_settings(peers: Peers, holder: Holder, model: str, timeout_s: float | None) -> bytes:
    request = pb.ChatSettingsRequest(model=model)
    try:
        reply = await peers.ask(holder, "GetChatSettings", request, timeout_s)
    except CallError as error:
        if error.code is not StatusCode.UNIMPLEMENTED:
            raise
        return await previous_release.chat_settings(peers, holder, model, timeout_s)
    return pb.ChatSettingsResponse.FromString(reply).json


async def tokenize(
    peers: Peers, holder: Holder, job: pb.TokenizeRequest, timeout_s: float | None
) -> bytes:
    reply = await peers.ask(holder, "Tokenize", job, timeout_s)
    return pb.TokenizeResponse.FromString(reply).result


async def forget(peers: Peers, order: Forget, age_s: float) -> Sequence[Holder]:
    """Returns the holders that the peer knows."""
    request = pb.ForgetRequest(model=order.model, age_s=age_s)
    setattr(request, "number" if isinstance(order.sequence, int) else "name", order.sequence)
    try:
        reply = await peers.ask(order.holder, "ForgetSequence", request, _FORGET_S)
    except CallError as error:
        if error.code is not StatusCode.UNIMPLEMENTED:
            raise
        return await previous_release.forget(peers, order, age_s, _FORGET_S)
    holders = pb.ForgetResponse.FromString(reply).holders
    return [Holder(each.node, each.address, each.revision) for each in holders]


async def serve_chat_settings(serving: Serving, call: Call) -> bytes:
    model = requests.parse(pb.ChatSettingsRequest, call.payload).model
    settings = await serving.chat_settings(model, call.envelope.hop)
    return pb.ChatSettingsResponse(json=settings).SerializeToString()


async def serve_tokenize(serving: Serving, call: Call) -> bytes:
    job = requests.parse(pb.TokenizeRequest, call.payload)
    result = await serving.tokenize(call.envelope.hop, job)
    return pb.TokenizeResponse(result=result).SerializeToString()


async def serve_forget(serving: Serving, routes: Routes, call: Call) -> bytes:
    asked, response = requests.parse(pb.ForgetRequest, call.payload), pb.ForgetResponse()
    serving.forget_sequence(asked.model, call.envelope.hop, asked.number or asked.name, asked.age_s)
    for holder in arrival.holders_to_name(routes.get(asked.model)):
        response.holders.add(node=holder.node, address=holder.address, revision=holder.revision)
    return response.SerializeToString()
