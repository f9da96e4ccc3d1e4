"""The response object, which is the whole reply, or the first and the last events of a stream."""

import time

import orjson

from sidecar.ports.openai import errors
from sidecar.ports.openai.answers import Answers
from sidecar.ports.openai.responses.output import Output
from sidecar.ports.openai.responses.request import Asked
from sidecar.ports.rest.documents import Document

Written = tuple[bytes, bytes]  # JSON in two pieces, so that long settings are not copied.

_CONSTANT = {
    "object": "response",
    "background": False,
    "previous_response_id": None,
    "service_tier": "default",
    "store": False,
    "truncation": "disabled",
}


class Response:
    def __init__(self, asked: Asked, answers: Answers) -> None:
        self._asked, self._answers, self._created = asked, answers, int(time.time())
        self.size_bytes = len(asked.settings)  # Without its output.
        self.error: Document | None = None

    @property
    def status(self) -> str:
        """The status of a response whose answer is over."""
        if self.error:
            return "failed"
        return "incomplete" if self._answers.finish_reason(0) == "length" else "completed"

    def fail(self, error: Exception) -> None:
        """The code is one of the few that OpenAI's clients know for a response."""
        if isinstance(error, errors.BadRequest):
            error = self._asked.names.restated(error)
        status, described = errors.described(error)
        code = "rate_limit_exceeded" if status == 429 else "server_error"
        self.error = {"code": code, "message": described["error"]["message"]}

    def begun(self) -> Written:
        return self._written("in_progress", [], None)

    def ended(self, output: Output) -> Written:
        return self._written(self.status, output.items, None if self.error else self._usage())

    def _written(self, status: str, items: list[Document], usage: Document | None) -> Written:
        reason = {"reason": "max_output_tokens"} if status == "incomplete" else None
        changing = {
            "id": self._answers.id,
            "created_at": self._created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": self.error,
            "incomplete_details": reason,
            "output": items,
            "usage": usage,
        }
        return orjson.dumps(changing | _CONSTANT).removesuffix(b"}") + b",", self._asked.settings

    def _usage(self) -> Document:
        """No backend reports the tokens that were cached, or those of the reasoning alone."""
        usage = self._answers.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        } | ({"estimated": True} if "estimated" in usage else {})
