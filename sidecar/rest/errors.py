"""Errors in the form, and with the status, that Triton's HTTP endpoint gives them."""

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from sidecar.calls.call import CallError

# Triton answers 400 for every code that it has no status for.
_STATUS = {
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.INTERNAL: 500,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class HttpError(Exception):
    status = 400


class BadJson(HttpError):
    """The JSON does not parse, or a value has the wrong type. Triton counts that as internal."""

    status = 500


class Forbidden(HttpError):
    status = 403


class TooLarge(HttpError):
    status = 413


class Unsupported(HttpError):
    status = 501


@web.middleware
async def as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except CallError as error:
        status, text = _STATUS.get(error.code, 400), error.details
    except HttpError as error:
        status, text = error.status, str(error)
    except web.HTTPException as error:
        status, text = error.status, error.reason
    except UnicodeEncodeError:
        status, text = 400, "a name or a string in the request is not valid Unicode"
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.json_response({"error": text}, status=status, headers=headers)
