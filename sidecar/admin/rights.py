"""Who may change the mesh. Registering a model runs its code, so this is who may run code."""

import hmac
from urllib.parse import unquote

_LOOPBACK = ("ipv4:127.0.0.1:", "ipv6:[::1]:", "ipv6:[::ffff:127.0.0.1]:")


def objection(peer: str, authorization: str, token: str) -> str:
    """Why this caller may not make changes; empty if it may."""
    if token:
        if hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            return ""
        return "this call needs the admin token: set TRITON_MESH_ADMIN_TOKEN"
    if unquote(peer).startswith(_LOOPBACK):
        return ""
    return (
        "changes are accepted from 127.0.0.1 and ::1 only. Run this on the node, "
        "or give both ends TRITON_MESH_ADMIN_TOKEN."
    )
