"""Uses the tokenizer of a copy's revision. Where there is none, tokens are estimated."""

import asyncio
import math
from typing import NamedTuple

from grpc import StatusCode

from mesh import humanize
from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai.errors import BadRequest
from sidecar.protocols.calls.chat import MOST_TOKENIZED_BYTES
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest

_STEP_BYTES = 2**20  # Other callers get their turns between the steps of a long text.
_BYTES_PER_TOKEN = 4
_COUNTING_S = 10.0


class Count(NamedTuple):
    tokens: int
    is_estimate: bool = False


def estimate(size_bytes: int) -> Count:
    return Count(math.ceil(size_bytes / _BYTES_PER_TOKEN), is_estimate=size_bytes > 0)


async def count(copy: OfferedCopy, text: bytes, add_special_tokens: bool = False) -> Count:
    """An answer that a model has written is not lost or held up for want of a count, so this
    never fails, and does not wait for a busy tokenizer to give up its job."""
    counting = asyncio.create_task(_count(copy, text, add_special_tokens))
    try:
        await asyncio.wait([counting], timeout=_COUNTING_S)
        return counting.result() if counting.done() else estimate(len(text))
    finally:
        counting.cancel()


async def _count(copy: OfferedCopy, text: bytes, add_special_tokens: bool) -> Count:
    tokens = 0
    try:
        for at in range(0, len(text), _STEP_BYTES):
            step, adds = text[at : at + _STEP_BYTES], add_special_tokens and not at
            tokens += int(await copy.tokenize(TokenizeRequest.COUNT, step, adds))
    except CallError:
        return estimate(len(text))
    return Count(tokens)


async def run(
    copy: OfferedCopy, task: TokenizeRequest.Task, given: bytes, adds: bool, field: str
) -> bytes:
    """Runs the tokenizer on a request's field. Raises `BadRequest` if no holder ever could."""
    if len(given) > MOST_TOKENIZED_BYTES:
        most = humanize.size(MOST_TOKENIZED_BYTES)
        raise BadRequest(f"{field} may have at most {most} for the tokenizer.", field)
    try:
        return await copy.tokenize(task, given, adds)
    except CallError as error:
        if error.code not in (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION):
            raise
        way_out = " Send the prompt as text." if task == TokenizeRequest.SPELL else ""
        raise BadRequest(
            f"{copy.model} cannot take this {field}: {error}.{way_out}", field
        ) from None
