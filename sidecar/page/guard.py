"""Who may read the page and press Retry. A browser also acts for every other site it has open."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from sidecar.calls import caller
from sidecar.calls.errors import CallError
from sidecar.calls.rights import Rights
from sidecar.rest.errors import Forbidden, as_json

# Another site can send this only after a preflight, and none is ever granted.
_PAGE_HEADER = "X-Triton-Mesh-Page"
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def guarded(handler: Handler) -> Handler:
    """Refusals become JSON, and every answer tells the browser to trust nothing else."""

    async def answer(request: web.Request) -> web.StreamResponse:
        response = await as_json(request, handler)
        response.headers.update(_HEADERS)
        return response

    return answer


def require_reader(request: web.Request, rights: Rights) -> None:
    rights.require_inference(request.headers.get("Authorization", ""))


def require_owner(request: web.Request, rights: Rights) -> str:
    """Answers 401 where a token would help, which makes the page ask for it, and else 403."""
    host = request.headers.get("Host", "")
    if _PAGE_HEADER not in request.headers or not _same_origin(request, host):
        raise Forbidden("only the status page itself may ask for this. Use: triton-mesh retry")
    try:
        owner = rights.require_owner(
            caller.address(request.remote), request.headers.get("Authorization", "")
        )
    except CallError:
        if rights.admin_token:
            raise CallError(
                StatusCode.UNAUTHENTICATED, "Retry needs the admin token, or the owner's"
            ) from None
        raise
    # A site that points its own name at 127.0.0.1 is both local and same-origin.
    if not rights.admin_token and not _LOOPBACK_HOST.fullmatch(host):
        raise Forbidden("without an admin token, open this page as localhost or 127.0.0.1")
    return owner


def _same_origin(request: web.Request, host: str) -> bool:
    # The browser's own verdict survives a proxy that rewrites Host, but plain HTTP has none.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return request.headers.get("Origin") in (f"http://{host}", f"https://{host}")
