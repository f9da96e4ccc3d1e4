"""Who may do what. Registering a model runs its code, so who may change the mesh may run code."""

import hmac
from dataclasses import dataclass, field
from urllib.parse import unquote

from grpc import StatusCode

from sidecar.calls.errors import CallError
from sidecar.calls.owner_tokens import OwnerTokens

_LOOPBACK = ("ipv4:127.0.0.1:", "ipv6:[::1]:", "ipv6:[::ffff:127.0.0.1]:")


@dataclass(frozen=True, slots=True)
class Rights:
    admin_token: str = field(default="", repr=False)
    inference_token: str = field(default="", repr=False)
    owners: OwnerTokens | None = None

    def require_owner(self, peer: str, authorization: str) -> str:
        """Whose models the caller may change. Empty for an admin, who may change any."""
        if owner := self._owner_of(authorization):
            return owner
        self.require_admin(peer, authorization)
        return ""

    def require_admin(self, peer: str, authorization: str) -> None:
        if self.admin_token:
            if not _presents(authorization, self.admin_token):
                details = "this call needs the admin token: set TRITON_MESH_ADMIN_TOKEN"
                if owner := self._owner_of(authorization):
                    details = f"this call needs the admin token, and not that of {owner}"
                raise CallError(StatusCode.PERMISSION_DENIED, details)
        elif not unquote(peer).startswith(_LOOPBACK):
            raise CallError(
                StatusCode.PERMISSION_DENIED,
                "changes are accepted from 127.0.0.1 and ::1 only. Run this on the node, "
                "or give both ends TRITON_MESH_ADMIN_TOKEN.",
            )

    def require_inference(self, authorization: str) -> None:
        tokens = (self.inference_token, self.admin_token)
        if not self.inference_token or any(_presents(authorization, token) for token in tokens):
            return
        if not self._owner_of(authorization):
            details = "this call needs a token: send the header 'authorization: Bearer TOKEN'"
            raise CallError(StatusCode.UNAUTHENTICATED, details)

    def _owner_of(self, authorization: str) -> str:
        return self.owners.owner_of(authorization) if self.owners else ""


def _presents(authorization: str, token: str) -> bool:
    presented = authorization.encode(errors="replace")
    return bool(token) and hmac.compare_digest(presented, f"Bearer {token}".encode())
