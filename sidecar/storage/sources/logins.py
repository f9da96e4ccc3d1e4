"""Finds the login for a registry in a storage key, which may also be a Docker config."""

import base64
import re
from typing import Any

from mesh.sources import is_allowed, registry_named

_LOGIN_FIELDS = ("url", "username", "password", "token", "token_url", "auth", "identitytoken")


def for_repository(key: dict[str, Any], repository: str) -> dict[str, Any] | None:
    """Returns a key's settings for `REGISTRY/NAME`, or None if the key is for other registries."""
    auths = key["auths"] if isinstance(key.get("auths"), dict) else {}
    fitting = [address for address in auths if _covers(address, repository)]
    if "url" in key and not _covers(str(key["url"]), repository):
        if not fitting:
            return None
        key = {name: value for name, value in key.items() if name not in _LOGIN_FIELDS}
    elif not (fitting or "url" in key) and key.keys() & {*_LOGIN_FIELDS, "auths"}:
        return None
    entry = auths[max(fitting, key=lambda address: len(_prefix(address)))] if fitting else {}
    return {name: value for name, value in key.items() if name != "auths"} | _docker_login(entry)


def login_of(key: dict[str, Any]) -> dict[str, str]:
    """Returns the header for a key's token or password. Raises `ValueError` if it is unusable."""
    if "token" in key:
        if not re.fullmatch(r"[!-~]+", token := str(key["token"])):
            raise ValueError("token holds a space or a line break")
        return {"Authorization": f"Bearer {token}"}
    if "identitytoken" in key and not (key.get("auth") or key.get("password")):
        raise ValueError("an identitytoken is not supported, so it needs a username and a password")
    if "auth" in key:
        if not re.fullmatch(r"[A-Za-z0-9+/=]+", encoded := str(key["auth"])):
            raise ValueError("auth is not in base64")
    elif "username" in key and "password" in key:
        encoded = base64.b64encode(f"{key['username']}:{key['password']}".encode()).decode()
    elif "username" in key or "password" in key:
        raise ValueError("it needs both username and password")
    else:
        return {}
    return {"Authorization": f"Basic {encoded}"}


def _docker_login(entry: object) -> dict[str, Any]:
    fields = entry if isinstance(entry, dict) else {}
    names = ("auth", "username", "password", "identitytoken")
    found = {name: fields.get(name) for name in names} | {"token": fields.get("registrytoken")}
    return {name: value for name, value in found.items() if value}


def _covers(address: str, repository: str) -> bool:
    return is_allowed(repository, [_prefix(address)])


def _prefix(address: str) -> str:
    """Docker writes a registry as `host`, `https://host` or `https://host/v1/`."""
    host, _, path = re.sub(r"(?i)^https?://", "", address).partition("/")
    return f"{registry_named(host)}/{re.sub(r'^v[12]/?$', '', path)}".rstrip("/")
