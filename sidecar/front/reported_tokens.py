"""Counts tokens on the routes that pass a model's replies on as they are.

Those routes know only what the model reports, in the outputs that vLLM's backend has.
"""

from contextlib import suppress

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from sidecar.front.entry import Admission

_READ, _WRITTEN = "num_input_tokens", "num_output_tokens"
_IN_BOTH = b"put_tokens"
_HEAD_BYTES = 4096  # The outputs' names come before their contents.
_WHOLE_NUMBERS = ("INT32", "INT64", "UINT32", "UINT64")


def may_report_tokens(reply: bytes) -> bool:
    return reply.find(_IN_BOTH, 0, _HEAD_BYTES) >= 0


class ReportedTokens:
    """Each reply repeats the prompt's count, and has the count of its own tokens."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._input_tokens = admission, 0

    def note(self, reply: bytes) -> None:
        if not may_report_tokens(reply):
            return
        with suppress(DecodeError):
            response = pb.ModelStreamInferResponse.FromString(reply).infer_response
            counts = {
                output.name: int.from_bytes(
                    raw[: int(output.datatype[-2:]) // 8], "little", signed=True
                )
                for output, raw in zip(response.outputs, response.raw_output_contents, strict=False)
                if output.name in (_READ, _WRITTEN) and output.datatype in _WHOLE_NUMBERS
            }
            more = max(counts.get(_READ, 0) - self._input_tokens, 0)
            self._input_tokens += more
            self._admission.count_tokens(more, counts.get(_WRITTEN, 0))
