"""The flat JSON of the generate routes, to a request and from a reply."""

import math
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.affinity import PROMPT_BYTES
from sidecar.calls.replies import FINAL, Reply, value_of
from sidecar.calls.requests import TEXT_INPUT
from sidecar.rest import documents, tensors
from sidecar.rest.documents import Document, member
from sidecar.rest.errors import HttpError
from sidecar.rest.infer_request import set_parameter

_NESTED = "parameters"
_OF_SEQUENCES = ("sequence_id", "sequence_start", "sequence_end")


def outline(document: Document) -> Any:
    """What routing needs, which can be told without the model's config."""
    message = outline_of(member(document, "id", str, ""), document.get(TEXT_INPUT))
    nested = document.get(_NESTED)
    for source in (document, nested if isinstance(nested, dict) else {}):
        for key in source.keys() & _OF_SEQUENCES:
            set_parameter(message, key, source[key])
    return message


def outline_of(request_id: str, prompt: object) -> Any:
    message = pb.ModelInferRequest(id=request_id)
    if isinstance(prompt, str):
        start = prompt[:PROMPT_BYTES].encode(errors="replace")
        message.inputs.add(name=TEXT_INPUT).contents.bytes_contents.append(start)
    return message


def request(config: Any, version: str, document: Document) -> bytes:
    """A key is a tensor if the model has such an input, and otherwise a parameter."""
    message = pb.ModelInferRequest(
        model_name=config.name, model_version=version, id=member(document, "id", str, "")
    )
    inputs = {declared.name: declared for declared in config.input}

    def add(key: str, value: object) -> None:
        if key in inputs:
            add_input(message, config, inputs[key], value)
        else:
            set_parameter(message, key, value)

    for key, value in document.items():
        if key != _NESTED:
            add(key, value)
        elif key in inputs:
            raise HttpError(f"Keyword '{key}' for nested schema also given as input tensor name")
        else:
            for pair in documents.checked(value, dict, f"'{key}'").items():
                try:
                    add(*pair)
                except HttpError as error:
                    raise type(error)(f"Converting keyword: '{key}': {error}") from None
    return bytes(message.SerializeToString())


def add_input(message: Any, config: Any, declared: Any, value: object) -> None:
    """Fixed dimensions divide the number of values, and the innermost open one takes the rest."""
    datatype, shape = tensors.described(config, declared)
    count = len(value) if isinstance(value, list) else 1
    fixed = math.prod(size for size in shape if size != -1)
    rest, left_over = divmod(count, fixed or 1)
    if left_over or (rest != 1 and -1 not in shape):
        raise HttpError(
            f"The schema can not convert input '{declared.name}' to tensor with proper shape"
        )
    for place in reversed(range(len(shape))):
        if shape[place] == -1:
            shape[place], rest = rest, 1
    message.inputs.add(name=declared.name, datatype=datatype, shape=shape)
    message.raw_input_contents.append(tensors.from_json(declared.name, datatype, count, value))


def of(reply: Reply) -> bytes:
    head, rest = reply.head, pb.ModelInferResponse.FromString(reply.tensors)
    members: dict[str, bytes] = {}
    for tensor, raw in zip(rest.outputs, rest.raw_output_contents, strict=False):
        array = tensors.to_json(tensor.datatype, raw)
        members[tensor.name] = array[1:-1] if math.prod(tensor.shape) == 1 else array
    plain = {key: value_of(head.parameters[key]) for key in head.parameters if key != FINAL}
    plain |= {"model_name": head.model_name, "model_version": head.model_version}
    plain |= {"id": head.id} if head.id else {}
    members |= {key: documents.dump(value) for key, value in plain.items()}
    return b"{%b}" % b",".join(documents.dump(k) + b":" + members[k] for k in sorted(members))
