"""Only for a rolling upgrade from release 0.1.0, which lacks the Peer service (proto/peer.proto).

That release sends the service's two calls disguised as calls to Triton:

    GetChatSettings   ModelConfig, for the revision "<revision>/.chat". The reply is the JSON.
    ForgetSequence    ModelInfer with the sequence's id, and its age in a header. The answer is
                      a refusal that names the holders.

This module asks such a node, and answers it. It can go with the header `envelope.FORGET`, and with
`Envelope.of_previous_release`.
"""

import re
from collections.abc import Sequence

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.fleet import Fleet
from mesh.traffic import arrival
from mesh.traffic.routing import Holder
from mesh.traffic.starts import Forget
from sidecar.front.peers import Peers
from sidecar.node.serving import Serving
from sidecar.protocols.calls import requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.envelope import FORGET, Envelope
from sidecar.protocols.calls.errors import CallError, NotOpen

_CHAT = "/.chat"


async def chat_settings(peers: Peers, holder: Holder, model: str, timeout_s: float | None) -> bytes:
    holder = holder._replace(revision=holder.revision + _CHAT)
    return await peers.ask(holder, "ModelConfig", pb.ModelConfigRequest(name=model), timeout_s)


async def forget(peers: Peers, order: Forget, age_s: float, timeout_s: float) -> Sequence[Holder]:
    kind = "int64_param" if isinstance(order.sequence, int) else "string_param"
    parameters = {"sequence_id": {kind: order.sequence}}
    request = pb.ModelInferRequest(model_name=order.model, parameters=parameters)
    try:
        await peers.ask(order.holder, "ModelInfer", request, timeout_s, (FORGET, f"{age_s:.3f}"))
    except NotOpen as answer:
        return answer.holders
    return ()


def check_translation(fleet: Fleet, call: Call) -> None:
    """That release turns every REST request into raw tensors without parameters. A model whose
    server reads JSON itself would get bytes for strings and None for floats, and answer wrongly.
    Nothing tells such a request from one that came over gRPC, so both are refused."""
    if call.method != "ModelInfer" or not arrival.takes_http(fleet, call.model, call.envelope.hop):
        return
    request = requests.parse(pb.ModelInferRequest, call.payload)
    bare = (each for each in request.inputs if not (each.parameters or each.HasField("contents")))
    has_floats = any(each.HasField("double_param") for each in request.parameters.values())
    if has_floats or any(each.datatype == "BYTES" for each in bare):
        details = (
            f"a sidecar of release 0.1.0 cannot carry strings or float parameters to {call.model}"
        )
        raise CallError(StatusCode.UNAVAILABLE, f"{details}. Upgrade it, or call another node.")


def is_disguised(envelope: Envelope) -> bool:
    return bool(envelope.forget) or envelope.hop.endswith(_CHAT)


async def answer(serving: Serving, call: Call) -> bytes:
    revision, age = call.envelope.hop, call.envelope.forget
    if not age:
        return await serving.chat_settings(call.model, revision.removesuffix(_CHAT))
    if step := requests.step_of(call):
        age_s = float(age) if re.fullmatch(r"[0-9]+\.[0-9]+", age) else 0.0
        serving.forget_sequence(call.model, revision, step.sequence, age_s)
    raise NotOpen("forgotten")
