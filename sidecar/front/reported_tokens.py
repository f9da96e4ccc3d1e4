"""Charges for tokens on the routes that pass a model's replies on as they are.

vLLM's backend reports its counts only to a client that asks. Without them, tokens are estimated
from the text, and kept apart from those that were counted.
"""

from contextlib import suppress

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from mesh.consumption.lines import Charge
from sidecar.front.entry import Admission
from sidecar.protocols.calls import costs

_HEAD_BYTES = 4096  # The tensors' names come before their contents.


def may_have_tokens(message: bytes) -> bool:
    head = message[:_HEAD_BYTES]
    return b"text_output" in head or b"put_tokens" in head


class ReportedTokens:
    def __init__(self, admission: Admission) -> None:
        self._admission, self._input_tokens = admission, 0
        self._prompt, self._uncharged_bytes = b"", 0
        self._text_bytes, self._counts_output = 0, False
        self._before: list[bytes] = []

    def expect(self, prompt: bytes, size_bytes: int = 0) -> None:
        """`size_bytes` stands for a prompt that could not be read."""
        self._prompt, self._uncharged_bytes = prompt, len(prompt) or size_bytes

    def note(self, reply: bytes) -> None:
        if may_have_tokens(reply):
            with suppress(DecodeError):
                response = pb.ModelStreamInferResponse.FromString(reply).infer_response
                self._admission.count_tokens(self._charge(*costs.reported_in(response)))

    def _charge(self, read: int | None, written: int | None, texts: list[bytes]) -> Charge:
        more = max((read or 0) - self._input_tokens, 0)
        self._input_tokens += more
        self._counts_output |= written is not None
        estimated_input = estimated_output = 0
        if texts:
            estimated_input = 0 if self._input_tokens else costs.estimate(self._uncharged_bytes)
            estimated_output = 0 if self._counts_output else self._estimate(texts)
            self.expect(b"")
        return Charge(more, written or 0, estimated_input, estimated_output)

    def _estimate(self, texts: list[bytes]) -> int:
        """A model may begin its text with the prompt, or with that of its last reply."""
        before = self._before if len(self._before) == len(texts) else [self._prompt] * len(texts)
        charged, self._before = costs.estimate(self._text_bytes), texts
        self._text_bytes += sum(map(len, map(bytes.removeprefix, texts, before)))
        return costs.estimate(self._text_bytes) - charged
