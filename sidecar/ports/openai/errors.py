"""Errors in OpenAI's shape."""

from aiohttp import web
from grpc import StatusCode

from mesh.traffic.causes import Cause
from sidecar.front.streamed import ModelError
from sidecar.ports.rest import errors
from sidecar.ports.rest.documents import Document
from sidecar.protocols.calls.errors import CallError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class BadRequest(errors.HttpError):
    def __init__(self, message: str, param: str | None = None, name: str | None = None) -> None:
        super().__init__(message)
        self.param, self.name = param, name


class NotFound(BadRequest):
    status, code = 404, StatusCode.NOT_FOUND


class BodyTooLarge(BadRequest):
    status, code = 413, StatusCode.RESOURCE_EXHAUSTED


def unsupported(model: str, field: str, why: str) -> BadRequest:
    message = f"{model} cannot honour {field}: {why}. Leave it out."
    return BadRequest(message, field, "unsupported_parameter")


def bad_output(model: str, what: str) -> CallError:
    return CallError(StatusCode.INTERNAL, f"{model} has returned {what}", Cause.MODEL)


def response_to(error: Exception) -> web.Response:
    return errors.with_status(*described(error))


def described(error: Exception) -> tuple[int, Document]:
    """A model's own error has no code. As in `generate` it is a 400, which is not retried."""
    status, message = errors.described(error)
    param, name = (error.param, error.name) if isinstance(error, BadRequest) else (None, None)
    if isinstance(error, ModelError):
        name = "model_error"
    elif status == 401:
        name = "invalid_api_key"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": name}}
